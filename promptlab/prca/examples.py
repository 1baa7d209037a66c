"""Validation of the questions, passages and answers that PRCA is given."""

import math
import random
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import pandas as pd

from promptlab.core.errors import MAX_CHARACTERS, PromptlabError

MAX_DEV_EXAMPLES = 100
MAX_HISTORY_TURNS = 6  # the last three questions and answers of a conversation


class Example(NamedTuple):
    """A validated PRCA example.

    Args:
        question: The question, preceded by the last turns of its conversation.
        passages: The retrieved passages, exactly as given, since spans refer to them.
        answers: The reference answers.
        supporting: Annotated sentences that hold the evidence; often none.
        target: A context to learn verbatim, instead of those sentences.
        history_length: The number of characters at the start of `question` that are earlier turns.
    """

    question: str
    passages: list[str]
    answers: list[str]
    supporting: list[str]
    target: str = ""
    history_length: int = 0


def validate_examples(rows: Iterable[object], answered: bool = True) -> list[Example]:
    """Return the rows as examples. A value that is None or NaN counts as absent.

    Args:
        rows: A table or dicts, with `question`, `passages`, `answers`, and optional `history`, `supporting`, `target`.
        answered: Require at least one example, and an answer in each.
    """
    records = rows.to_dict("records") if isinstance(rows, pd.DataFrame) else rows
    if isinstance(records, str | Mapping) or not isinstance(records, Iterable):
        raise PromptlabError("Give a list of dicts, each with question, passages and answers.")
    examples = [_validate_example(record, index, answered) for index, record in enumerate(records)]
    if answered and not examples:
        raise PromptlabError("Give at least one example.")
    return examples


def split_validation(examples: list[Example], seed: int) -> tuple[list[Example], list[Example]]:
    """Return a training set, and a validation set of a fifth of the examples, at most MAX_DEV_EXAMPLES.

    Args:
        examples: At least two examples.
        seed: The seed of the shuffle.
    """
    if len(examples) < 2:
        raise PromptlabError("Stage 2 needs at least two examples, or dev= beside them.")
    shuffled = random.Random(seed).sample(examples, len(examples))
    dev_count = min(math.ceil(len(examples) / 5), MAX_DEV_EXAMPLES)
    return shuffled[dev_count:], shuffled[:dev_count]


def _validate_example(record: object, index: int, answered: bool) -> Example:
    if isinstance(record, Example):
        return record
    if not isinstance(record, Mapping) or not isinstance(record.get("question"), str) or not record["question"].strip():
        raise PromptlabError(f"Example {index} needs a question, as text.")

    def get_raw_texts(name: str) -> list[str]:
        value = record.get(name)
        if pd.isna(value) is True:
            return []
        items = list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
        texts = [item for item in items if isinstance(item, str)]
        if len(texts) < len(items):
            raise PromptlabError(f"In example {index}, {name} must be a list of texts.")
        if sum(map(len, texts)) > MAX_CHARACTERS:
            raise PromptlabError(f"In example {index}, {name} holds over {MAX_CHARACTERS:,} characters. Shorten it.")
        return list(map(str, texts))

    def get_texts(name: str) -> list[str]:
        return [text.strip() for text in get_raw_texts(name) if text.strip()]

    answers = get_texts("answers")
    if "passages" not in record or (answered and not answers):
        raise PromptlabError(
            f"Example {index} needs passages and answers, each a list of texts. It has: {', '.join(record)}."
        )
    history = " ".join(get_texts("history")[-MAX_HISTORY_TURNS:])
    question = " ".join([history, *get_texts("question")]).strip()
    target = " ".join(get_texts("target"))
    return Example(question, get_raw_texts("passages"), answers, get_texts("supporting"), target, len(history))
