"""A preallocated KV cache with a length for each slot."""

import torch
from torch import Tensor

from promptlab.core import devices

WIDTH_STEP = 32  # with static shapes, attention reads a multiple of this many positions


class KVCache:
    """The keys and values of one sequence in each slot. The active sequences occupy the first slots.

    Args:
        like: A tensor with the cache's dtype and device.
        layer_count: The number of layers.
        slot_count: The most sequences at once.
        head_count: The number of key and value heads.
        max_length: The most tokens in a sequence.
        head_size: The size of a head.
    """

    def __init__(
        self, like: Tensor, layer_count: int, slot_count: int, head_count: int, max_length: int, head_size: int
    ) -> None:
        self.width_step = WIDTH_STEP if devices.uses_static_shapes(like.device) else 1
        self.max_length = max_length + -max_length % self.width_step
        self.states = like.new_empty(layer_count, 2, slot_count, head_count, self.max_length, head_size)
        self.lengths = torch.zeros(slot_count, dtype=torch.long, device=like.device)
        self.slot_indices = torch.arange(slot_count, device=like.device)[:, None]
        self.initialized_width = 0

    def reserve(self, length: int) -> int:
        """Make the first positions readable, and return the width that attention reads.

        Masked positions must still be finite. They are zeroed only when needed, as a CPU pays for each page it writes.

        Args:
            length: The length of the longest sequence after the coming steps.
        """
        width = min(length + -length % self.width_step, self.max_length)
        if width > self.initialized_width:
            self.states[..., self.initialized_width : width, :] = 0
            self.initialized_width = width
        return width

    def advance(self, batch_size: int, token_count: int) -> Tensor:
        """Lengthen the first slots' sequences, and return the new tokens' positions as [batch, token_count].

        Args:
            batch_size: The number of slots.
            token_count: The number of new tokens in each.
        """
        positions = self.lengths[:batch_size, None] + torch.arange(token_count, device=self.lengths.device)
        self.lengths[:batch_size] += token_count
        return positions.clamp(max=self.max_length - 1)  # a finished sequence stays in the batch for a few steps

    def update(self, layer_index: int, positions: Tensor, key: Tensor, value: Tensor, width: int) -> Tensor:
        """Store new keys and values, and return those to attend to, as [2, batch, heads, width, head_size].

        Args:
            layer_index: The layer.
            positions: [batch, tokens], from `advance`.
            key: [batch, tokens, heads, head_size].
            value: The same shape.
            width: From `reserve`.
        """
        batch_size = len(positions)
        states = self.states[layer_index]
        new_states = torch.stack([key, value], 2).to(states.dtype)
        states[:, self.slot_indices[:batch_size], :, positions] = new_states
        return states[:, :batch_size, :, :width]

    def move(self, sources: Tensor, targets: Tensor) -> None:
        """Move sequences to other slots.

        Args:
            sources: The slots to read.
            targets: The slots to overwrite.
        """
        self.lengths[targets] = self.lengths[sources]
        for states in self.states[..., : self.initialized_width, :]:
            states.index_copy_(1, targets, states.index_select(1, sources))
