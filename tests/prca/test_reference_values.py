"""Losses, gradients, contexts and seeded fits equal those recorded from release 73f1700."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from promptlab.models.tokenization import truncate_text
from promptlab.prca import RewardSettings, collate_targets, validate_examples
from promptlab.prca.contexts import Context
from promptlab.prca.extraction import build_targets
from promptlab.prca.reward import RewardTrainer

with safe_open(Path(__file__).parents[1] / "reference_values" / "prca.safetensors", "pt") as file:
    TENSORS = {name: file.get_tensor(name) for name in list(file.keys())}
    VALUES = json.loads(file.metadata()["values"])

# The last four share suffixes and prefixes with the others.
SENTENCES = ["Gold is kept here.", "Rain fell.", "Owls hunt at night.", "Bread is warm."]
SENTENCES += ["Then Rain fell.", "Gold", "Gold is old.", "at night."]
EXAMPLES = [
    {
        "question": f"What is in box {index}?",
        "passages": random.Random(index).sample(SENTENCES, 3 + index % 5),
        "answers": ["night" if index % 2 else "gold"],
    }
    for index in range(12)
]
MODES = {"point": {}, "copy": {"point": False}, "free": {"copy": False}}
METHODS = {"group": {}, "ppo": {"method": "ppo"}, "ppo_final": {"method": "ppo", "shares": False}}

pytestmark = [pytest.mark.parametrize("mode", MODES), pytest.mark.usefixtures("shape_mode")]


@pytest.fixture(autouse=True)
def _join_in_selection_order(monkeypatch):
    """The recorded contexts, and so the rewards, have their sentences in the order of selection."""

    def join_segments(example, segments, tokenizer, max_tokens):
        text = " ".join(example.passages[index][start:end] for ((index, start, end),) in segments)
        return Context(truncate_text(tokenizer, text, max_tokens), [])

    monkeypatch.setattr("promptlab.prca.processing.build_limited_context", join_segments)


def summarize_gradients(parameters):
    """Each gradient's norm and a fixed random projection."""
    rng = torch.Generator().manual_seed(0)
    gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in parameters]
    return torch.tensor([[g.norm(), (g * torch.randn(g.shape, generator=rng)).sum()] for g in gradients])


def assert_matches(actual, name):
    torch.testing.assert_close(actual, TENSORS[name], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_greedy_contexts(create_adapter, kind, mode):
    adapter = create_adapter(kind, **MODES[mode])
    expected = VALUES[f"{kind}/{mode}"]
    assert [adapter.run_policy(EXAMPLES, max_tokens) for max_tokens in (5, 20, 64)] == expected["contexts"]
    assert create_adapter(kind, window=48, **MODES[mode]).run_policy(EXAMPLES, 20) == expected["window"]


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_stage_1_loss_and_gradients(create_adapter, kind, mode):
    adapter = create_adapter(kind, **MODES[mode])
    adapter.policy.requires_grad_()
    targets = build_targets(adapter.processor, validate_examples(EXAMPLES), 2)
    loss = sum(map(adapter.policy.compute_loss, collate_targets(adapter.processor, targets)))
    loss.backward()
    log_probs, _ = adapter.policy(adapter.processor.collate(targets))
    length = max(len(target.token_ids) for target in targets)
    assert_matches(loss, f"{kind}/{mode}/extraction/loss")
    assert_matches(log_probs[:, :length], f"{kind}/{mode}/extraction/log_probs")
    assert_matches(summarize_gradients(adapter.weights.values()), f"{kind}/{mode}/extraction/gradients")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_stage_2_episodes_loss_gradients_and_metrics(create_adapter, monkeypatch, kind, mode, method):
    adapter = create_adapter(kind, **MODES[mode])
    torch.manual_seed(0)
    settings = RewardSettings(max_tokens=20, learning_rate=1e-3, epsilon=0.05, **METHODS[method])
    trainer = RewardTrainer(adapter.policy, adapter.processor, settings)
    rng = torch.Generator().manual_seed(1)
    for weight in trainer.module.reference_weights.values():  # so that the KL penalty counts
        weight += 0.01 * torch.randn(weight.shape, generator=rng)
    parameters = [*trainer.weights, *(trainer.module.critic.parameters() if method != "group" else [])]
    backward = torch.Tensor.backward
    losses = []
    gradients = []
    contexts = []

    def record_backward(loss):
        backward(loss)
        losses.append(loss.detach())
        gradients.append(summarize_gradients(parameters))

    def compute_rewards(_, texts):
        contexts.extend(texts)
        return [len(text) % 7 / 7 for text in texts]

    monkeypatch.setattr(torch.Tensor, "backward", record_backward)
    inputs = adapter.processor.prepare_inputs(validate_examples(EXAMPLES[:4]))
    metrics = trainer.run_step(inputs, compute_rewards, "seed")
    expected = VALUES[f"{kind}/{mode}"][method]
    assert contexts == expected["contexts"]
    assert_matches(torch.stack(losses), f"{kind}/{mode}/{method}/loss")
    assert_matches(gradients[0], f"{kind}/{mode}/{method}/gradients")
    assert metrics == pytest.approx(expected["metrics"], rel=1e-3, abs=1e-4)


@pytest.mark.filterwarnings("ignore:Stage 2 did no better")
def test_seeded_fit_of_both_stages(create_adapter, answer_first_word, mode):
    adapter = create_adapter(**MODES[mode]).fit_extraction(EXAMPLES, epochs=2, batch_size=4, learning_rate=1e-3)
    method = "group" if mode == "copy" else "ppo"
    adapter.fit_reward(EXAMPLES, answer_first_word, method=method, batch_size=4, learning_rate=1e-3, max_tokens=20)
    for stage, expected_log in VALUES[f"t5/{mode}"]["log"].items():
        for metrics, expected in zip(adapter.log[stage], expected_log, strict=True):
            # Where every reward is 0, the explained variance divides by a rounding error.
            ignored = {"explained variance": 0}
            assert metrics | ignored == pytest.approx(expected | ignored, rel=1e-2, abs=1e-3)
