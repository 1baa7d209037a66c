"""Padding, and batch sizes that suit a device."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from promptlab.core import devices

IGNORE_INDEX = -100  # a label that no loss counts, as in torch and transformers

Batch = dict[str, Tensor]  # what a collator makes: input_ids, attention_mask, labels and so on


class BatchLimits(NamedTuple):
    """How much work a device gets at once.

    Args:
        sequences: Sequences that are decoded together.
        prefill_tokens: Tokens in one forward pass over prompts.
        training_tokens: Tokens in one forward pass whose activations are kept for the backward pass.
        prediction_tokens: Tokens in one forward pass of a classifier's prediction.
        cache_bytes: The size of the KV cache.
    """

    sequences: int
    prefill_tokens: int
    training_tokens: int
    prediction_tokens: int
    cache_bytes: int


def get_batch_limits(device: torch.device) -> BatchLimits:
    """Return the limits for a device. A few dozen sequences saturate a CPU; a GPU is limited by its free memory.

    Args:
        device: The model's device.
    """
    if device.type != "cuda":
        return BatchLimits(64, 2048, 1024, 1024, 4 * 2**30)
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)  # other processes' memory is not free
    allocated_bytes = torch.cuda.memory_allocated(device)
    allowed_bytes = int(torch.cuda.get_per_process_memory_fraction(device.index) * total_bytes)
    usable_bytes = min(free_bytes + torch.cuda.memory_reserved(device), allowed_bytes) - allocated_bytes
    if allowed_bytes < 30e9:
        return BatchLimits(512, 8192, 2048, 8192, usable_bytes // 2)
    if not devices.uses_static_shapes(device):
        return BatchLimits(512, 8192, 4096, 8192, usable_bytes // 2)
    return BatchLimits(512, 32768, 8192, 32768, usable_bytes // 2)


def get_padded_length(length: int, device: torch.device, max_length: int) -> int:
    """Return the length that a batch is padded to: with static shapes, the next of 32, 48, 64, 96, 128, 192, ...

    Args:
        length: The length of the batch's longest sequence.
        device: The model's device.
        max_length: The length of the longest sequence in any batch. No batch is padded beyond it.
    """
    if not devices.uses_static_shapes(device):
        return length
    power_of_two = max(32, 1 << (length - 1).bit_length())
    bucket = power_of_two * 3 // 4 if 32 < length <= power_of_two * 3 // 4 else power_of_two
    return max(length, min(bucket, max_length))


def pad_sequences(sequences: Sequence[Sequence[int]], value: int = 0, length: int | None = None) -> Tensor:
    """Pad on the right, and return a [batch, length] tensor on the CPU.

    Args:
        sequences: Lists of integers.
        value: The padding value.
        length: The padded length. The default is that of the longest sequence.
    """
    table = np.full((len(sequences), length or max(map(len, sequences))), value, np.int64)
    for row, sequence in zip(table, sequences):
        row[: len(sequence)] = sequence
    return torch.from_numpy(table)


def collate_sequences(sequences: Sequence[Sequence[int]], length: int | None = None) -> Batch:
    """Return right-padded `input_ids` and their boolean `attention_mask`, both [batch, length] on the CPU.

    Args:
        sequences: Lists of token ids.
        length: The padded length. The default is that of the longest sequence.
    """
    input_ids = pad_sequences(sequences, -1, length)  # any real token id may also be the padding token
    return {"input_ids": input_ids.clamp(min=0), "attention_mask": input_ids >= 0}


def move_batch(batch: Batch, device: torch.device) -> Batch:
    """Copy a batch to a device, without waiting for a GPU to finish its earlier work.

    Args:
        batch: Tensors by name.
        device: The destination.
    """
    return {name: tensor.to(device, non_blocking=device.type == "cuda") for name, tensor in batch.items()}


def split_by_token_count(lengths: Sequence[int], max_tokens: int) -> Iterator[slice]:
    """Split consecutive sequences into micro-batches. A sequence longer than `max_tokens` forms its own.

    Args:
        lengths: The length of each sequence.
        max_tokens: The most tokens in a micro-batch, padding included.
    """
    start = 0
    longest = 0
    for index, length in enumerate(lengths):
        longest = max(longest, length)
        if index > start and longest * (index - start + 1) > max_tokens:
            yield slice(start, index)
            start = index
            longest = length
    if lengths:
        yield slice(start, len(lengths))
