import math
import random

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from promptlab.prca import RewardSettings, collate_targets, modeling, validate_examples
from promptlab.prca.extraction import build_targets
from promptlab.prca.reward import RewardTrainer
from promptlab.prca.rollout import generate_episodes
from promptlab.training.callbacks import load_weights

MASK = torch.tensor([[True, True, True], [True, True, False]])


class ForbidSynchronization(TorchDispatchMode):
    """Fails on the operations that make the host wait for a GPU."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.__name__.partition(".")[0]
        assert name not in ("_local_scalar_dense", "nonzero", "masked_select", "masked_scatter", "is_nonzero")
        assert name != "index" or all(index is None or index.dtype != torch.bool for index in args[1])
        return function(*args, **(kwargs or {}))


def test_gae_matches_a_worked_example():
    rewards = torch.tensor([[0.0, 0, 1], [0.5, 0.5, 9]])
    values = torch.tensor([[0.2, 0.4, 0.6], [0.1, 0.3, 9]])
    # δ = (0.16, 0.14, 0.4) and (0.67, 0.2), and γλ = 0.45. The 9s come after the end.
    expected = torch.tensor([[0.16 + 0.45 * 0.32, 0.14 + 0.45 * 0.4, 0.4], [0.67 + 0.45 * 0.2, 0.2, 0]])
    torch.testing.assert_close(modeling.compute_gae(rewards, values, MASK, gamma=0.9, lam=0.5), expected)


@pytest.mark.parametrize("lam", [0.0, 0.1, 1.0])
def test_gae_equals_its_recursion_on_a_long_episode(lam):
    rewards, values = torch.randn(2, 1, 300, generator=torch.Generator().manual_seed(0))
    expected = torch.zeros(301)
    for t in reversed(range(300)):
        next_value = values[0, t + 1] if t < 299 else 0
        expected[t] = rewards[0, t] + 0.9 * next_value - values[0, t] + 0.9 * lam * expected[t + 1]
    actual = modeling.compute_gae(rewards, values, torch.ones(1, 300, dtype=torch.bool), 0.9, lam)
    torch.testing.assert_close(actual[0], expected[:300], atol=1e-4, rtol=1e-4)


def test_token_rewards_are_a_softmax_of_probabilities_and_sum_to_the_reward():
    log_probs = torch.tensor([[0.5, 0.5, 0.5], [1.0, 0.5, 0.9]]).log()
    first = 2 * math.e / (math.e + math.e**0.5)
    expected = torch.tensor([[1.0, 1, 1], [first, 2 - first, 0]])
    torch.testing.assert_close(modeling.distribute_reward(torch.tensor([3.0, 2]), log_probs, MASK), expected)
    assert modeling.assign_terminal_reward(torch.tensor([3.0, 2]), MASK).tolist() == [[0, 0, 3], [0, 2, 0]]


def test_clipping_limits_a_gain_and_never_a_loss():
    objective = modeling.compute_clipped_objective(
        torch.tensor([1.5, 1.5, 0.5, 0.5]), torch.tensor([1, -1, 1, -1]), 0.2
    )
    assert objective.tolist() == pytest.approx([1.2, -1.5, 0.5, -0.8])


def test_leave_one_out_baseline_uses_the_same_question_only():
    advantages = modeling.compute_leave_one_out_advantages(torch.tensor([1.0, 0, 0, 5, 5, 5]), 3)
    assert advantages.tolist() == [1, -0.5, -0.5, 0, 0, 0]


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_episodes_are_sampled_from_the_distribution_that_scores_them(create_adapter, examples, kind, copy):
    adapter = create_adapter(kind, copy=copy)
    inputs = adapter.processor.prepare_inputs(validate_examples(examples[:4]))
    assert len({len(item.input_ids) for item in inputs}) > 1
    episodes = generate_episodes(adapter.policy, adapter.processor, inputs, 20, list("abcd"))
    adapter.model.generation_config = transformers.GenerationConfig(
        min_length=30, forced_bos_token_id=9, no_repeat_ngram_size=1, num_beams=3, top_p=0.01, do_sample=True
    )
    assert generate_episodes(adapter.policy, adapter.processor, inputs, 20, list("abcd")) == episodes
    batch = adapter.processor.collate(episodes, 20)
    log_probs, _ = adapter.policy(batch)
    assert not log_probs[~batch["action_mask"]].any()

    # Inverse transform sampling from an unpadded forward pass of transformers gives the same tokens.
    for seed, episode, episode_log_probs in zip("abcd", episodes, log_probs):
        rng = random.Random(seed)
        constraint = adapter.processor.create_constraint([episode.input], 20, torch.device("cpu"))
        all_logits = adapter.model(torch.tensor([episode.input.input_ids]), labels=torch.tensor([episode.token_ids]))
        for position, (logits, token_id) in enumerate(zip(all_logits.logits[0], episode.token_ids)):
            allowed_ids = constraint.get_allowed_ids(torch.tensor([0])).unique() if copy else torch.arange(len(logits))
            constraint.advance(torch.tensor([0]), torch.tensor([token_id]))
            probabilities = logits[allowed_ids].softmax(0)
            index = allowed_ids.tolist().index(token_id)
            assert episode_log_probs[position].item() == pytest.approx(probabilities[index].log().item(), abs=2e-4)
            if len(allowed_ids) > 1 or position == 0:
                assert torch.searchsorted(probabilities.cumsum(0), 1 - rng.random()) == index


@pytest.mark.parametrize("train_encoder", [False, True])
@pytest.mark.parametrize("method", ["group", "ppo"])
def test_at_the_start_kl_is_0_and_nothing_is_clipped(create_adapter, examples, method, train_encoder):
    def run_two_steps(learning_rate):
        adapter = create_adapter()
        # The second update's ratio compares two separate forward passes, so dropout would be clipped.
        settings = RewardSettings(
            method, updates=2, epsilon=1e-5, learning_rate=learning_rate, train_encoder=train_encoder
        )
        trainer = RewardTrainer(adapter.policy, adapter.processor, settings)
        inputs = adapter.processor.prepare_inputs(validate_examples(examples[:4]))
        return [trainer.run_step(inputs, lambda batch, _: range(len(batch)), seed) for seed in "ab"]

    for metrics in run_two_steps(0.0):
        assert (metrics["KL"], metrics["clip fraction"]) == pytest.approx((0, 0), abs=1e-5)
    first, second = run_two_steps(0.01)
    assert first["KL"] == pytest.approx(0, abs=1e-5)
    assert first["clip fraction"] > 0.5
    assert abs(second["KL"]) > 1e-3


@pytest.mark.parametrize("train_encoder", [False, True])
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_train_encoder_trains_the_encoder_and_the_kl_covers_it(create_adapter, examples, kind, train_encoder):
    adapter = create_adapter(kind)
    initial = {name: weight.clone() for name, weight in adapter.weights.items()}
    settings = RewardSettings(updates=1, learning_rate=0.01, train_encoder=train_encoder)
    trainer = RewardTrainer(adapter.policy, adapter.processor, settings)
    inputs = adapter.processor.prepare_inputs(validate_examples(examples[:4]))
    trainer.run_step(inputs, lambda batch, _: range(len(batch)), "a")
    changed = [name for name, weight in adapter.weights.items() if not weight.equal(initial[name])]
    assert not any("shared" in name or "lm_head" in name for name in changed)
    assert any("encoder." in name for name in changed) == train_encoder

    load_weights(adapter.weights, {name: initial[name] for name in changed if "encoder." not in name})
    assert (abs(trainer.run_step(inputs, lambda batch, _: range(len(batch)), "b")["KL"]) > 1e-4) == train_encoder


@pytest.mark.parametrize("method", ["group", "ppo"])
@pytest.mark.parametrize("copy", [True, False])
def test_losses_and_constraint_do_not_synchronize(create_adapter, examples, static_shapes, copy, method):
    adapter = create_adapter(copy=copy)
    trainer = RewardTrainer(adapter.policy, adapter.processor, RewardSettings(method))
    targets = build_targets(adapter.processor, validate_examples(examples[:4]))
    (batch,) = collate_targets(adapter.processor, targets)
    batch |= {"episode_indices": torch.arange(4), "rewards": torch.rand(4)}
    constraint = adapter.processor.create_constraint([target.input for target in targets], 20, torch.device("cpu"))
    with ForbidSynchronization():
        adapter.policy.compute_loss(batch).backward()
        batch |= trainer.module.estimate_advantages(batch, trainer.module(batch))
        trainer.module.compute_loss(batch).backward()
        constraint.advance(torch.arange(4), constraint.get_allowed_ids(torch.arange(4))[:, 0])
        with pytest.raises(AssertionError):
            batch["rewards"].sum().item()
