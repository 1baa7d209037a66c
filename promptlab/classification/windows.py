"""Laying out a text's tokens as a model's input sequences.

An export's predict.py holds a copy of this code, so it works on strings and lists, without torch.
"""

import math
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from promptlab.models.tokenization import allocate_tokens


class Span(NamedTuple):
    """One part of an input's layout: fixed tokens, or the position of a text.

    Args:
        token_ids: The fixed tokens.
        token_type: A number that marks this span's tokens. Its meaning is the collator's own.
        segment: Instead of `token_ids`, the index of the text that goes here: 0, or 1 for the second of a pair.
    """

    token_ids: Sequence[int] = ()
    token_type: int = 0
    segment: int | None = None


class Window(NamedTuple):
    """One sequence for the model: the layout, filled with a text or with a part of a long one.

    Args:
        input_ids: The tokens.
        token_types: The `Span.token_type` of each.
    """

    input_ids: list[int]
    token_types: list[int]


def split_into_windows(segments: Sequence[list[int]], capacity: int) -> list[Sequence[list[int]]]:
    """Split a text or a pair into the fewest chunks of equal size that fit. Every token is in some window.

    The texts of a pair advance in proportion, so a short one is repeated beside each chunk of a long one.

    Args:
        segments: The token ids of one or two texts.
        capacity: The most text tokens in a window.
    """
    lengths = [len(token_ids) for token_ids in segments]
    if sum(lengths) <= capacity:
        return [segments]
    columns = []
    for token_ids, max_tokens in zip(segments, allocate_tokens(lengths, capacity)):
        chunk_count = math.ceil(len(token_ids) / max_tokens) if token_ids else 1
        bounds = [len(token_ids) * index // chunk_count for index in range(chunk_count + 1)]
        columns.append([token_ids[start:end] for start, end in zip(bounds, bounds[1:])])
    window_count = max(map(len, columns))
    return [[chunks[index * len(chunks) // window_count] for chunks in columns] for index in range(window_count)]


def fill_layout(layout: Sequence[Span], segments: Sequence[list[int]]) -> Window:
    """Return the layout with the texts' tokens at their positions.

    Args:
        layout: The spans, in order.
        segments: The token ids of one or two texts.
    """
    input_ids: list[int] = []
    token_types: list[int] = []
    for fixed_ids, token_type, segment in layout:
        token_ids = fixed_ids if segment is None else segments[segment]
        input_ids += token_ids
        token_types += [token_type] * len(token_ids)
    return Window(input_ids, token_types)


def format_segments(text: Sequence[str], formats: Sequence[tuple[str, bool]]) -> tuple[str, ...]:
    """Apply LM-BFF's conventions: {b} starts in lower case, and the template's punctuation replaces {a}'s.

    Args:
        text: One or two strings.
        formats: For each, the whitespace before its placeholder, and whether punctuation follows that.
    """
    formatted = []
    for index, (segment, (space, precedes_punctuation)) in enumerate(zip(text, formats)):
        if index == 1:
            segment = segment[:1].lower() + segment[1:]
        elif precedes_punctuation and len(segment) > 1 and is_punctuation(segment[-1]):
            segment = segment[:-1].rstrip()
        formatted.append(space + segment)
    return tuple(formatted)


def is_punctuation(character: str) -> bool:
    """Return whether a character can end a sentence or a clause.

    Args:
        character: One character.
    """
    return unicodedata.category(character) == "Po" and character not in "\"'%#"


def append_demonstrations(window: Window, rounds: list[list[list[int]]], max_length: int) -> Window:
    """Append the whole rounds that fit, or if none does, the single demonstrations that fit. Their token type is 0.

    Args:
        window: The input.
        rounds: In each, the token ids of one demonstration of each class.
        max_length: The most tokens in the result.
    """
    appended: list[int] = []
    for sequences in ([sum(demonstrations, []) for demonstrations in rounds], sum(rounds, [])):
        for sequence in sequences:
            if len(window.input_ids) + len(appended) + len(sequence) <= max_length:
                appended += sequence
        if appended:
            break
    return Window(window.input_ids + appended, window.token_types + [0] * len(appended))
