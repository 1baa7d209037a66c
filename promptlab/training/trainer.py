"""The supervised training loop: AdamW with warm-up and linear decay, resumable at any step."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from transformers.optimization import get_wsd_schedule

from promptlab.core import devices
from promptlab.core.batching import Batch
from promptlab.core.errors import PromptlabError, check_counts, check_number
from promptlab.core.progress import create_progress_bar, report_resume
from promptlab.fast.graphs import GraphRunner, get_sync_interval
from promptlab.training.callbacks import Callback, TrainerState
from promptlab.training.checkpoints import Checkpoint

MAX_GRADIENT_NORM = 1.0
STEPS_PER_WARMUP_STEP = 10
CAPTURABLE_PACKAGES = ("promptlab.", "torch.", "transformers.")

Collate = Callable[[list[int], int], list[Batch]]  # (example indices, step) -> micro-batches


class TrainableModule(Protocol):
    """An `nn.Module` that has a loss."""

    def named_parameters(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """Yield the parameters with their names."""

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return a scalar loss.

        Args:
            batch: One micro-batch, on the module's device.
        """


@dataclass(frozen=True)
class TrainingArguments:
    """The hyperparameters of a run.

    Args:
        step_count: The exact number of optimizer steps.
        batch_size: The number of examples in a step.
        learning_rate: The peak learning rate.
        seed: The seed for the order of the examples.
    """

    step_count: int
    batch_size: int
    learning_rate: float
    seed: int = 0

    def __post_init__(self) -> None:
        check_counts(steps=self.step_count, batch_size=self.batch_size)
        check_number("learning_rate", self.learning_rate, minimum=0)


def count_steps(epochs: int, example_count: int, batch_size: int) -> int:
    """Return the number of steps in whole epochs.

    Args:
        epochs: The number of passes over the examples.
        example_count: The number of examples.
        batch_size: The number of examples in a step.
    """
    check_counts(epochs=epochs, batch_size=batch_size)
    return epochs * math.ceil(example_count / batch_size)


