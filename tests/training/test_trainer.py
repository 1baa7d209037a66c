import gc
import weakref

import pytest
import torch
from torch import nn

import promptlab as pl
from promptlab.training import checkpoints
from promptlab.training.callbacks import BestCheckpoint, Callback
from promptlab.training.trainer import TrainingArguments, count_steps, sample_batches, train

pytestmark = pytest.mark.usefixtures("shape_mode")

ARGUMENTS = TrainingArguments(step_count=90, batch_size=4, learning_rate=0.3)
FEATURES = torch.randn(10, 3, generator=torch.Generator().manual_seed(0))
TRUE_WEIGHT = torch.tensor([1.0, -2.0, 0.5])


class Regression(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(3))
        self.bias = nn.Parameter(torch.zeros(()))
        self.dropout = nn.Dropout(dropout)

    def compute_loss(self, batch):
        errors = self.dropout(batch["features"]) @ self.weight + self.bias - batch["features"] @ TRUE_WEIGHT
        return errors.square().sum() * batch["loss_weight"]


class StepCounter(Callback):
    def __init__(self, fatal_step=None):
        self.fatal_step = fatal_step
        self.count = 0

    def on_step_begin(self, state):
        if state.step == self.fatal_step:
            raise KeyboardInterrupt
        self.count += 1


def collate(indices, step):
    """Two micro-batches."""
    loss_weight = torch.tensor(1 / len(indices))
    return [{"features": features, "loss_weight": loss_weight} for features in FEATURES[indices].chunk(2)]


def fit(module, arguments=ARGUMENTS, **options):
    return train(module, collate, range(len(FEATURES)), arguments, **options)


@pytest.fixture
def checkpoint_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "MIN_INTERVAL_SECONDS", 0)
    return tmp_path / "checkpoint"


def test_training_finds_the_minimum_and_freezes_the_parameters():
    module = Regression()
    fit(module)
    torch.testing.assert_close(module.weight, TRUE_WEIGHT, atol=0.05, rtol=0)
    assert not module.weight.requires_grad


@pytest.mark.parametrize("scale_loss", [False, True])
def test_training_equals_a_plain_adamw_loop(scale_loss):
    arguments = TrainingArguments(step_count=20, batch_size=4, learning_rate=0.3)
    module = Regression()
    losses = fit(module, arguments, learning_rates={"bias": 0.01}, scale_loss=scale_loss, capture=True)
    reference = Regression()
    optimizer = torch.optim.AdamW([{"params": reference.weight}, {"params": reference.bias}], weight_decay=0)
    expected_losses = []
    for step, indices in enumerate(sample_batches(range(10), arguments)):
        for group, peak in zip(optimizer.param_groups, [0.3, 0.01]):
            group["lr"] = peak * min((step + 1) / 2, 1, (20 - step) / 18)
        loss = reference.compute_loss({"features": FEATURES[indices], "loss_weight": 1 / len(indices)})
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()
        expected_losses.append(loss.item())
    assert losses == pytest.approx(expected_losses, rel=1e-4, abs=1e-5)
    torch.testing.assert_close(module.state_dict(), reference.state_dict())


@pytest.mark.parametrize("step_count", [1, 2, 7])
def test_the_step_count_is_exact_whatever_the_epochs_length(step_count):
    module = Regression()
    assert len(fit(module, TrainingArguments(step_count, 4, 0.1))) == step_count
    assert module.weight.any()


@pytest.mark.parametrize("is_large", [False, True])
def test_a_resumed_run_equals_an_uninterrupted_one(checkpoint_directory, monkeypatch, capsys, is_large):
    if is_large:  # the state is many times the size thresholds
        monkeypatch.setattr("promptlab.core.storage.MAX_SHARD_BYTES", 16)
        monkeypatch.setattr(checkpoints, "BYTES_PER_MIN_INTERVAL", 1)

    def run(fatal_step=None):
        torch.manual_seed(0)
        module = Regression(dropout=0.3)
        counter = StepCounter(fatal_step)
        best = BestCheckpoint(lambda: (-(module.weight.sum() - 0.3).abs().item(), 0.0), include_start=True)
        arguments = TrainingArguments(24, 4, 0.3)
        losses = fit(module, arguments, callbacks=[counter, best], checkpoint_directory=checkpoint_directory)
        return counter.count, [losses, module.weight.tolist(), best.scores]

    with pytest.raises(KeyboardInterrupt):
        run(fatal_step=16)
    assert (len(list(checkpoint_directory.glob("*.safetensors"))) > 1) == is_large
    step_count, resumed = run()
    assert step_count == 8
    assert capsys.readouterr().err == "Resuming: 16 of 24 training steps were saved earlier.\n"
    assert not checkpoint_directory.exists()
    assert run() == (24, resumed)


def test_best_checkpoint_restores_the_first_weights_with_the_highest_score():
    module = Regression()
    weights = []

    def compute_validation_score():
        weights.append(module.weight.tolist())
        return [0, 2, 2, 1][len(weights) - 1]

    callback = BestCheckpoint(compute_validation_score)
    fit(module, TrainingArguments(8, 4, 0.1), callbacks=[callback])
    assert callback.scores == {2: 0, 4: 2, 6: 2, 8: 1}
    assert module.weight.tolist() == weights[1] != weights[2]


def test_a_callback_that_empties_the_batch_skips_the_update():
    class SkipAll(Callback):
        def on_step_begin(self, state):
            state.example_indices = []

    module = Regression()
    fit(module, callbacks=[SkipAll()])
    assert not module.weight.any()


def test_a_non_finite_loss_stops_training_and_deletes_the_checkpoint(checkpoint_directory):
    def collate_with_nan(indices, step):
        return [{"features": FEATURES[indices], "loss_weight": torch.tensor(torch.nan if step == 10 else 1)}]

    with pytest.raises(pl.PromptlabError, match="not finite at step 11"):
        train(Regression(), collate_with_nan, range(10), ARGUMENTS, checkpoint_directory=checkpoint_directory)
    assert not checkpoint_directory.exists()


def test_every_example_occurs_once_an_epoch_and_a_group_stays_together():
    batches = sample_batches([index % 8 for index in range(32)], TrainingArguments(count_steps(2, 32, 16), 16, 1e-3))
    assert sorted(batches[0] + batches[1]) == sorted(batches[2] + batches[3]) == list(range(32))
    assert [len({index % 8 for index in batch}) for batch in batches] == [4] * 4
    assert batches[0] != batches[2]


def test_a_trained_module_is_freed_without_a_garbage_collection():
    arguments = TrainingArguments(step_count=2, batch_size=4, learning_rate=0.3)
    train(Regression(), collate, range(10), arguments)  # torch's lazy imports keep the frames of a first call alive
    module = Regression()
    reference = weakref.ref(module.weight)
    gc.disable()
    try:
        train(module, collate, range(10), arguments)
        del module
        assert reference() is None
    finally:
        gc.enable()
