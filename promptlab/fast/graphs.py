"""CUDA graphs: record a function's kernels once, then launch them all with one call.

A training step or a decoded token is hundreds of short kernels, and Python launches them more slowly than a GPU runs
them. A graph replays the same kernels on the same memory. So the function must keep its state in tensors that it
updates in place, and never read a value back to the host.
"""

import functools
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from promptlab.core import devices
from promptlab.core.batching import Batch, move_batch

MAX_GRAPHS = 64
SYNC_INTERVAL = 8


def get_sync_interval(device: torch.device) -> int:
    """Return the number of steps between two reads of flags from the device. On a CPU a read is free.

    Args:
        device: The model's device.
    """
    return SYNC_INTERVAL if devices.uses_static_shapes(device) else 1


class GraphRunner:
    """Calls a function, as one CUDA graph for each set of input shapes and constants.

    Args:
        function: Takes batches on the device, then any constants, and returns a tensor.
        device: The function's device. Without CUDA and static shapes it is simply called.
        capture: Whether the function can be captured.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device, capture: bool = True) -> None:
        self.function = function
        self.device = device
        self.capture = capture and device.type == "cuda" and devices.uses_static_shapes(device)
        self.is_warm = False
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Batch], Tensor]] = {}

    def __call__(self, batches: Sequence[Batch], *constants: Hashable) -> Tensor:
        """Return the function's result, which is valid until the next call."""
        if self.capture and not self.is_warm:
            # A tensor that outlives this call would pin the cached block it is in, which may be a whole KV cache.
            torch.cuda.empty_cache()
        if not self.capture or not self.is_warm:  # libraries allocate their handles in the first call
            self.is_warm = True
            return self.function([move_batch(batch, self.device) for batch in batches], *constants)
        key = (*constants, *((name, tensor.shape) for batch in batches for name, tensor in batch.items()))
        if key not in self.graphs:
            self.graphs[key] = self._record(batches, constants)
        graph, inputs, output = self.graphs[key]
        for batch, buffers in zip(batches, inputs):
            for name, tensor in batch.items():
                buffers[name].copy_(tensor, non_blocking=True)
        graph.replay()
        return output

    def clear(self) -> None:
        """Free the graphs and their memory."""
        self.graphs.clear()

    def _record(
        self, batches: Sequence[Batch], constants: Sequence[Hashable]
    ) -> tuple[torch.cuda.CUDAGraph, list[Batch], Tensor]:
        if len(self.graphs) in (0, MAX_GRAPHS):
            self.clear()
            torch.cuda.empty_cache()  # graphs allocate from their own pool, which they all share
            self.pool = torch.cuda.graph_pool_handle()
        inputs = [{name: torch.empty_like(t, device=self.device) for name, t in batch.items()} for batch in batches]
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self.device)  # starting a capture resets the random state that earlier replays read
        with torch.cuda.stream(_get_capture_stream(self.device)):
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                output = self.function(inputs, *constants)
            finally:
                graph.capture_end()
        torch.cuda.synchronize(self.device)
        return graph, inputs, output


@functools.cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for all captures, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)
