"""The training callbacks that a classifier's `fit` knows."""

from collections.abc import Callable

from promptlab.training.callbacks import Callback, TrainerState


class ExampleFilter(Callback):
    """The base of a callback that drops training examples, by removing them from `state.example_indices`.

    It records them in `dropped_at`, {example index: fraction of training done}, so that a probe is fitted without them.
    """

    def __init__(self) -> None:
        self.dropped_at: dict[int, float] = {}


class StepWatcher(Callback):
    """Reports the number of steps done, before the first step and after each.

    Args:
        watch: The function to call.
    """

    def __init__(self, watch: Callable[[int], object]) -> None:
        self.watch = watch

    def on_train_begin(self, state: TrainerState) -> None:
        """Call `watch`.

        Args:
            state: The trainer's state.
        """
        self.watch(state.step)

    on_step_end = on_train_begin
