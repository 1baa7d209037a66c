"""What the local and the API generator share: sampling settings, seeds, and the caching of finished texts."""

import contextlib
import dataclasses
import shutil
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from promptlab.core.cache import ResultCache, compute_cache_key, compute_digest, get_unfinished_directory
from promptlab.core.errors import MAX_CHARACTERS, PromptlabError
from promptlab.core.progress import report_resume
from promptlab.generation.sampling import SamplingParams
from promptlab.models.reasoning import strip_reasoning

DEFAULT_SAMPLING = SamplingParams(max_new_tokens=64)

TextFunction = Callable[[list[str]], Iterable[str]]


class IncompleteError(PromptlabError):
    """Some replies had no text. A caller that accepts the others must catch this inside `retain_results`.

    Args:
        message: The number of missing texts, and the cause of the first.
        texts: A text for each prompt, with "" where there is none.
    """

    def __init__(self, message: str, texts: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.texts = texts


class Generator(ABC):
    """A function from prompts to texts that saves each text as it ends, so that an interrupted call resumes.

    `sampling` holds the settings in force, and `explicit_sampling` those that the user gave, by name.

    Args:
        model_key: What identifies the model, as for `compute_cache_key`.
        max_new_tokens: The most tokens in a text. None means 64.
        temperature: The sampling temperature. None means 0, which is greedy.
        top_k: Sample among this many of the likeliest tokens. None means all of them.
        seed: The seed of calls that give none.
        cache: A directory that keeps the texts. Without one they are deleted when the call returns.
    """

    _subclass_key: object = None

    def __init_subclass__(cls) -> None:
        """Make a subclass's own `cache_key` a part of the instance's, so that two models never share a key."""
        cls._subclass_key = vars(cls).get("cache_key", "" if cls.__module__.startswith("promptlab.") else None)
        if "cache_key" in vars(cls):
            delattr(cls, "cache_key")

    def __init__(
        self,
        model_key: object,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        seed: int = 0,
        cache: str | Path | None = None,
    ) -> None:
        self.explicit_sampling = _drop_unset(max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k)
        self.sampling = dataclasses.replace(DEFAULT_SAMPLING, **self.explicit_sampling)
        self.seed = seed
        self._model_key = model_key
        self._cache_directory = Path(cache).expanduser() / "answers" if cache else None
        self._caches: dict[str, ResultCache] = {}
        self._sample_counts: Counter[str] = Counter()
        self._retained_directories: set[Path] | None = None

    def __sklearn_clone__(self) -> Self:
        """Clones of an estimator share their generator: its model, its connection and its `max_calls`."""
        return self

    @property
    def cache_key(self) -> str | None:
        """The key of the model and the settings, or None for a user's subclass that sets no `cache_key`."""
        if self._subclass_key is None:
            return None
        return compute_cache_key(self._compute_source_key(), self.sampling, self.explicit_sampling, self.seed)

    @cache_key.setter
    def cache_key(self, value: object) -> None:
        self._subclass_key = value

    def fits_context(self, prompts: Sequence[str], max_new_tokens: int) -> bool:
        """Return False if a prompt and its reply are known to exceed the context window.

        Args:
            prompts: The prompts.
            max_new_tokens: The most tokens in a reply.
        """
        return True

    def __call__(
        self,
        prompts: Iterable[str],
        *,
        plain: bool = False,
        seed: int | None = None,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        one_line: bool = False,
    ) -> list[str]:
        """Return a text for each prompt, in order and without reasoning blocks.

        Args:
            prompts: The prompts.
            plain: Continue each prompt, and do not treat it as a user's message.
            seed: Makes a local model's samples repeatable. Without it, a repeated prompt always gets a new sample.
            max_new_tokens: The most tokens in a text. None means the generator's own, as for the next two.
            temperature: The sampling temperature. 0 is greedy.
            top_k: Sample among this many of the likeliest tokens.
            one_line: Return the first line that holds text. A local model stops there.
        """
        prompts = validate_prompts(prompts)
        settings = _drop_unset(max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k)
        sampling = dataclasses.replace(self.sampling, one_line=bool(one_line), **settings)
        sample_counts = self._sample_counts.copy() if seed is None else Counter()
        seeds = [""] * len(prompts)
        for index, digest in enumerate(map(compute_digest, prompts) if sampling.temperature else ()):
            seeds[index] = f"{self.seed if seed is None else seed} {digest} {sample_counts[digest]}"
            sample_counts[digest] += 1
        with retain_results(self):
            cache = self._open_cache(prompts, seeds, sampling, plain)
            texts = self._generate(prompts, seeds, sampling, plain, cache) if prompts else []
        if seed is None:  # only after success, so that a failed call is repeated with the same seeds
            self._sample_counts = sample_counts
        return [get_first_line(text) if one_line else text.strip() for text in texts]

    @abstractmethod
    def _generate(
        self, prompts: list[str], seeds: list[str], sampling: SamplingParams, plain: bool, cache: ResultCache
    ) -> list[str]:
        """Return a text for each prompt. Reuse what `cache` holds, and add each new text to it."""

    def _compute_source_key(self) -> str:
        return compute_cache_key(type(self).__qualname__, self._subclass_key, self._model_key)

    def _open_cache(self, prompts: list[str], seeds: list[str], sampling: SamplingParams, plain: bool) -> ResultCache:
        if self._subclass_key is None:
            if self._cache_directory:
                warnings.warn(f"cache is ignored until {type(self).__name__} sets a cache_key.", stacklevel=3)
            return ResultCache()
        source_key = self._compute_source_key()
        if self._cache_directory:
            if source_key not in self._caches:
                self._caches[source_key] = ResultCache(self._cache_directory / source_key)
            return self._caches[source_key]
        directory = get_unfinished_directory(compute_cache_key(source_key, prompts, seeds, sampling, plain))
        cache = ResultCache(directory)
        assert self._retained_directories is not None
        if cache.entries and directory not in self._retained_directories:
            report_resume("generated texts", len(cache.entries), len(set(zip(prompts, seeds))))
        self._retained_directories.add(directory)
        return cache


@contextlib.contextmanager
def retain_results(generator: object) -> Iterator[None]:
    """Keep the texts generated inside the block on disk until it succeeds. Of nested blocks, the outermost decides.

    Args:
        generator: A Generator. Any other value is ignored.
    """
    if not isinstance(generator, Generator) or generator._retained_directories is not None:
        yield
        return
    directories: set[Path] = set()
    generator._retained_directories = directories
    try:
        yield
    finally:
        generator._retained_directories = None
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)


