"""A batch as one flat list of tokens, which is what the linear layers read."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from promptlab.core import devices
from promptlab.core.batching import pad_sequences


class TokenLayout:
    """Converts between [batch, length, hidden] and [tokens, hidden]. Without static shapes, it drops the padding.

    Args:
        attention_mask: [batch, length], boolean and right-padded.
    """

    def __init__(self, attention_mask: Tensor) -> None:
        self.shape = attention_mask.shape
        self.indices = None
        if devices.uses_static_shapes(attention_mask.device):
            self.starts = torch.arange(self.shape[0], device=attention_mask.device) * self.shape[1]
        else:
            self.indices = attention_mask.flatten().nonzero()[:, 0]
            lengths = attention_mask.sum(1)
            self.starts = lengths.cumsum(0) - lengths  # the index of each sequence's first token

    def flatten(self, padded: Tensor) -> Tensor:
        """Return [tokens, hidden].

        Args:
            padded: [batch, length, hidden].
        """
        tokens = padded.flatten(0, 1)
        return tokens if self.indices is None else tokens.index_select(0, self.indices)

    def unflatten(self, tokens: Tensor) -> Tensor:
        """Return [batch, length, hidden].

        Args:
            tokens: [tokens, hidden].
        """
        if self.indices is not None:
            tokens = tokens.new_zeros(self.shape.numel(), tokens.shape[1]).index_copy_(0, self.indices, tokens)
        return tokens.unflatten(0, self.shape)


class PackedBatch(NamedTuple):
    """The tokens of a causal model's batch.

    Args:
        input_ids: [tokens].
        positions: [tokens], each token's position in its sequence.
        sequence_indices: [tokens], the first sequence that holds the token.
        token_indices: [batch, length], the token at each position. A short sequence repeats its last one.
    """

    input_ids: Tensor
    positions: Tensor
    sequence_indices: Tensor
    token_indices: Tensor


def pack_padded(input_ids: Tensor) -> PackedBatch:
    """Pack a batch with its padding, so that every shape is static.

    Args:
        input_ids: [batch, length], right-padded.
    """
    indices = torch.arange(input_ids.numel(), device=input_ids.device)
    length = input_ids.shape[1]
    return PackedBatch(input_ids.flatten(), indices % length, indices // length, indices.view_as(input_ids))


def pack_shared_prefixes(
    sequences: Sequence[Sequence[int]], groups: Sequence[Hashable], device: torch.device
) -> PackedBatch:
    """Pack a batch with no padding, and with each common prefix once.

    In a causal model a token's state depends only on the tokens before it. So sequences that start alike (a chat
    template's preamble, a passage with several questions) can share those states and their gradients.

    Args:
        sequences: Token ids.
        groups: A value for each sequence, such as its adapter strengths. Only equal groups share a prefix.
        device: The model's device.
    """
    trie: dict[Hashable, int] = {}  # (the previous token's index, token id) -> this token's index
    columns: list[list[int]] = [[], [], []]
    token_ids, positions, sequence_indices = columns
    paths = []
    longest = max(map(len, sequences))
    for sequence_index, (sequence, group) in enumerate(zip(sequences, groups)):
        path: list[int] = []
        for position, token_id in enumerate(sequence):
            index = trie.setdefault((path[-1] if path else (group,), token_id), len(trie))
            if index == len(token_ids):
                token_ids.append(token_id)
                positions.append(position)
                sequence_indices.append(sequence_index)
            path.append(index)
        paths.append(path + path[-1:] * (longest - len(path)))
    return PackedBatch(*pad_sequences(columns).to(device).unbind(), pad_sequences(paths).to(device))  # type: ignore[call-arg]
