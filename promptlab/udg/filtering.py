"""Cleaning of the texts that go into a prompt and come out of it, and the filters on generated texts."""

from collections.abc import Iterable

from promptlab.evaluation.metrics import split_words
from promptlab.generation.base import get_first_line
from promptlab.udg.modeling import EXAMPLE_PREFIX

NGRAM_LENGTH = 8  # a text that shares this many consecutive words with a prompt is a copy


def shorten_text(text: str, max_characters: int) -> str:
    """Return a text on one line, truncated at a space if it has one.

    Args:
        text: An example for a prompt.
        max_characters: The longest result.
    """
    line = " ".join(text.split())
    if len(line) <= max_characters:
        return line
    return line[: max_characters + 1].rpartition(" ")[0] or line[:max_characters]


def clean_reply(reply: str, description: str) -> str:
    """Return a reply's first line, without an echo of the description or quotation marks around it.

    Args:
        reply: What the generator returned.
        description: The label's description, which ended the prompt.
    """
    line = get_first_line(reply.strip().removeprefix(description.strip()))
    if line.startswith(EXAMPLE_PREFIX):  # the generator skipped the label's text and began an unlabelled one
        return ""
    is_quoted = len(line) > 1 and line[0] + line[-1] in ('""', "“”")
    return line[1:-1].strip() if is_quoted else line


def assign_statuses(texts: Iterable[str], prompts: Iterable[str]) -> list[str]:
    """Return each text's status: "empty", "copied" from a prompt, a "duplicate" of an earlier text, or "kept".

    Args:
        texts: The generated texts.
        prompts: The prompts that they were generated from.
    """
    paragraphs = {part.removeprefix(EXAMPLE_PREFIX) for prompt in set(prompts) for part in prompt.split("\n\n")}
    prompt_ngrams = {ngram for paragraph in paragraphs for ngram in _get_ngrams(split_words(paragraph))}
    seen = set()
    statuses = []
    for words in map(split_words, texts):
        if not words:
            statuses.append("empty")
        elif not prompt_ngrams.isdisjoint(_get_ngrams(words)):
            statuses.append("copied")
        else:
            statuses.append("duplicate" if tuple(words) in seen else "kept")
        seen.add(tuple(words))
    return statuses


def _get_ngrams(words: list[str]) -> set[tuple[str, ...]]:
    """A text of fewer than NGRAM_LENGTH words is one n-gram."""
    return {tuple(words[start : start + NGRAM_LENGTH]) for start in range(max(1, len(words) - NGRAM_LENGTH + 1))}
