"""PRCA (pluggable reward-driven contextual adapter; Yang et al. 2023): the policy, and the losses of its two stages.

In retrieval-augmented generation, a generator answers a question from retrieved passages. Here it is a frozen black
box, text in and text out. The adapter, a whole encoder-decoder model, shortens the passages to a context for it.

The adapter is the policy π. A state sₜ is the input and the tokens generated so far, an action aₜ is the next token,
and an episode is one generated sequence. With the copy constraint (not in the paper), π may only continue a sentence of
its input, so most tokens are forced: they have probability 1, and no loss.

Stage 1 trains all of π to imitate target episodes, such as the sentence that holds the answer (`Policy.compute_loss`).
Stage 2 trains it on sampled episodes (`ActorCritic.compute_loss`). An episode's final reward is

    R_EOS = ROUGE-L(generator's answer, true answer) − β·KL(π ‖ π after stage 1)

where ROUGE-L is the longest common subsequence over the longer length. The method "ppo" is the paper's: a critic and
generalized advantage estimation (GAE). The default, "group", uses a leave-one-out baseline (RLOO) instead.

Nothing here synchronizes with the host.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from promptlab.core.batching import Batch
from promptlab.core.devices import autocast
from promptlab.core.errors import build_name_error, check_counts, check_number
from promptlab.models.seq2seq import EncoderOutput, Seq2SeqLM

METHODS = ("group", "ppo")


class Policy(nn.Module):
    """The adapter as a distribution over the next token, restricted to the tokens that the copy constraint allows.

    Args:
        backbone: The encoder-decoder model.
        dtype: The dtype of its matrix multiplications. The weights stay in float32.
    """

    def __init__(self, backbone: Seq2SeqLM, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.backbone = backbone
        self.dtype = dtype

    def encode(self, batch: Batch) -> EncoderOutput:
        """Run the encoder, unless the batch holds its output already.

        Args:
            batch: `attention_mask` [inputs, input length], and either `input_ids` or `encoder_states`. If episodes
                share inputs, `input_indices` [batch] has each episode's.
        """
        if "encoder_states" in batch:
            output = EncoderOutput(batch["encoder_states"], batch["attention_mask"])
        else:
            with autocast(self.backbone.device, self.dtype):
                output = self.backbone.encode(batch["input_ids"], batch["attention_mask"])
        return output.select(batch["input_indices"]) if "input_indices" in batch else output

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return log π(aₜ | sₜ) [batch, length] and the decoder's states [batch, length, hidden], by teacher forcing.

        log π is 0 where the constraint forces the token, and after the end token.

        Args:
            batch: The inputs of `encode`, and:
                `labels` [batch, length], the actions, padded with IGNORE_INDEX;
                `scored_indices` [positions], the indices into the flattened labels whose logits are needed;
                `allowed_ids` [positions, n], the tokens allowed there. It is absent if every token is allowed.
        """
        labels = batch["labels"]
        scored_indices = batch["scored_indices"]
        decoder_input_ids = F.pad(labels[:, :-1].clamp(min=0), (1, 0), value=self.backbone.decoder_start_id)
        with autocast(self.backbone.device, self.dtype):
            states = self.backbone.compute_decoder_states(self.encode(batch), decoder_input_ids)
            logits = self.backbone.compute_logits(states.flatten(0, 1)[scored_indices]).float()
        if "allowed_ids" in batch:
            is_forbidden = torch.ones_like(logits, dtype=torch.bool).scatter_(1, batch["allowed_ids"], False)
            logits = logits.masked_fill(is_forbidden, -torch.inf)
        scored_log_probs = -F.cross_entropy(logits, labels.flatten()[scored_indices], reduction="none")
        log_probs = logits.new_zeros(labels.numel()).scatter(0, scored_indices, scored_log_probs)
        return log_probs.view_as(labels), states

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return stage 1's loss: the mean of −log π(aₜ | sₜ) over the target tokens that were not forced.

        Args:
            batch: The inputs of `forward`, and `loss_weight`: 1 over the number of such tokens in the whole step.
        """
        log_probs, _ = self(batch)
        return -log_probs.sum() * batch["loss_weight"]


@dataclass(frozen=True)
class RewardSettings:
    """Stage 2's hyperparameters. `PRCA.fit_reward` describes them.

    Args:
        method: "group" (a leave-one-out baseline) or "ppo" (a critic and GAE).
        samples: Episodes for each question, with "group".
        shares: With "ppo", whether the reward is distributed over the tokens or given to the last one.
        beta: β, the KL coefficient.
        epsilon: ε, the clip range.
        gamma: γ, the discount.
        lam: GAE's λ.
        critic_weight: The weight of the value loss.
        updates: Optimizer steps on each batch of episodes.
        epochs: Passes over the questions.
        batch_size: Questions in a batch.
        learning_rate: The policy's learning rate.
        max_tokens: The maximum length of a context.
        train_encoder: Whether the encoder is trained too.
    """

    method: str = "group"
    samples: int = 4
    shares: bool = True
    beta: float = 0.02
    epsilon: float = 0.2
    gamma: float = 1.0
    lam: float = 0.95
    critic_weight: float = 0.5
    updates: int = 2
    epochs: int = 1
    batch_size: int = 8
    learning_rate: float = 5e-5
    max_tokens: int = 64
    train_encoder: bool = False

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise build_name_error("method", self.method, METHODS)
        for name in ("samples", "updates", "epochs", "batch_size", "max_tokens"):
            check_counts(**{name: getattr(self, name)})
        check_number("samples", self.samples, minimum=2 if self.method == "group" else 1)
        for name in ("beta", "epsilon", "gamma", "lam", "critic_weight", "learning_rate"):
            check_number(name, getattr(self, name), minimum=0)


class Prediction(NamedTuple):
    """What the current weights make of a batch of episodes.

    Args:
        log_probs: log π(aₜ | sₜ), [episodes, length].
        values: V(sₜ), [episodes, length]. Only "ppo" uses them.
    """

    log_probs: Tensor
    values: Tensor


class ActorCritic(nn.Module):
    """Stage 2's model: the policy, a frozen copy of it as stage 1 left it, and a critic.

    A batch holds the inputs of `Policy.forward` for each distinct episode, and for each sampled episode:

    - `episode_indices` [episodes]: its index among the distinct ones, since a question's samples are often equal;
    - `rewards` [episodes]: the ROUGE-L of the generator's answer;
    - `completion_mask` [episodes, length]: True up to and including the end token;
    - `action_mask` [episodes, length]: True where the policy had a choice of tokens.

    Args:
        policy: The policy. Its embeddings and output layer stay frozen, and without `train_encoder` its encoder.
        settings: The hyperparameters.
    """

    def __init__(self, policy: Policy, settings: RewardSettings) -> None:
        super().__init__()
        self.policy = policy
        self.settings = settings
        model = policy.backbone.model
        frozen_input = model.get_input_embeddings() if settings.train_encoder else model.get_encoder()
        frozen = {*frozen_input.parameters(), *model.get_output_embeddings().parameters()}
        self.trained_weights = {name: weight for name, weight in policy.named_parameters() if weight not in frozen}
        self.reference_weights = {name: weight.detach().clone() for name, weight in self.trained_weights.items()}
        hidden_size = model.config.hidden_size
        self.critic = nn.Sequential(
            nn.LayerNorm(hidden_size), nn.Linear(hidden_size, 128), nn.ReLU(), nn.Linear(128, 1)
        ).to(policy.backbone.device)

    def forward(self, batch: Batch) -> Prediction:
        """Return each token's log-probability and each state's value. The critic's loss does not reach the policy.

        Args:
            batch: A batch of episodes.
        """
        log_probs, states = self.policy(batch)
        values = self.critic(states.detach().float()).squeeze(-1)
        return Prediction(log_probs[batch["episode_indices"]], values[batch["episode_indices"]])

    @torch.no_grad()
    def estimate_advantages(self, batch: Batch, prediction: Prediction) -> Batch:
        """Return what stays fixed during the updates: `old_log_probs`, `kl`, `advantages` and `value_targets`.

        Args:
            batch: A batch of episodes.
            prediction: The output of `forward` with the weights that sampled them.
        """
        settings = self.settings
        log_probs = prediction.log_probs.detach()
        reference_log_probs, _ = torch.func.functional_call(self.policy, self.reference_weights, (batch,))
        kl = (log_probs - reference_log_probs[batch["episode_indices"]]).sum(1)
        final_rewards = batch["rewards"] - settings.beta * kl  # R_EOS
        estimates = {"old_log_probs": log_probs, "kl": kl}
        if settings.method == "group":  # every token of an episode gets the episode's advantage
            advantages = compute_leave_one_out_advantages(final_rewards, settings.samples)
            return estimates | {"advantages": advantages[:, None]}

        mask = batch["completion_mask"]
        if settings.shares:
            token_rewards = distribute_reward(final_rewards, log_probs, mask)
        else:
            token_rewards = assign_terminal_reward(final_rewards, mask)
        advantages = compute_gae(token_rewards, prediction.values, mask, settings.gamma, settings.lam)
        # The paper fits the critic to each token's reward. Standard PPO fits it to the return.
        value_targets = token_rewards if settings.shares else advantages + prediction.values
        return estimates | {"advantages": _whiten(advantages, batch["action_mask"]), "value_targets": value_targets}

    def compute_loss(self, batch: Batch, prediction: Prediction | None = None) -> Tensor:
        """Return stage 2's loss: minus the mean clipped objective, plus with "ppo" the critic's squared error.

        Args:
            batch: A batch of episodes, with the output of `estimate_advantages`.
            prediction: The output of `forward`, if the caller has it already.
        """
        log_probs, values = prediction or self(batch)
        ratio = (log_probs - batch["old_log_probs"]).exp()
        objective = compute_clipped_objective(ratio, batch["advantages"], self.settings.epsilon)
        policy_loss = -compute_masked_mean(objective, batch["action_mask"])
        if self.settings.method == "group":
            return policy_loss
        value_loss = compute_masked_mean((values - batch["value_targets"]).square(), batch["completion_mask"])
        return policy_loss + self.settings.critic_weight * value_loss


def distribute_reward(final_rewards: Tensor, log_probs: Tensor, mask: Tensor) -> Tensor:
    """Return Rₜ = R_EOS · exp(π(aₜ | sₜ)) / Σₖ exp(π(aₖ | sₖ)): a softmax over probabilities, not their logarithms.

    Args:
        final_rewards: R_EOS, [episodes].
        log_probs: log π(aₜ | sₜ), [episodes, length].
        mask: False after the end token, [episodes, length].
    """
    return final_rewards[:, None] * log_probs.exp().masked_fill(~mask, -torch.inf).softmax(1)


def assign_terminal_reward(final_rewards: Tensor, mask: Tensor) -> Tensor:
    """Return Rₜ = R_EOS for the last token, and 0 for the others.

    Args:
        final_rewards: R_EOS, [episodes].
        mask: False after the end token, [episodes, length].
    """
    is_last = mask & ~F.pad(mask[:, 1:], (0, 1))
    return final_rewards[:, None] * is_last


def compute_gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Return the generalized advantage Aₜ = Σₖ≥ₜ (γλ)ᵏ⁻ᵗ·δₖ, with the TD error δₜ = Rₜ + γ·V(sₜ₊₁) − V(sₜ).

    Args:
        rewards: Rₜ, [episodes, length].
        values: V(sₜ), [episodes, length].
        mask: False after the end token, where R and V count as 0, [episodes, length].
        gamma: γ, the discount.
        lam: λ, from 0 for the TD error alone to 1 for the whole return.
    """
    values = values * mask
    td_errors = rewards * mask + gamma * F.pad(values[:, 1:], (0, 1)) - values
    steps = torch.arange(mask.shape[1], dtype=td_errors.dtype, device=mask.device)
    discounts = ((gamma * lam) ** (steps[:, None] - steps)).tril()  # [k, t]
    return td_errors @ discounts