def call_generator(
    generator: Generator | TextFunction | None,
    prompts: list[str],
    *,
    plain: bool = False,
    seed: int | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    one_line: bool = False,
) -> list[str]:
    """Return a text for each prompt, without reasoning blocks. A plain function is given only the prompts.

    Args:
        generator: A Generator, or a function from a list of prompts to as many texts.
        prompts: The prompts.
        plain: As for `Generator.__call__`.
        seed: As for `Generator.__call__`.
        max_new_tokens: As for `Generator.__call__`.
        temperature: As for `Generator.__call__`.
        top_k: As for `Generator.__call__`.
        one_line: As for `Generator.__call__`.
    """
    if isinstance(generator, Generator):
        settings = _drop_unset(seed=seed, max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k)
        return generator(prompts, plain=plain, one_line=one_line, **settings)
    if not callable(generator):
        raise PromptlabError(f"A generator is a function of a list of texts. Try pl.LocalGenerator({generator!r}).")
    result = generator(list(prompts)) if prompts else []
    texts = list(result) if isinstance(result, Iterable) and not isinstance(result, str) else []
    if len(texts) != len(prompts) or not all(isinstance(text, str) for text in texts):
        raise PromptlabError(f"The generator must return {len(prompts)} texts, one a prompt, not {result!r:.200}.")
    return [strip_reasoning(text) for text in texts]


def get_first_line(text: str) -> str:
    """Return the first line that holds text, without surrounding whitespace.

    Args:
        text: A reply.
    """
    return text.strip().partition("\n")[0].strip()


def validate_prompts(prompts: Iterable[str]) -> list[str]:
    """Return the prompts as a list, or refuse one that is not a non-empty string.

    Args:
        prompts: The user's argument.
    """
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise PromptlabError("Give a list of prompts, even for one: ['Why is the sky blue?'].")
    prompts = list(prompts)
    for index, prompt in enumerate(prompts):
        if not isinstance(prompt, str) or not prompt.strip() or len(prompt) > MAX_CHARACTERS:
            raise PromptlabError(f"Prompt {index} must be a text of 1 to {MAX_CHARACTERS:,} characters.")
    return prompts


def _drop_unset(**settings: float | None) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}
