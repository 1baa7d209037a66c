"""What to generate, and how the next token is chosen. Every decoder uses this sampler."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from promptlab.core.errors import PromptlabError, check_counts, check_number
from promptlab.models.base import TextModel


class Request(NamedTuple):
    """One text to generate.

    Args:
        input_ids: The prompt.
        strengths: One for each adapter.
        seed: The seed of its own random numbers, so that a sample does not depend on its batch.
    """

    input_ids: list[int]
    strengths: tuple[float, ...] = ()
    seed: str = ""


@dataclass(frozen=True)
class SamplingParams:
    """All of the decoding settings. Nothing is inherited from a checkpoint.

    Args:
        max_new_tokens: The most tokens to generate.
        temperature: 0 for greedy decoding.
        top_k: Sample among this many of the likeliest tokens. The default is all.
        one_line: Stop at the first line break that follows some text.
    """

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int | None = None
    one_line: bool = False

    def __post_init__(self) -> None:
        check_counts(max_new_tokens=self.max_new_tokens, top_k=1 if self.top_k is None else self.top_k)
        check_number("temperature", self.temperature, minimum=0)


class Constraint(Protocol):
    """Constrained decoding. Its state is tensors with a row for each request, updated in place on the device."""

    def get_allowed_ids(self, indices: Tensor) -> Tensor:
        """Return the tokens that may come next, [batch, n]. A row with fewer repeats one of them.

        Args:
            indices: [batch], distinct requests.
        """

    def advance(self, indices: Tensor, token_ids: Tensor) -> None:
        """Take the next tokens. A finished request keeps getting the end token, which must change nothing.

        Args:
            indices: [batch], distinct requests.
            token_ids: [batch].
        """


def select_tokens(logits: Tensor, uniforms: Tensor, params: SamplingParams) -> Tensor:
    """Return the greedy tokens, or sample them by inverting the cumulative distribution. The result is [batch].

    Args:
        logits: [batch, vocabulary].
        uniforms: [batch, 1], random numbers in (0, 1].
        params: The temperature and top-k.
    """
    if params.temperature == 0:
        return logits.argmax(-1)
    if params.top_k:
        logits, token_ids = logits.topk(min(params.top_k, logits.shape[1]))
    shifted = (logits - logits.amax(-1, keepdim=True)).float()
    cumulative = (shifted / params.temperature).exp_().cumsum_(-1)
    indices = torch.searchsorted(cumulative, uniforms * cumulative[:, -1:]).clamp(max=logits.shape[1] - 1)
    return (token_ids.gather(1, indices) if params.top_k else indices)[:, 0]


class TokenSampler:
    """Chooses and stores the tokens of many requests. Its state stays on the device, with a row for each request.

    Args:
        model: The model, for its device and its stop tokens.
        seeds: Each request's seed. Its random numbers are drawn beforehand.
        params: The decoding settings.
        constraint: Limits the tokens that may be chosen.
    """

    def __init__(
        self, model: TextModel, seeds: Sequence[str], params: SamplingParams, constraint: Constraint | None = None
    ) -> None:
        self.params = params
        self.constraint = constraint
        self.max_new_tokens = params.max_new_tokens
        self.stop_ids = torch.tensor(model.stop_ids, dtype=torch.long, device=model.device)
        self.end_id = model.stop_ids[0] if model.stop_ids else 0
        # The last column takes what is generated for a request that has already finished.
        shape = (len(seeds), params.max_new_tokens + 1)
        self.token_ids = torch.zeros(shape, dtype=torch.long, device=model.device)
        self.lengths = torch.zeros(len(seeds), dtype=torch.long, device=model.device)
        self.uniform_counts = torch.zeros_like(self.lengths)  # a forced token uses no random number
        self.finished, self.stopped, self.has_text, self.overflowed = self.lengths.new_zeros(4, len(seeds)).bool()
        uniforms = np.zeros(shape, np.float32)
        for row, rng in zip(uniforms, map(random.Random, seeds if params.temperature else ())):
            row[:] = [1 - rng.random() for _ in row]
        self.uniforms = torch.from_numpy(uniforms).to(model.device)
        if params.one_line:
            self.line_flags = model.line_flags

    def sample_next_token(self, logits: Tensor, indices: Tensor) -> Tensor:
        """Choose, store and return the next token of each request, [batch].

        Args:
            logits: [batch, vocabulary].
            indices: [batch], distinct requests.
        """
        uses_uniform = ~self.finished[indices]
        if self.constraint:
            allowed_ids = self.constraint.get_allowed_ids(indices)
            uses_uniform &= _has_choice(allowed_ids) | (self.lengths[indices] == 0)
            logits = torch.full_like(logits, -torch.inf).scatter_(1, allowed_ids, logits.gather(1, allowed_ids))
        self.overflowed[indices] |= ~logits.amax(-1).isfinite() & ~self.finished[indices]
        uniforms = self.uniforms[indices, self.uniform_counts[indices]]
        self.uniform_counts[indices] += uses_uniform
        return self._append(select_tokens(logits, uniforms[:, None], self.params), indices)

    def append_forced_tokens(self, token_ids: Tensor, indices: Tensor) -> Tensor:
        """While the constraint leaves no request a choice, store its tokens. Return all that the model has not read.

        Args:
            token_ids: [batch, 1], the latest tokens.
            indices: [batch], distinct requests.
        """
        while self.constraint and not self.finished[indices].all():
            allowed_ids = self.constraint.get_allowed_ids(indices)
            if (_has_choice(allowed_ids) & ~self.finished[indices]).any():
                break
            token_ids = torch.cat([token_ids, self._append(allowed_ids[:, 0], indices)[:, None]], 1)
        return token_ids

    def get_outputs(self, indices: list[int]) -> list[tuple[list[int], bool]]:
        """Return each request's tokens, and whether it stopped by itself and not at `max_new_tokens`.

        Args:
            indices: Finished requests.
        """
        if self.overflowed.any():
            raise PromptlabError("The model's logits overflowed. Use a smaller strength, or dtype='float32'.")
        rows = zip(self.token_ids[indices].tolist(), self.lengths[indices].tolist(), self.stopped[indices].tolist())
        return [(token_ids[:length], stopped) for token_ids, length, stopped in rows]

    def _append(self, token_ids: Tensor, indices: Tensor) -> Tensor:
        is_active = ~self.finished[indices]
        token_ids = token_ids.where(is_active, self.end_id)
        lengths = self.lengths[indices]
        self.token_ids[indices, lengths] = token_ids
        self.lengths[indices] = lengths + is_active
        stops = (token_ids[:, None] == self.stop_ids).any(1)
        if self.params.one_line:
            flags = self.line_flags[token_ids.clamp(max=len(self.line_flags) - 1)]
            has_text, has_break, has_break_after_text = flags.unbind(1)
            stops |= has_break_after_text | (has_break & self.has_text[indices])
            self.has_text[indices] |= has_text
        self.stopped[indices] |= stops & is_active
        self.finished[indices] |= stops | (lengths + 1 >= self.max_new_tokens) | self.overflowed[indices]
        if self.constraint:
            self.constraint.advance(indices, token_ids)
        return token_ids


def _has_choice(allowed_ids: Tensor) -> Tensor:
    return (allowed_ids != allowed_ids[:, :1]).any(1)
