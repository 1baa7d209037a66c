"""Loading Markdown and text files as passages that a retriever can search."""

import re
from collections.abc import Iterator
from pathlib import Path

from promptlab.core.errors import PromptlabError, check_counts
from promptlab.prca.segmentation import Range, Span, join_spans, merge_spans, segment_text

MARKDOWN_SUFFIXES = (".md", ".markdown", ".mdx")
SUFFIXES = (*MARKDOWN_SUFFIXES, ".txt")
FRONT_MATTER = re.compile(r"\A---\n(.*?\n)---$", re.DOTALL | re.MULTILINE)
MAX_HEADINGS = 6  # consecutive ones at the start of a passage
MAX_FILE_BYTES = 20 * 2**20


class Passage(str):
    """A chunk of a file. It is a string, with two attributes for citations.

    Attributes:
        source: The file's path, relative to the directory that was loaded.
        line: The number, from 1, of the first line that this chunk does not share with an earlier one.
    """

    source: str
    line: int


def load_documents(path: str | Path, max_characters: int = 1_000) -> list[Passage]:
    """Split every Markdown and text file under a directory into passages.

    A passage holds whole sentences, code blocks and table rows of one section, after that section's heading.

    Args:
        path: A directory, whose hidden entries are skipped, or one file. Files must be UTF-8.
        max_characters: The length at which a passage ends, not counting its heading and a table's header.
    """
    check_counts(max_characters=max_characters)
    path = Path(path).expanduser()
    if not path.exists():
        raise PromptlabError(f"There is no file or directory {path}.")
    root = path if path.is_dir() else path.parent
    sources = [file.relative_to(root) for file in sorted(path.rglob("*"))] if path.is_dir() else [Path(path.name)]
    passages = []
    for source in sources:
        is_hidden = any(part.startswith(".") for part in source.parts)
        if source.suffix.lower() in SUFFIXES and not is_hidden and (root / source).is_file():
            passages += split_document(_read_text(root / source), source.as_posix(), max_characters)
    if not passages:
        raise PromptlabError(f"{path} has no text in a file that ends in {', '.join(SUFFIXES)}.")
    return passages


def split_document(text: str, source: str, max_characters: int = 1_000) -> list[Passage]:
    """Split one document into passages, as `load_documents` does.

    Args:
        text: Plain text or Markdown.
        source: The `source` of its passages.
        max_characters: The length at which a passage ends.
    """
    text = FRONT_MATTER.sub(r"\n\1", text)  # its closing dashes would make it a heading
    passages = []
    line = 1
    counted_offset = 0
    for offset, ranges in _group_segments(text, max_characters):
        line += text.count("\n", counted_offset, offset)
        counted_offset = offset
        passage = Passage(join_spans([text], merge_spans([text], [Span(0, *item) for item in ranges])))
        passage.source = source
        passage.line = line
        passages.append(passage)
    return passages


def _group_segments(text: str, max_characters: int) -> Iterator[tuple[int, set[Range]]]:
    """Yield the ranges of each passage, with the offset of the first one that no earlier passage has."""
    headings: set[Range] = set()  # the current section's: several, if no text is between them
    body: set[Range] = set()
    used: set[Range] = set()
    length = 0
    for segment in segment_text(text, keep_delimiter_rows=True):
        added_length = sum(end - start for start, end in set(segment.ranges) - body)
        is_full = segment.is_heading or length + added_length > max_characters
        if (body and is_full) or (segment.is_heading and len(headings) == MAX_HEADINGS):
            yield min((headings | body) - used)[0], headings | body
            used = headings | body
            headings = set() if segment.is_heading else headings
            body = set()
            length = 0
        if segment.is_heading:
            headings.update(segment.ranges)
        else:
            body.update(segment.ranges)
            length += added_length
    if headings | body:
        yield min((headings | body) - used)[0], headings | body


def _read_text(path: Path) -> str:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise PromptlabError(f"{path} is over {MAX_FILE_BYTES // 2**20} MB. Split it into smaller files.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise PromptlabError(f"Cannot read {path} as UTF-8 text: {error}.") from error