def compute_leave_one_out_advantages(final_rewards: Tensor, samples: int) -> Tensor:
    """Return each episode's reward minus the mean reward of the other episodes for the same question (RLOO).

    Args:
        final_rewards: R_EOS, [questions * samples], with a question's episodes next to each other.
        samples: Episodes for each question.
    """
    groups = final_rewards.view(-1, samples)
    baselines = (groups.sum(1, keepdim=True) - groups) / (samples - 1)
    return (groups - baselines).flatten()


def compute_clipped_objective(ratio: Tensor, advantages: Tensor, epsilon: float) -> Tensor:
    """Return PPO's min(rₜ·Aₜ, clip(rₜ, 1 − ε, 1 + ε)·Aₜ), which is maximized.

    Args:
        ratio: rₜ, a token's current probability over its probability when it was sampled.
        advantages: Aₜ, broadcastable to `ratio`.
        epsilon: ε, the clip range.
    """
    return torch.minimum(ratio * advantages, ratio.clamp(1 - epsilon, 1 + epsilon) * advantages)


def compute_explained_variance(values: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    """Return 1 for a perfect critic, and 0 for one that is no better than a constant.

    Args:
        values: The critic's predictions.
        targets: Its targets, of the same shape.
        mask: True for the entries that count.
    """
    return 1 - _compute_masked_variance(targets - values, mask) / _compute_masked_variance(targets, mask)


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of the selected entries, or 0 if there are none.

    Args:
        values: Any tensor.
        mask: True for the entries that count.
    """
    return (values * mask).sum() / mask.sum().clamp(min=1)


def _compute_masked_variance(values: Tensor, mask: Tensor) -> Tensor:
    deviations = (values - compute_masked_mean(values, mask)) * mask
    return deviations.square().sum() / (mask.sum() - 1)


def _whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Shift and scale the selected entries to mean 0 and standard deviation 1, if there are at least two."""
    std = _compute_masked_variance(values, mask).sqrt()
    return torch.where(mask.sum() > 1, (values - compute_masked_mean(values, mask)) / (std + 1e-6), values)
