"""A generator on this machine: a base, chat or sequence-to-sequence model."""

import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from promptlab.core.batching import (
    IGNORE_INDEX,
    collate_sequences,
    get_batch_limits,
    move_batch,
    pad_sequences,
    split_by_token_count,
)
from promptlab.core.cache import ResultCache
from promptlab.core.devices import Device, explain_out_of_memory
from promptlab.core.errors import PromptlabError, check_counts
from promptlab.generation.base import Generator, validate_prompts
from promptlab.generation.decoding import generate_completions
from promptlab.generation.sampling import Request, SamplingParams
from promptlab.models.auto import load_text_model
from promptlab.models.tokenization import tokenize_label_words


class LocalGenerator(Generator):
    """A generator that runs a model here. A model with a chat template gets each prompt as a user's message.

    Args:
        model: A hub name or a local directory. The attribute `model` is its TextModel.
        max_new_tokens: The most tokens in a text. None means 64, or the default of a method such as UDG.
        temperature: The sampling temperature. None means 0, or the default of a method such as UDG.
        top_k: Sample among this many of the likeliest tokens. None means all, or the default of a method.
        thinking: Let a reasoning model think before it replies. Its reasoning counts towards `max_new_tokens`,
            and is removed from the text.
        seed: The seed of calls that give none.
        device: A name such as "cuda:0", or None to choose.
        dtype: "float32", "bfloat16" or "float16", or None to choose.
        cache: A directory that keeps the texts, so that none is generated twice.
        batch_size: The number of texts that are decoded together, or None to choose.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        thinking: bool = False,
        seed: int = 0,
        device: Device = None,
        dtype: str | None = None,
        cache: str | Path | None = None,
        batch_size: int | None = None,
    ) -> None:
        check_counts(batch_size=1 if batch_size is None else batch_size)
        super().__init__(None, max_new_tokens, temperature, top_k, seed, cache)  # validates before the slow load
        self.model = load_text_model(model, device, dtype)
        self.tokenizer = self.model.tokenizer
        self.batch_size = batch_size
        self._thinking = thinking
        self._model_key = [self.model.cache_key, thinking]

    def fits_context(self, prompts: Sequence[str], max_new_tokens: int) -> bool:
        """Return True if every prompt, in the chat template, and its reply fit the context window.

        Args:
            prompts: The prompts.
            max_new_tokens: The most tokens in a reply.
        """
        longest = max(map(len, self._encode_prompts(prompts, plain=False)), default=0)
        return longest + max_new_tokens <= self.model.max_length

    @torch.no_grad()
    @explain_out_of_memory("Shorten the prompts.")
    def score(self, prompts: Iterable[str], words: Sequence[str]) -> np.ndarray:
        """Return the log-probability [prompts, words] that each word follows each prompt, read as plain text.

        Args:
            prompts: The prompts.
            words: The candidate continuations, each of one or more tokens.
        """
        if isinstance(words, str) or not len(words) or not all(isinstance(word, str) for word in words):
            raise PromptlabError(f"words must be a list of strings, such as ['bad', 'good'], not {words!r:.200}.")
        input_ids = self._encode_prompts(validate_prompts(prompts), plain=True)
        prefix = "" if self.model.is_encoder_decoder else " "
        target_ids = pad_sequences(tokenize_label_words(self.tokenizer, dict(enumerate(words)), prefix), IGNORE_INDEX)
        lengths = np.array([len(ids) for ids in input_ids]) + target_ids.shape[1]
        if (lengths > self.model.max_length).any():
            raise PromptlabError(f"A prompt does not fit the model's window of {self.model.max_length} tokens.")
        device = self.model.device
        order = lengths.argsort(kind="stable")
        scores = np.zeros((len(input_ids), len(words)))
        max_tokens = 2 * get_batch_limits(device).prefill_tokens
        for batch_slice in split_by_token_count((lengths[order] * len(words)).tolist(), max_tokens):
            indices = order[batch_slice]
            batch = move_batch(collate_sequences([input_ids[index] for index in indices]), device)
            targets = target_ids.to(device).expand(len(indices), -1, -1)
            log_probs = self.model.score_targets(batch["input_ids"], batch["attention_mask"], targets).log_probs
            scores[indices] = log_probs.cpu().numpy()
        return scores

    def _encode_prompts(self, prompts: Sequence[str], plain: bool) -> list[list[int]]:
        chat = self.model.has_chat_template and not plain
        return self.model.encode_prompts(prompts, chat=chat, thinking=self._thinking)

    def _generate(
        self, prompts: list[str], seeds: list[str], sampling: SamplingParams, plain: bool, cache: ResultCache
    ) -> list[str]:
        requests = [Request(ids, seed=seed) for ids, seed in zip(self._encode_prompts(prompts, plain), seeds)]
        completions = generate_completions(self.model, requests, sampling, batch_size=self.batch_size, cache=cache)
        empty_count = sum(not completion.text and not completion.finished for completion in completions)
        if empty_count and self.model.has_chat_template and not plain:
            warnings.warn(
                f"{empty_count} of {len(prompts)} replies had no text after max_new_tokens={sampling.max_new_tokens}. "
                "Raise it: a reasoning model spends them on thinking.",
                stacklevel=3,
            )
        return [completion.text for completion in completions]
