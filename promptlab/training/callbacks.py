"""Callbacks of the training loop."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

VALIDATION_COUNT = 4  # in one training run

Score = float | tuple[float, ...]


@dataclass
class TrainerState:
    """What a callback sees of a training run.

    Args:
        parameters: The trained parameters by name.
        step_count: The number of steps in the run.
        step: The number of steps that are done.
        example_indices: The current batch. `on_step_begin` may replace it; an empty batch skips the update.
    """

    parameters: Mapping[str, Tensor]
    step_count: int
    step: int = 0
    example_indices: list[int] = field(default_factory=list)


class Callback:
    """The base class of callbacks. Override the events that you need."""

    def on_train_begin(self, state: TrainerState) -> None:
        """Called once before the first step, or before the first step after resuming.

        Args:
            state: The run's state.
        """

    def on_step_begin(self, state: TrainerState) -> None:
        """Called before a batch is collated.

        Args:
            state: The run's state.
        """

    def on_pre_optimizer_step(self, state: TrainerState) -> None:
        """Called before the gradients are clipped. With `supports_cuda_graphs = True`, use tensor operations only.

        Args:
            state: The run's state.
        """

    def on_step_end(self, state: TrainerState) -> None:
        """Called after the update, with `state.step` counting it.

        Args:
            state: The run's state.
        """

    def on_train_end(self, state: TrainerState) -> None:
        """Called once after the last step.

        Args:
            state: The run's state.
        """

    def get_state(self) -> tuple[Any, dict[str, Tensor]]:
        """Return a JSON value and tensors, which a checkpoint keeps for `set_state`."""
        return None, {}

    def set_state(self, value: Any, tensors: dict[str, Tensor]) -> None:
        """Restore the callback when a run resumes.

        Args:
            value: The JSON value from `get_state`.
            tensors: The tensors from `get_state`.
        """


class BestCheckpoint(Callback):
    """Validates at evenly spaced steps, and ends the run with the first weights that had the highest score.

    Args:
        compute_validation_score: Scores the current weights. `scores` holds its results by step.
        include_start: Whether the weights before the first step compete too.
    """

    def __init__(self, compute_validation_score: Callable[[], Score], include_start: bool = False) -> None:
        self.compute_validation_score = compute_validation_score
        self.include_start = include_start
        self.scores: dict[int, Any] = {}
        self.best_weights: dict[str, Tensor] = {}

    def on_train_begin(self, state: TrainerState) -> None:
        """Validate the starting weights, if they compete.

        Args:
            state: The run's state.
        """
        if self.include_start and state.step == 0:
            self._validate(state)

    def on_step_end(self, state: TrainerState) -> None:
        """Validate after each quarter of the run.

        Args:
            state: The run's state.
        """
        if state.step in {math.ceil(state.step_count * (i + 1) / VALIDATION_COUNT) for i in range(VALIDATION_COUNT)}:
            self._validate(state)

    def on_train_end(self, state: TrainerState) -> None:
        """Load the best weights.

        Args:
            state: The run's state.
        """
        load_weights(state.parameters, self.best_weights)
        self.best_weights = {}

    def get_state(self) -> tuple[Any, dict[str, Tensor]]:
        """Return the scores and the best weights so far."""
        return list(self.scores.items()), self.best_weights

    def set_state(self, value: Any, tensors: dict[str, Tensor]) -> None:
        """Restore the scores and the best weights.

        Args:
            value: Pairs of a step and its score.
            tensors: The best weights so far.
        """
        self.scores.update({step: tuple(score) if isinstance(score, list) else score for step, score in value})
        self.best_weights = tensors

    def _validate(self, state: TrainerState) -> None:
        self.scores[state.step] = self.compute_validation_score()
        if max(self.scores, key=self.scores.__getitem__) == state.step:
            self.best_weights = {}  # first, so that there are never two copies
            if state.step < state.step_count:  # the last weights are already in place
                self.best_weights = copy_weights(state.parameters)


def copy_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return copies of the weights on the CPU.

    Args:
        weights: Tensors by name.
    """
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights.items()}


def load_weights(weights: Mapping[str, Tensor], copies: Mapping[str, Tensor]) -> None:
    """Copy values into the weights, in place.

    Args:
        weights: The destination tensors by name.
        copies: The values, for some or all of those names.
    """
    for name, tensor in copies.items():
        weights[name].data.copy_(tensor)
