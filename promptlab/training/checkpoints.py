"""The state of a training run on disk, from which the same call resumes after an interruption."""

import contextlib
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from promptlab.core.errors import PromptlabError
from promptlab.core.storage import load_cached_object, save_object
from promptlab.training.callbacks import Callback, load_weights

# The interval grows with the size of the state, so that saving takes a small fraction of the run.
MIN_INTERVAL_SECONDS = 20.0
MAX_INTERVAL_SECONDS = 300.0
BYTES_PER_MIN_INTERVAL = 100e6


class Checkpoint:
    """Saves and restores a run: its tensors, the loss scaler, the callbacks and dropout's random state.

    Args:
        directory: Where the state is kept.
        tensors: The parameters, the optimizer's state and the loss history. They are restored in place.
        scaler: The run's loss scaler.
        callbacks: The run's callbacks.
    """

    def __init__(
        self,
        directory: Path,
        tensors: Mapping[str, Tensor],
        scaler: torch.amp.GradScaler,
        callbacks: Sequence[Callback],
    ) -> None:
        self.directory = directory
        self.tensors = tensors
        self.scaler = scaler
        self.callbacks = callbacks
        device = next(iter(tensors.values())).device
        # Apple's MPS has its own generator, so a run that resumes there draws other dropout masks.
        self.rng = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        size_factor = max(1, sum(tensor.nbytes for tensor in tensors.values()) / BYTES_PER_MIN_INTERVAL)
        self.interval = min(size_factor * MIN_INTERVAL_SECONDS, MAX_INTERVAL_SECONDS)
        self.saved_at = time.monotonic()

    def save_if_due(self, step: int) -> None:
        """Save the state, if the interval has passed.

        Args:
            step: The number of steps that are done.
        """
        if time.monotonic() - self.saved_at < self.interval:
            return
        tensors = {**self.tensors, "rng": self.rng.get_state()}
        values = []
        for index, callback in enumerate(self.callbacks):
            value, callback_tensors = callback.get_state()
            values.append(value)
            tensors |= {f"callback {index}/{name}": tensor for name, tensor in callback_tensors.items()}
        info = {"step": step, "scaler": self.scaler.state_dict(), "callbacks": values}
        with contextlib.suppress(PromptlabError):  # a full disk is no reason to lose the run itself
            save_object(self.directory, "checkpoint", info, tensors)
        self.saved_at = time.monotonic()

    def resume(self) -> int:
        """Restore the saved state, and return its number of steps: 0 if there is no intact checkpoint."""
        saved = load_cached_object(self.directory, "checkpoint")
        if saved is None:
            return 0
        load_weights(self.tensors, {name: saved.tensors[name] for name in self.tensors})
        self.rng.set_state(saved.tensors["rng"])
        self.scaler.load_state_dict(saved.info["scaler"])
        for index, callback in enumerate(self.callbacks):
            prefix = f"callback {index}/"
            tensors = {name.removeprefix(prefix): t for name, t in saved.tensors.items() if name.startswith(prefix)}
            callback.set_state(saved.info["callbacks"][index], tensors)
        return saved.info["step"]

    def delete(self) -> None:
        """Delete the saved state."""
        shutil.rmtree(self.directory, ignore_errors=True)
