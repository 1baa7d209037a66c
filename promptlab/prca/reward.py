"""Stage 2: reinforcement learning from the generator's answers.

An input is encoded once for its rollouts and the first update. A frozen encoder's output also serves the reference
policy and the other updates. There is no dropout, so the first probability ratio is exactly 1.
"""

import math
from collections.abc import Callable, Sequence

import torch

from promptlab.core.batching import Batch, move_batch
from promptlab.core.errors import PromptlabError
from promptlab.core.progress import create_progress_bar
from promptlab.models.seq2seq import EncoderOutput
from promptlab.prca.constraint import PolicyInput
from promptlab.prca.modeling import ActorCritic, Policy, RewardSettings, compute_explained_variance, compute_masked_mean
from promptlab.prca.processing import Episode, Processor
from promptlab.prca.reader import RewardFunction
from promptlab.prca.rollout import generate_episodes
from promptlab.training.callbacks import BestCheckpoint, TrainerState
from promptlab.training.trainer import TrainingArguments, count_steps, sample_batches

CRITIC_LEARNING_RATE = 1e-3

Metrics = dict[str, float]


class RewardTrainer:
    """Stage 2's loop: sample contexts, get their rewards, and update the policy.

    Args:
        policy: The policy. Its current weights become the reference.
        processor: Its processor.
        settings: The hyperparameters.
    """

    def __init__(self, policy: Policy, processor: Processor, settings: RewardSettings) -> None:
        self.processor = processor
        self.settings = settings
        self.module = ActorCritic(policy, settings)
        self.weights = [weight.requires_grad_() for weight in self.module.trained_weights.values()]
        groups: list[dict] = [
            {"params": self.weights},
            {"params": list(self.module.critic.parameters()), "lr": CRITIC_LEARNING_RATE},
        ]
        self.optimizer = torch.optim.AdamW(groups, settings.learning_rate, weight_decay=0.0, fused=True)

    def train(
        self,
        inputs: Sequence[PolicyInput],
        reward_function: RewardFunction,
        compute_validation_score: Callable[[], float],
        seed: int,
    ) -> list[Metrics]:
        """Run every step, keep the weights with the best validation score, and return the metrics of each step.

        Args:
            inputs: The training questions.
            reward_function: Scores contexts.
            compute_validation_score: Scores the current weights. The initial weights are scored too, as step 0.
            seed: Seeds the order of the questions and the sampling.
        """
        settings = self.settings
        step_count = count_steps(settings.epochs, len(inputs), settings.batch_size)
        arguments = TrainingArguments(step_count, settings.batch_size, settings.learning_rate, seed)
        state = TrainerState(self.module.trained_weights, step_count)
        best = BestCheckpoint(compute_validation_score, include_start=True)
        best.on_train_begin(state)
        log: list[Metrics] = [{"step": 0}]
        with create_progress_bar(step_count, "stage 2") as progress_bar:
            for indices in sample_batches(range(len(inputs)), arguments):
                state.step += 1
                metrics = self.run_step([inputs[index] for index in indices], reward_function, f"{seed} {state.step}")
                log.append({"step": state.step, **metrics})
                best.on_step_end(state)
                progress_bar.update()
        best.on_train_end(state)
        for step, score in best.scores.items():
            log[step]["dev"] = score
        return log

    def run_step(self, inputs: Sequence[PolicyInput], reward_function: RewardFunction, seed: str) -> Metrics:
        """Sample episodes for a batch of questions, update the policy on them, and return the step's metrics.

        Args:
            inputs: The questions. One that gets a NaN reward is left out of the update.
            reward_function: Scores contexts.
            seed: Seeds the sampling.
        """
        policy = self.module.policy
        device = self.processor.device
        sample_count = self.settings.samples if self.settings.method == "group" else 1
        input_indices = [index for index in range(len(inputs)) for _ in range(sample_count)]
        input_batch = move_batch(self.processor.collate_inputs(inputs), device)
        with torch.set_grad_enabled(self.settings.train_encoder):
            input_batch["encoder_states"] = policy.encode(input_batch).hidden_states
        encoder_output = EncoderOutput(input_batch["encoder_states"].detach(), input_batch["attention_mask"])
        episodes = generate_episodes(
            policy,
            self.processor,
            [inputs[index] for index in input_indices],
            self.settings.max_tokens,
            seeds=[f"{seed} {number}" for number in range(len(input_indices))],
            encoder_output=encoder_output.select(input_indices),
        )
        rewards = reward_function([item.input.example for item in episodes], [item.context.text for item in episodes])
        refused_indices = {index for index, reward in zip(input_indices, rewards) if math.isnan(reward)}
        samples = [sample for sample in zip(input_indices, episodes, rewards) if sample[0] not in refused_indices]
        return self.update(self._collate(samples) | input_batch) if samples else {}

    def update(self, batch: Batch) -> Metrics:
        """Take `updates` optimizer steps on a batch of episodes. The metrics are read from the device once, at the end.

        Args:
            batch: A batch for `ActorCritic`, on the device.
        """
        prediction = self.module(batch)
        if self.settings.train_encoder:  # the reference policy and the updated one have other encoders
            batch = {name: value for name, value in batch.items() if name != "encoder_states"}
        batch = batch | self.module.estimate_advantages(batch, prediction)
        metrics = {
            "reward": batch["rewards"].mean(),
            "length": batch["completion_mask"].sum(1).float().mean(),
            "KL": batch["kl"].mean(),
        }
        if self.settings.method == "ppo":
            metrics["explained variance"] = compute_explained_variance(
                prediction.values.detach(), batch["value_targets"], batch["completion_mask"]
            )
        gradient_norms = []
        for update in range(self.settings.updates):
            if update > 0:
                prediction = self.module(batch)
            self.optimizer.zero_grad()
            self.module.compute_loss(batch, prediction).backward()
            gradient_norms.append(torch.nn.utils.clip_grad_norm_(self.weights, 1.0))
            self.optimizer.step()
        ratio = (prediction.log_probs.detach() - batch["old_log_probs"]).exp()
        metrics["clip fraction"] = compute_masked_mean((ratio - 1).abs() > self.settings.epsilon, batch["action_mask"])

        values = torch.stack([*metrics.values(), *gradient_norms]).tolist()
        if not all(map(math.isfinite, values[len(metrics) :])):
            raise PromptlabError("The gradient is not finite, so stage 2 stopped. Lower learning_rate, or raise beta.")
        return dict(zip(metrics, values))

    def _collate(self, samples: Sequence[tuple[int, Episode, float]]) -> Batch:
        """Make a batch of (input index, episode, reward) samples, in which equal episodes share one forward pass."""
        input_indices, episodes, rewards = zip(*samples)
        keys = [(index, *episode.token_ids) for index, episode in zip(input_indices, episodes)]
        distinct = dict(zip(keys, episodes))
        batch = self.processor.collate(list(distinct.values()), self.settings.max_tokens)
        batch["episode_indices"] = torch.tensor(list(map(list(distinct).index, keys)))
        batch["input_indices"] = torch.tensor([key[0] for key in distinct])
        batch["rewards"] = torch.tensor(rewards, dtype=torch.float32)
        for name in ("completion_mask", "action_mask"):
            batch[name] = batch[name][batch["episode_indices"]]
        return move_batch(batch, self.processor.device)
