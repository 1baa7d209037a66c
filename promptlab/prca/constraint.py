"""Constrained decoding that can only copy: the policy selects sentences of its input, each at most once.

It selects a sentence by generating a suffix of it. A model that can answer questions starts that suffix at the answer,
and so points at the sentence that holds it. An abbreviating policy generates only as many of a sentence's first tokens
as identify it. The context always gets the whole sentence.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from promptlab.core.batching import pad_sequences
from promptlab.prca.examples import Example
from promptlab.prca.segmentation import Span


class PolicyInput(NamedTuple):
    """One tokenized input of the policy.

    Args:
        example: The example that it was made from.
        input_ids: The question, and the sentences that fit the window.
        sentences: The text of those sentences. A code block, or a table row with its header, counts as one.
        source_spans: Where each one is in the example's passages.
        token_ranges: The positions of each one in `input_ids`.
        start_positions: The positions at which a suffix may start, in ascending order. No such suffix is a prefix of
            another, so each one identifies its sentence.
        end_positions: For each sentence, the position of the token that selects it: its last, or its abbreviation's.
    """

    example: Example
    input_ids: list[int]
    sentences: list[str]
    source_spans: list[list[Span]]
    token_ranges: list[range]
    start_positions: list[int]
    end_positions: list[int]


class CopyConstraint:
    """The tokens that each request may generate next. Decoding and training both get them here.

    The state is a set of pointers into the input, `candidates`: the positions whose token may come next. A generated
    token moves the matching pointers one position to the right and drops the others. A pointer that passes a sentence's
    end position selects it, and the pointers are reset to the start positions of the sentences that still fit.

    Args:
        inputs: One input for each request.
        max_tokens: The budget of the selected sentences. The first one may exceed it.
        prefix_length: The number of special tokens that start an input. The output starts with them too.
        end_id: The end token, which is allowed after each selected sentence.
        device: The device of the state.
        length: The padded input length. The default is that of the longest input.
    """

    def __init__(
        self,
        inputs: Sequence[PolicyInput],
        max_tokens: int,
        prefix_length: int,
        end_id: int,
        device: torch.device,
        length: int | None = None,
    ) -> None:
        input_ids = pad_sequences([item.input_ids for item in inputs], length=length)
        sentence_numbers = np.zeros(input_ids.shape, np.int64)  # from 1, with 0 outside the sentences
        is_start = np.zeros(input_ids.shape, bool)
        is_last = np.zeros(input_ids.shape, bool)
        for index, item in enumerate(inputs):
            is_start[index, item.start_positions] = True
            is_last[index, item.end_positions] = True
            for number, positions in enumerate(item.token_ranges, 1):
                sentence_numbers[index, positions.start : positions.stop] = number
        candidates = is_start.copy()
        if prefix_length:  # the special tokens are copied first, as sentence 0
            candidates[:] = np.arange(input_ids.shape[1]) == 0
            is_last[:, prefix_length - 1] = True

        self.max_tokens = max_tokens
        self.end_id = end_id
        # [requests, input length]
        self.input_ids = input_ids.to(device)
        self.sentence_numbers = torch.from_numpy(sentence_numbers).to(device)
        self.is_start = torch.from_numpy(is_start).to(device)
        self.is_last = torch.from_numpy(is_last).to(device)
        self.candidates = torch.from_numpy(candidates).to(device)
        # [requests, 1 + sentences]
        self.sentence_lengths = pad_sequences([[0, *map(len, item.token_ranges)] for item in inputs]).to(device)
        self.selection_order = torch.zeros_like(self.sentence_lengths)  # 1 for the first one, 0 if not selected
        # [requests, 1]
        self.may_end = torch.zeros(len(inputs), 1, dtype=torch.bool, device=device)

    def get_allowed_ids(self, indices: Tensor) -> Tensor:
        """Return the allowed tokens, with repetitions, as [batch, input length].

        Args:
            indices: Request numbers, [batch].
        """
        candidates = self.candidates[indices]
        candidate_ids = torch.where(candidates, self.input_ids[indices], -1)
        largest_id = candidate_ids.amax(1, keepdim=True)
        # The question's positions are never candidates, so the filler occurs at least once.
        filler = torch.where(self.may_end[indices] | (largest_id < 0), self.end_id, largest_id)
        return torch.where(candidates, candidate_ids, filler)

    def advance(self, indices: Tensor, token_ids: Tensor) -> None:
        """Consume one generated token for each request. After the end token, only the end token is allowed.

        Args:
            indices: Distinct request numbers, [batch].
            token_ids: The generated tokens, [batch].
        """
        sentence_numbers = self.sentence_numbers[indices]
        matches = self.candidates[indices] & (self.input_ids[indices] == token_ids[:, None])
        completions = matches & self.is_last[indices]
        completed_number = (sentence_numbers * completions).amax(1, keepdim=True)

        order = self.selection_order[indices]
        selected_count = order.amax(1, keepdim=True) + (completed_number > 0)
        order.scatter_(1, completed_number, selected_count * (completed_number > 0))
        self.selection_order[indices] = order

        lengths = self.sentence_lengths[indices]
        remaining_tokens = self.max_tokens - (lengths * (order > 0)).sum(1, keepdim=True)
        is_available = (order == 0) & ((lengths <= remaining_tokens) | (selected_count == 0))
        starts = self.is_start[indices] & is_available.gather(1, sentence_numbers)
        self.candidates[indices] = torch.where(completions.any(1, keepdim=True), starts, matches.roll(1, 1))
        self.may_end[indices] = completed_number > 0

    def get_selected_sentences(self) -> list[list[int]]:
        """Return the indices of each request's selected sentences, in the order of selection."""
        orders = self.selection_order[:, 1:].tolist()
        return [[order.index(rank + 1) for rank in range(max(order, default=0))] for order in orders]


def count_identifying_tokens(sequences: Sequence[list[int]]) -> list[int]:
    """Return the length of each sequence's shortest prefix that no other sequence has.

    Args:
        sequences: Lists of token ids, none of which is a prefix of another.
    """
    counts = [1] * len(sequences)
    # In sorted order, a sequence shares its longest prefix with a neighbour.
    for first, second in pairwise(sorted(range(len(sequences)), key=sequences.__getitem__)):
        count = next(n for n, (a, b) in enumerate(zip(sequences[first], sequences[second]), 1) if a != b)
        counts[first] = max(counts[first], count)
        counts[second] = count
    return counts


def find_prefix_free(sequences: Sequence[list[int]]) -> list[int]:
    """Return the indices of the sequences that are not a prefix of another. Of equal ones, the first is kept.

    Args:
        sequences: Lists of token ids.
    """
    # In descending order, a sequence comes directly after one that it is a prefix of. The sort is stable.
    order = sorted(range(len(sequences)), key=sequences.__getitem__, reverse=True)
    predecessors = [[], *(sequences[index] for index in order)]
    return sorted(
        index for index, previous in zip(order, predecessors) if previous[: len(sequences[index])] != sequences[index]
    )