def sample_batches(groups: Sequence[Hashable], arguments: TrainingArguments) -> list[list[int]]:
    """Return the example indices of every step, shuffled again for each epoch.

    Args:
        groups: A value for each example. Examples with equal values stay together, to share a prefix.
        arguments: The run's hyperparameters.
    """
    members: dict[Hashable, list[int]] = {}
    for index, group in enumerate(groups):
        members.setdefault(group, []).append(index)
    # At most a quarter of a batch comes from one run of a group, so that every step sees several groups.
    run_length = max(1, arguments.batch_size // 4)
    runs = [indices[i : i + run_length] for indices in members.values() for i in range(0, len(indices), run_length)]
    rng = np.random.default_rng(arguments.seed)
    batches: list[list[int]] = []
    while runs and len(batches) < arguments.step_count:
        order = [index for i in rng.permutation(len(runs)) for index in runs[i]]
        batches += [order[i : i + arguments.batch_size] for i in range(0, len(order), arguments.batch_size)]
    return batches[: arguments.step_count]


def can_capture(module: torch.nn.Module, callbacks: Sequence[Callback]) -> bool:
    """Return whether a step may be replayed. A replay runs no Python, so a user's class must declare that it may.

    Args:
        module: The module to train. Each of its submodules must allow it.
        callbacks: The run's callbacks. Only those that override `on_pre_optimizer_step` run inside a step.
    """
    hooks = [item for item in callbacks if type(item).on_pre_optimizer_step is not Callback.on_pre_optimizer_step]
    return all(
        getattr(item, "supports_cuda_graphs", type(item).__module__.startswith(CAPTURABLE_PACKAGES))
        for item in [*module.modules(), *hooks]
    )


@torch.enable_grad()
@devices.explain_out_of_memory("Lower batch_size, or shorten the longest examples.")
def train(
    module: TrainableModule,
    collate: Collate,
    groups: Sequence[Hashable],
    arguments: TrainingArguments,
    *,
    parameters: Mapping[str, Tensor] | None = None,
    learning_rates: Mapping[str, float] | None = None,
    dtype: torch.dtype = torch.float32,
    scale_loss: bool = False,
    callbacks: Sequence[Callback] = (),
    checkpoint_directory: Path | None = None,
    capture: bool = False,
) -> list[float]:
    """Train the parameters in place, freeze them, and return each step's loss.

    Args:
        module: Its `compute_loss` is summed over the micro-batches of a step.
        collate: Returns a step's micro-batches, on the CPU. It must depend only on its arguments.
        groups: `range(example_count)`, or as for `sample_batches`.
        arguments: The hyperparameters.
        parameters: What to train. The default is the module's parameters that require a gradient.
        learning_rates: The peak learning rates of the parameters that have their own.
        dtype: The autocast dtype. In float16 the loss is scaled, so that small gradients survive.
        scale_loss: Scale the loss in any case, for a frozen model that is stored in float16.
        callbacks: Called in order at each event.
        checkpoint_directory: Where the run saves its state, and resumes from. It is deleted at the end.
        capture: On CUDA, replay each step as a graph. `compute_loss` must not synchronize with the host.
    """
    if parameters is None:
        parameters = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
    tensors = [tensor.requires_grad_() for tensor in parameters.values()]
    device = tensors[0].device
    state = TrainerState(parameters, arguments.step_count)
    optimizer = _create_optimizer(parameters, arguments.learning_rate, learning_rates or {})
    scaler = torch.amp.GradScaler(device.type, init_scale=1024.0, enabled=scale_loss or dtype == torch.float16)
    losses = torch.zeros(arguments.step_count, device=device)

    def run_step(micro_batches: Sequence[Batch]) -> Tensor:
        """Forward, backward, clipping and update. Nothing here reads a value back from the device."""
        total_loss = torch.zeros((), device=device)
        for batch in micro_batches:
            with devices.autocast(device, dtype):
                loss = module.compute_loss(batch)
            scaler.scale(loss).backward()
            total_loss += loss.detach()
        scaler.unscale_(optimizer)
        for callback in callbacks:
            callback.on_pre_optimizer_step(state)
        norm = torch.nn.utils.clip_grad_norm_(tensors, MAX_GRADIENT_NORM)
        # A reference to `runner` here would be a cycle, which keeps the model in memory until a garbage collection.
        is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        for group in optimizer.param_groups:
            group["capturable"] = is_capturing  # torch warns about a capturable step that runs eagerly
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=device.type != "cpu")  # a CPU pays for each page that it frees and takes again
        # The scaler itself skips a step whose gradient overflowed.
        return total_loss if scaler.is_enabled() else total_loss.where(norm.isfinite(), torch.nan)

    runner = GraphRunner(run_step, device, capture)
    checkpoint = None
    if checkpoint_directory:
        saved = {f"{key}/{name}": t for name, p in parameters.items() for key, t in optimizer.state[p].items()}
        checkpoint = Checkpoint(checkpoint_directory, {**parameters, **saved, "losses": losses}, scaler, callbacks)
        state.step = checkpoint.resume()
    if state.step:
        report_resume("training steps", state.step, state.step_count)
    scheduler = _create_scheduler(optimizer, state)
    batches = sample_batches(groups, arguments)[state.step :]

    for callback in callbacks:
        callback.on_train_begin(state)
    with create_progress_bar(state.step_count, "training", state.step) as bar:
        for example_indices in batches:
            state.example_indices = example_indices
            for callback in callbacks:
                callback.on_step_begin(state)
            if state.example_indices:
                losses[state.step] = runner(collate(state.example_indices, state.step))
            with warnings.catch_warnings(action="ignore"):  # it warns if the first batch was skipped
                scheduler.step()
            state.step += 1
            bar.update()
            reads_losses = state.step % get_sync_interval(device) == 0 or state.step == state.step_count
            if reads_losses:
                _check_finite(losses, checkpoint)
            for callback in callbacks:
                callback.on_step_end(state)
            if reads_losses and checkpoint and state.step < state.step_count:
                checkpoint.save_if_due(state.step)
    runner.clear()
    optimizer.state.clear()
    for callback in callbacks:
        callback.on_train_end(state)
    for tensor in tensors:
        tensor.requires_grad_(False)
        tensor.grad = None
    if checkpoint:
        checkpoint.delete()
    return losses.tolist()


def _create_optimizer(
    parameters: Mapping[str, Tensor], learning_rate: float, learning_rates: Mapping[str, float]
) -> torch.optim.AdamW:
    """A CUDA graph needs the learning rates as tensors, and the optimizer's state to exist before it is captured."""
    device = next(iter(parameters.values())).device
    by_rate: dict[float, list[Tensor]] = {}
    for name, tensor in parameters.items():
        by_rate.setdefault(float(learning_rates.get(name, learning_rate)), []).append(tensor)
    groups = [
        {
            "params": tensors,
            "initial_lr": rate,
            "lr": torch.tensor(rate, device=device) if device.type == "cuda" else rate,
        }
        for rate, tensors in by_rate.items()
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
    for tensor in parameters.values():
        moments = {name: torch.zeros_like(tensor) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[tensor] = {"step": torch.zeros((), device=device), **moments}
    return optimizer


def _create_scheduler(optimizer: torch.optim.Optimizer, state: TrainerState) -> torch.optim.lr_scheduler.LRScheduler:
    """Linear warm-up, then linear decay. It counts from 1, so that no step is spent at a learning rate of zero."""
    warmup_steps = math.ceil(state.step_count / STEPS_PER_WARMUP_STEP)
    decay_steps = state.step_count - warmup_steps
    return get_wsd_schedule(
        optimizer, warmup_steps, decay_steps, num_stable_steps=1, decay_type="linear", last_epoch=state.step
    )


def _check_finite(losses: Tensor, checkpoint: Checkpoint | None) -> None:
    failed_steps = (~losses.isfinite()).nonzero().flatten().tolist()
    if failed_steps:
        if checkpoint:
            checkpoint.delete()
        raise PromptlabError(
            f"The loss or its gradient is not finite at step {failed_steps[0] + 1}, so training stopped and its "
            "weights were discarded. Lower learning_rate, or use dtype='float32'."
        )
