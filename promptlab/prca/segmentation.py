"""Splitting plain text and Markdown into segments, the units that a context is made of, and joining them again.

A segment is a sentence, a heading, a code block, or a table row with its header. It is kept as character offsets, so a
context can keep its source's order and line breaks, and can be cited.
"""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import sentencex
from markdown_it import MarkdownIt
from markdown_it.token import Token

MAX_SEGMENT_CHARACTERS = 400  # a longer code block is split at its line ends, and a longer sentence at its spaces
MAX_REPEATED_CHARACTERS = 2_000  # in a table's header or an opening fence, which each part of the block gets
SPLITTER_WINDOW = 4_000  # characters in one call of sentencex, whose time is quadratic on text without spaces

# A block quote is read as prose, since parsing many of them can take quadratic time.
MARKDOWN = MarkdownIt("commonmark").enable("table").disable(["inline", "blockquote"])
BLOCK_TOKENS = ("paragraph_open", "heading_open", "fence", "code_block", "table_open")
LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
# Wrapped lines are one paragraph. A backtick or an apostrophe would open a quotation, and no quotation is split.
SPLITTER_CHARACTERS = str.maketrans("\r\n`'", "  Xx")
# A period that is probably an abbreviation's: after the only word ("1."), or after a single letter ("г.").
ABBREVIATION = re.compile(r"(?:^\W*\w+|\s[^\W\d])\.\s*$")
SENTENCE_END = re.compile(r"\w[.!?](?:\s|$)|[。।؟]")
CODE_SYMBOL = re.compile(r"[={}]|\w\(")

Range = tuple[int, int]  # the start and the end of a slice of one text


class Span(NamedTuple):
    """A slice of a passage: `passages[passage_index][start:end]`.

    Args:
        passage_index: The passage's index.
        start: The offset of the first character.
        end: The offset after the last character.
    """

    passage_index: int
    start: int
    end: int


class Segment(NamedTuple):
    """A unit of one text.

    Args:
        ranges: Its slices, in order. A table row has its header's too, and a part of a long code block its fences'.
        is_heading: Whether it is a Markdown heading.
    """

    ranges: list[Range]
    is_heading: bool = False


def segment_text(text: str, keep_delimiter_rows: bool = False) -> Iterator[Segment]:
    """Yield the segments of a text in order.

    Args:
        text: Plain text or Markdown.
        keep_delimiter_rows: Whether a table's header includes the line of dashes, which Markdown needs but a model
            does not.
    """
    lines = [match.span() for match in LINE.finditer(text)]
    position = 0
    for token in MARKDOWN.parse(text):
        block = lines[slice(*token.map)] if token.type in BLOCK_TOKENS and token.map else []
        if block:
            yield from _segment_prose(text, position, block[0][0])  # between the blocks: HTML, or a link's definition
            yield from _segment_block(text, token, block, keep_delimiter_rows)
            position = block[-1][1]
    yield from _segment_prose(text, position, len(text))


def segment_passages(passages: Sequence[str]) -> dict[str, list[Span]]:
    """Return the spans of each distinct segment, in order, by its text with normalized whitespace.

    Args:
        passages: The texts to split.
    """
    return segment_passage_lists([passages])[0]


def segment_passage_lists(passage_lists: Iterable[Sequence[str]]) -> list[dict[str, list[Span]]]:
    """Return `segment_passages` of each list. A passage that is in several lists is split once.

    Args:
        passage_lists: The passages of each question.
    """

    @functools.cache
    def list_segments(passage: str) -> list[tuple[str, list[Range]]]:
        return [
            (" ".join(word for start, end in ranges for word in passage[start:end].split()), ranges)
            for ranges, _ in segment_text(passage)
        ]

    results = []
    for passages in passage_lists:
        segments: dict[str, list[Span]] = {}
        for index, passage in enumerate(passages):
            for text, ranges in list_segments(passage):
                if text:
                    segments.setdefault(text, [Span(index, start, end) for start, end in ranges])
        results.append(segments)
    return results


def split_lines(passages: Sequence[str], spans: Iterable[Span]) -> list[Span]:
    """Return a span for each line of the spans that is not blank.

    Args:
        passages: The texts that the spans refer to.
        spans: The spans to split.
    """
    return [
        Span(index, line.start(), line.start() + len(line[0].rstrip()))
        for index, start, end in spans
        for line in LINE.finditer(passages[index], start, end)
        if line[0].strip()
    ]


def merge_spans(passages: Sequence[str], spans: Iterable[Span]) -> list[Span]:
    """Return the spans in source order, merged where they overlap or only whitespace separates them.

    Args:
        passages: The texts that the spans refer to.
        spans: The spans, in any order.
    """
    merged: list[Span] = []
    for span in sorted(spans):
        is_same_passage = merged and merged[-1].passage_index == span.passage_index
        if is_same_passage and not passages[span.passage_index][merged[-1].end : span.start].strip():
            merged[-1] = merged[-1]._replace(end=max(merged[-1].end, span.end))
        else:
            merged.append(span)
    return merged


