"""Optimizations for a run of batches without gradients."""

import contextlib

from promptlab.fast.cpu.matmul import cache_reordered_weights

MIN_BATCHES_TO_REORDER = 6  # with fewer, reordering the weights costs more than it saves


def freeze_weight_layout(batch_count: int) -> contextlib.AbstractContextManager[None]:
    """Return a context in which the weights must not change, so that a CPU can prepare each of them once.

    Args:
        batch_count: The number of batches that the block computes.
    """
    return cache_reordered_weights() if batch_count >= MIN_BATCHES_TO_REORDER else contextlib.nullcontext()
