"""Validation of the texts and labels that a classifier is given, before any model loads."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from promptlab.core.errors import MAX_CHARACTERS, PromptlabError

Text = tuple[str, ...]  # one segment, or the two of a pair
Label = str | int


class LabelledTexts(NamedTuple):
    """Validated examples.

    Args:
        texts: The segments of each example.
        targets: The index of each example's label in the list of classes.
    """

    texts: list[Text]
    targets: list[int]


def validate_texts(texts: Iterable[object], segment_count: int | None = None) -> list[Text]:
    """Return each example as a tuple of stripped, non-empty segments.

    Args:
        texts: Strings, pairs of strings, or a DataFrame with one or two columns.
        segment_count: The number of segments in every example. Default: that of the first.
    """
    if isinstance(texts, str | Mapping) or not isinstance(texts, Iterable):
        raise PromptlabError("Give a list of texts, even for one: ['A fine film.']. A pair is a tuple of two.")
    rows = texts.to_numpy() if isinstance(texts, pd.DataFrame) else texts
    examples = []
    for index, row in enumerate(rows):
        segments = tuple(row) if isinstance(row, tuple | list | np.ndarray) else (row,)
        segment_count = segment_count or len(segments)
        if len(segments) not in (1, 2) or len(segments) != segment_count:
            expected = {1: "one text", 2: "a pair of texts"}.get(segment_count, "one text or a pair")
            raise PromptlabError(f"Row {index} has {len(segments)} texts, where {expected} is expected.")
        examples.append(tuple(_validate_segment(segment, index) for segment in segments))
    return examples


def _validate_segment(segment: object, index: int) -> str:
    if not isinstance(segment, str) or not segment.strip():
        raise PromptlabError(f"Row {index} has no text (found {segment!r}). Fill it in or drop it.")
    if len(segment) > MAX_CHARACTERS:
        raise PromptlabError(f"Row {index} is over {MAX_CHARACTERS:,} characters. Shorten it.")
    return segment.strip()


def validate_labels(labels: Iterable[object]) -> list[Label]:
    """Return the labels as Python strings, or as Python integers.

    Args:
        labels: One label for each example, all of one type. A float such as 1.0 counts as an integer.
    """
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise PromptlabError("Give a list of labels, one for each text.")
    validated: list[Label] = []
    for index, value in enumerate(labels):
        label = value.item() if isinstance(value, np.generic) else value
        if isinstance(label, float) and label.is_integer():
            label = int(label)
        if not isinstance(label, str | int) or not str(label).strip():
            raise PromptlabError(f"Row {index} has the label {label!r}. A label is a word or an integer.")
        if validated and isinstance(label, str) != isinstance(validated[0], str):
            raise PromptlabError(f"Row {index} has the label {label!r} and row 0 has {validated[0]!r}. Use one type.")
        validated.append(label)
    return validated


def find_classes(labels: Sequence[Label]) -> list[Label]:
    """Return the distinct labels, sorted.

    Args:
        labels: Validated labels, of at least two classes.
    """
    classes = sorted(set(labels))
    if len(classes) < 2:
        raise PromptlabError(f"A classifier needs at least two classes, and the labels hold only {classes}.")
    spellings: dict[str, Label] = {}
    for label in classes:
        normalized = "".join(unicodedata.normalize("NFKC", str(label)).casefold().split()).rstrip(".")
        first = spellings.setdefault(normalized, label)
        if first != label:
            raise PromptlabError(
                f"The labels {first!r} and {label!r} differ only in case or spaces, or by a period. Use one."
            )
    return classes


def get_label_words(classes: Sequence[Label], given: Mapping[Label, str] | None) -> dict[Label, str]:
    """Return the verbalizer: a word for each class. A numeric label is never its own word.

    Args:
        classes: The classes, in order.
        given: The user's `label_words`, or None to use the labels themselves.
    """
    words = given or {label: str(label).replace("_", " ") for label in classes if not is_numeric_label(label)}
    for label in classes:
        word = words.get(label) if isinstance(words, Mapping) else None
        if not isinstance(word, str) or not word.strip():
            reason = (
                " A number tells a language model nothing about its class. scikit-learn's cross_val_predict and "
                "VotingClassifier replace labels by 0, 1, ... in sorted order, so use those numbers as keys there."
            )
            raise PromptlabError(
                f"label_words needs a word for the label {label!r}, as in {{{label!r}: 'good'}}."
                + (reason if is_numeric_label(label) else "")
            )
    for key in words:
        if is_numeric_label(key) and key not in classes:
            raise PromptlabError(
                f"label_words has the key {key!r}, which is not among the classes {list(classes)}. Give one key for "
                "each class. scikit-learn's cross_val_predict and VotingClassifier renumber the classes as 0, 1, ... "
                "in sorted order."
            )
    return {label: words[label] for label in classes}


def is_numeric_label(label: Label) -> bool:
    """Return whether a label is a number, or a string of one, and so tells a language model nothing.

    Args:
        label: A class's label.
    """
    return re.fullmatch(r"[-+]?\d+(\.\d+)?", str(label)) is not None


def parse_mapping(name: str, text: str, example: str) -> dict[Label, str]:
    """Parse a notebook parameter such as "neg=terrible, pos=great". A comma is a separator only before a key.

    Args:
        name: The parameter's name, for the message.
        text: The parameter's value.
        example: A valid value, for the message.
    """
    items = re.split(r"[,;](?=[^,;=]+=)", str(text).strip(" ,;")) if str(text).strip() else []
    pairs = [[part.strip() for part in item.split("=")] for item in items]
    if any(len(pair) != 2 or not all(pair) for pair in pairs):
        raise PromptlabError(f"Write {name} as {example!r}, not {text!r}.")
    return {pair[0]: pair[1] for pair in pairs}


def validate_examples(
    texts: Iterable[object], labels: Iterable[object], classes: Sequence[Label], segment_count: int | None
) -> LabelledTexts:
    """Validate texts and labels together, and encode the labels.

    Args:
        texts: As for `validate_texts`.
        labels: As for `validate_labels`.
        classes: The training set's classes, which must include every label.
        segment_count: As for `validate_texts`.
    """
    examples = validate_texts(texts, segment_count)
    values = validate_labels(labels)
    if len(examples) != len(values) or not examples:
        raise PromptlabError(f"There are {len(examples)} texts and {len(values)} labels. Give one label for each text.")
    indices = {label: index for index, label in enumerate(classes)}
    for label in values:
        if label not in indices:
            raise PromptlabError(f"The dev label {label!r} is not among the training labels {list(classes)}.")
    return LabelledTexts(examples, [indices[label] for label in values])


def get_text_and_label_columns(dev: object) -> tuple[Iterable[object], Iterable[object]]:
    """Return the texts and the labels of a validation set.

    Args:
        dev: (texts, labels), or a table with the columns `text` and `label`.
    """
    try:
        texts, labels = dev if isinstance(dev, tuple | list) else (dev["text"], dev["label"])  # type: ignore[index]
    except (KeyError, ValueError, TypeError):
        raise PromptlabError("Give dev=(texts, labels), or a table with the columns text and label.") from None
    return texts, labels