def join_spans(passages: Sequence[str], spans: Sequence[Span]) -> str:
    """Return the text of merged spans. Omitted text becomes a space, or the line break or empty line that it held.

    Args:
        passages: The texts that the spans refer to.
        spans: The output of `merge_spans`.
    """
    texts = [passages[index][start:end] for index, start, end in spans]
    separators = [_choose_separator(passages, *pair) for pair in itertools.pairwise(spans)]
    return "".join(separator + text for separator, text in zip(["", *separators], texts))


def _choose_separator(passages: Sequence[str], previous: Span, span: Span) -> str:
    omitted = passages[span.passage_index][previous.end : span.start]
    if previous.passage_index != span.passage_index or re.search(r"\n[ \t\r]*\n", omitted):
        return "\n\n"
    return "\n" if "\n" in omitted else " "


def _segment_block(text: str, token: Token, lines: list[Range], keep_delimiter_rows: bool) -> Iterator[Segment]:
    start, end = lines[0][0], lines[-1][1]
    if token.type == "table_open":
        yield from _segment_table(text, lines, keep_delimiter_rows)
    elif token.type == "heading_open" and end - start <= MAX_SEGMENT_CHARACTERS:
        yield Segment([_strip_range(text, start, end)], is_heading=True)
    elif token.type == "fence" or (token.type == "code_block" and not _is_indented_prose(text[start:end])):
        yield from _segment_code(text, lines, token.markup)
    else:
        yield from _segment_prose(text, start, end)


def _is_indented_prose(block: str) -> bool:
    """Markdown takes any indented block for code, but a PDF's text and a manual's notes are indented too."""
    return bool(SENTENCE_END.search(block)) and not CODE_SYMBOL.search(block)


def _segment_table(text: str, lines: list[Range], keep_delimiter_row: bool) -> Iterator[Segment]:
    """Give each row the header. Rows are not split, since they are often padded with spaces."""
    header = _strip_range(text, lines[0][0], lines[1 if keep_delimiter_row else 0][1])
    if len(lines) == 2 or header[1] - header[0] > MAX_REPEATED_CHARACTERS:
        yield from _segment_code(text, lines, fence="")
    else:
        yield from (Segment([header, _strip_range(text, *row)]) for row in lines[2:])


def _segment_code(text: str, lines: list[Range], fence: str) -> Iterator[Segment]:
    """Keep the indentation, and give each part of a long block the block's fences."""
    fences = []
    if fence and len(lines) > 2 and lines[0][1] - lines[0][0] <= MAX_REPEATED_CHARACTERS:
        opening, *lines = lines
        fences.append(opening)
        if text[slice(*lines[-1])].strip() == fence:
            fences.append(lines.pop())
    for part in _limit_length(text, lines[0][0], lines[-1][1]):
        ranges = sorted([part, *fences])
        if text[slice(*part)].strip() or fences:
            yield Segment([(start, start + len(text[start:end].rstrip())) for start, end in ranges])


def _segment_prose(text: str, start: int, end: int) -> Iterator[Segment]:
    while start < end:
        window = text[start : min(end, start + SPLITTER_WINDOW)]
        boundaries = _find_sentence_boundaries(window.translate(SPLITTER_CHARACTERS))
        if start + len(window) < end and len(boundaries) > 2:  # the last sentence continues in the next window
            boundaries.pop()
        for first, last in itertools.pairwise(boundaries):
            for part in _limit_length(text, start + first, start + last):
                if text[slice(*part)].strip():
                    yield Segment([_strip_range(text, *part)])
        start += boundaries[-1]


def _find_sentence_boundaries(text: str) -> list[int]:
    """Return offsets from 0 to len(text). A doubtful boundary is dropped, since a wrong split can lose an answer."""
    has_capitals = not text.islower()
    boundaries = [0]
    for sentence in sentencex.get_sentence_boundaries("en", text)[1:]:
        previous = text[boundaries[-1] : sentence["start_index"]][-40:]
        initial = sentence["text"][:1]
        continues = initial.isdigit() or (initial.islower() and has_capitals)  # "approx. 40", "approx. forty"
        if not (continues and previous.rstrip().endswith(".")) and not ABBREVIATION.search(previous):
            boundaries.append(sentence["start_index"])
    return [*boundaries, len(text)]


def _limit_length(text: str, start: int, end: int) -> Iterator[Range]:
    """Split a range that is too long: after a line break if it has one, or else after a space, or else anywhere."""
    while end - start > MAX_SEGMENT_CHARACTERS:
        limit = start + MAX_SEGMENT_CHARACTERS
        cut = text.rfind("\n", start, limit) + 1 or text.rfind(" ", start, limit) + 1 or limit
        yield start, cut
        start = cut
    yield start, end


def _strip_range(text: str, start: int, end: int) -> Range:
    part = text[start:end]
    start += len(part) - len(part.lstrip())
    return start, start + len(part.strip())
