"""Continuous batching: finished sequences leave the batch, and waiting requests take their slots.

The token ids, the lengths and the finished flags stay on the device, and the host reads the flags every few steps.
A step is the model's forward pass and the sampling of the next token, so on CUDA it replays as one graph.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from promptlab.core import devices
from promptlab.fast.graphs import GraphRunner, get_sync_interval

MIN_BATCH_BUCKET = 32  # on a GPU, a smaller batch is no faster


class Sampler(Protocol):
    """Chooses and stores the tokens of every request. `generation.sampling.TokenSampler` documents it."""

    max_new_tokens: int
    finished: Tensor

    def sample_next_token(self, logits: Tensor, indices: Tensor) -> Tensor:
        """Return the next token ids, [batch].

        Args:
            logits: [batch, vocabulary].
            indices: [batch], the requests.
        """

    def append_forced_tokens(self, token_ids: Tensor, indices: Tensor) -> Tensor:
        """Return `token_ids` followed by the tokens that need no logits, [batch, tokens].

        Args:
            token_ids: [batch, 1], the latest tokens.
            indices: [batch], the requests.
        """


class Decoder(Protocol):
    """A model with a cache for `slot_count` sequences."""

    slot_count: int
    supports_cuda_graphs: bool

    def prefill(self, first_slot: int, indices: Sequence[int]) -> Tensor:
        """Start requests in consecutive slots, and return the logits of their first tokens.

        Args:
            first_slot: The first free slot.
            indices: The requests.
        """

    def reserve(self, length: int) -> int:
        """Prepare the cache, and return the `width` for `step`.

        Args:
            length: The length of the longest sequence after the coming steps.
        """

    def step(self, input_ids: Tensor, width: int) -> Tensor:
        """Append tokens to the first slots, and return the next logits, [batch, vocabulary].

        Args:
            input_ids: [batch, tokens].
            width: From `reserve`.
        """

    def move(self, sources: Tensor, targets: Tensor) -> None:
        """Move sequences to other slots.

        Args:
            sources: The slots to read.
            targets: The slots to overwrite.
        """


@torch.no_grad()
def decode(decoder: Decoder, sampler: Sampler, prompt_lengths: dict[int, int]) -> Iterator[list[int]]:
    """Generate for every request, and yield the indices of those that finish.

    Args:
        decoder: The model. It has at most one slot for each request.
        sampler: Holds the generated tokens.
        prompt_lengths: By request index, in the order of admission: the number of tokens that `prefill` caches.
    """
    device = sampler.finished.device
    is_static = devices.uses_static_shapes(device)
    waiting = list(prompt_lengths)
    active: list[int] = []  # the request in each slot
    lengths = dict(prompt_lengths)
    slot_requests = torch.zeros(decoder.slot_count, dtype=torch.long, device=device)
    last_tokens = torch.zeros(decoder.slot_count, 1, dtype=torch.long, device=device)

    def run_step(input_ids: Tensor, width: int) -> Tensor:
        batch_size = len(input_ids)
        logits = decoder.step(input_ids, width)
        last_tokens[:batch_size, 0] = sampler.sample_next_token(logits, slot_requests[:batch_size])
        return last_tokens

    runner = GraphRunner(
        lambda _, size, width: run_step(last_tokens[:size], width), device, decoder.supports_cuda_graphs
    )
    while waiting or active:
        free_count = decoder.slot_count - len(active)
        if waiting and free_count >= decoder.slot_count / 2:  # a few large prefills cost less than many small ones
            admitted = waiting[:free_count]
            del waiting[:free_count]
            slots = slice(len(active), len(active) + len(admitted))
            slot_requests[slots] = torch.tensor(admitted)
            last_tokens[slots, 0] = sampler.sample_next_token(
                decoder.prefill(slots.start, admitted), slot_requests[slots]
            )
            active += admitted
        else:
            longest = max(lengths[index] for index in active)
            if is_static:  # the slots past the active ones hold finished requests, which the sampler leaves alone
                remaining = max(prompt_lengths[index] + sampler.max_new_tokens - 1 - lengths[index] for index in active)
                token_count = min(get_sync_interval(device), remaining)
                bucket = min(max(MIN_BATCH_BUCKET, 1 << (len(active) - 1).bit_length()), decoder.slot_count)
                width = decoder.reserve(longest + token_count)
                for _ in range(token_count):
                    runner((), bucket, width)
            else:
                input_ids = sampler.append_forced_tokens(last_tokens[: len(active)], slot_requests[: len(active)])
                token_count = input_ids.shape[1]
                if not sampler.finished[slot_requests[: len(active)]].all():
                    run_step(input_ids, decoder.reserve(longest + token_count))
            for index in active:
                lengths[index] += token_count

        is_finished = sampler.finished[slot_requests[: len(active)]].tolist()
        finished = [index for index, flag in zip(active, is_finished) if flag]
        active_count = len(active) - len(finished)
        holes = [slot for slot in range(active_count) if is_finished[slot]]
        movers = [slot for slot in range(active_count, len(active)) if not is_finished[slot]]
        if holes:  # the last active sequences fill the holes, so that the batch stays one block
            targets, sources = torch.tensor([holes, movers], device=device)
            decoder.move(sources, targets)
            last_tokens[targets] = last_tokens[sources]
            slot_requests[torch.cat([targets, sources])] = slot_requests[torch.cat([sources, targets])]
            for hole, mover in zip(holes, movers):
                active[hole] = active[mover]
        del active[active_count:]
        if finished:
            yield finished
