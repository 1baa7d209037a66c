"""Parsers from a file format to records. A cell is returned as it is stored; an ambiguous file raises ValueError."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Set
from pathlib import Path
from typing import Any, NamedTuple

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"  # for a file of one column
SAMPLE_ROWS = 50  # in which the header is searched for
USUAL_NAMES = {"id", "text", "text_a", "text_b", "sentence", "review", "premise", "hypothesis", "label", "split"}
USUAL_NAMES |= {"instruction", "prompt", "input", "facts", "question", "answer", "answers", "passage", "context"}
TITLE_HINT = "If that is a title, delete it: the first row must name the columns"

Record = dict[str, Any]


class _Row(NamedTuple):
    line: int  # where the row ends
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells up to the last non-empty one."""
        return max((index + 1 for index, cell in enumerate(self.cells) if cell.strip()), default=0)


def normalize_name(name: object) -> str:
    """Return a column name in lower case, with single spaces.

    Args:
        name: The name in the file.
    """
    return " ".join(str(name).split()).lower()


def parse_delimited(text: str, expected: Set[str], is_csv: bool) -> list[Record]:
    """Parse CSV or TSV. The separator is the one that splits the header.

    Args:
        text: The file's content.
        expected: Normalized column names, which tell the header from a title.
        is_csv: Whether the suffix is .csv, where a quoted cell may span lines even in a file of one column.
    """
    text = re.sub(r"\Asep=.", "", text)  # Excel's hint
    previous_limit = csv.field_size_limit(len(text) + 1)
    try:
        return _convert_rows(_split_rows(text, _find_separator(text, expected), expected, is_csv), expected)
    finally:
        csv.field_size_limit(previous_limit)


def _read_rows(text: str, separator: str, limit: int | None = None, quoting: Any = csv.QUOTE_MINIMAL) -> list[_Row]:
    """Return the non-empty rows. With a `limit` they are a sample, in which quoting errors are ignored."""
    is_spaced = f"{separator} " in text.partition("\n")[0]
    stream = io.StringIO(text, newline="")
    reader = csv.reader(stream, delimiter=separator, quoting=quoting, skipinitialspace=is_spaced, strict=not limit)
    rows = (_Row(reader.line_num, cells) for cells in reader if "".join(cells).strip())
    try:
        return list(itertools.islice(rows, limit))
    except csv.Error as error:
        raise ValueError(f"a quotation mark is not closed properly by line {reader.line_num} ({error})") from error


def _find_separator(text: str, expected: Set[str]) -> str:
    samples = {separator: _read_rows(text, separator, SAMPLE_ROWS) for separator in SEPARATORS}
    tables = {separator: _skip_titles(rows, expected) for separator, rows in samples.items()}
    candidates = [separator for separator, rows in tables.items() if rows and len(rows[0].cells) > 1]
    consistent = [separator for separator in candidates if len(candidates) == 1 or _is_rectangular(tables[separator])]
    if candidates and len(consistent) != 1:
        raise ValueError(f"the header holds several separators, {candidates}. Put quotes around its names")
    for rows in [] if candidates else samples.values():
        starts = (index for index in range(1, len(rows)) if index == 1 or _starts_block(rows, index))
        if any(_is_table(rows[index:]) for index in starts) and not _count_names(rows[0], expected):
            raise ValueError(f"the first row has one cell and the others have more. {TITLE_HINT}. Or give columns=")
    return consistent[0] if candidates else NO_SEPARATOR


def _split_rows(text: str, separator: str, expected: Set[str], is_csv: bool) -> list[_Row]:
    """Return the rows from the header on. Quotation marks follow CSV's rules, unless the file is evidently unquoted."""
    lines = [] if separator in ",;" else _read_rows(text, separator, quoting=csv.QUOTE_NONE)
    try:
        rows = _skip_titles(_read_rows(text, separator), expected)
    except ValueError:
        if len({len(line.cells) for line in _skip_titles(lines, expected)}) == 1:
            return _skip_titles(lines, expected)
        raise
    lines = [line for line in lines if rows and line.line >= rows[0].line]
    if not lines or lines[0] != rows[0] or max(line.width for line in lines) > (width := len(rows[0].cells)):
        return rows
    # A cell may be merged rows if it has a separator that is not indentation, or a line break in a one-column list.
    pattern = re.compile("\n" if width == 1 and not is_csv else f"(?<![\n{separator}])[{separator}]")
    suspects = (row for row in rows if len(row.cells) < width or "\n" in "".join(row.cells))
    if not (merged := next((row for row in suspects if any(map(pattern.search, row.cells))), None)):
        return rows
    quoted_cells = dict(rows)
    filled_counts = {sum(bool(cell.strip()) for cell in row) for line, row in lines if row != quoted_cells.get(line)}
    if width > 1 and filled_counts == {width} and len(lines) > len(rows) + 1:
        return lines
    raise ValueError(f"quotation marks ending on line {merged.line} may be text. Export it as comma-separated .csv")


def _is_rectangular(rows: list[_Row]) -> bool:
    return len(rows) > 1 and all(len(row.cells) == len(rows[0].cells) for row in rows[:SAMPLE_ROWS])


def _is_table(rows: list[_Row]) -> bool:
    """Return whether the rows form several columns, and the first is not a sentence with a comma."""
    return _is_rectangular(rows) and len(rows[0].cells) > 1 and not any(cell[:1] == " " for cell in rows[0].cells)


def _count_names(row: _Row, names: Set[str]) -> int:
    return sum(normalize_name(cell) in names for cell in row.cells)


def _starts_block(rows: list[_Row], index: int) -> bool:
    """Return whether rows[index] has a blank line before it and none after it."""
    pairs = itertools.pairwise(rows[index - 1 : index + 2])
    return [row.line - "".join(row.cells).count("\n") > above.line + 1 for above, row in pairs] == [True, False]


def _skip_titles(rows: list[_Row], expected: Set[str]) -> list[_Row]:
    """Return the rows from the header on. A title is narrower than the header, or is above a blank line."""
    for index, row in enumerate(rows[1:SAMPLE_ROWS], 1):
        is_wider = row.width > max(title.width for title in rows[:index])
        title_name_count = max(_count_names(title, expected) for title in rows[:index])
        is_named = _count_names(row, expected) > title_name_count
        is_padded = len(rows[0].cells) == len(row.cells) and not title_name_count and _starts_block(rows, index)
        has_only_names = is_named and _count_names(row, {"", *expected, *USUAL_NAMES}) == len(row.cells)
        if has_only_names and (is_wider or _starts_block(rows, index)) and _is_rectangular(rows[index:]):
            return rows[index:]
        if is_wider and (is_named or is_padded) and _is_table(rows[index:]):
            return rows[index:]
    return rows


def _convert_rows(rows: list[_Row], expected: Set[str]) -> list[Record]:
    header, *body = rows or [_Row(0, [])]
    if _starts_block(rows, 1) and not _count_names(header, expected):
        raise ValueError(f"a blank line follows line {header.line}. {TITLE_HINT}. Otherwise delete the blank line")
    normalized = _check_names(header.cells)
    width = header.width
    names = [cell.strip() or " " * (index + 1) for index, cell in enumerate(header.cells[:width])]  # all distinct
    for row in body:
        if len(row.cells) > width and row.width > width:
            hint = f"{TITLE_HINT}. Otherwise put quotes around text that holds a separator"
            raise ValueError(f"line {row.line} has more cells than the header, line {header.line}. {hint}")
        if list(map(normalize_name, row.cells[:width])) == normalized[:width]:
            raise ValueError(f"line {row.line} repeats the header. Delete it")
    return [dict(itertools.zip_longest(names, row.cells[:width], fillvalue="")) for row in body]


def _check_names(names: Iterable[str]) -> list[str]:
    normalized = [normalize_name(name) for name in names]
    if duplicates := [name for name, other in itertools.pairwise(sorted(normalized)) if name and name == other]:
        raise ValueError(f"two columns are called {duplicates[0]!r}. Rename one")
    return normalized


def parse_workbook(path: Path, expected: Set[str]) -> list[Record]:
    """Parse the sheet of an xlsx file that has an expected column, or else the only sheet with a table.

    Args:
        path: The file.
        expected: Normalized column names.
    """
    import openpyxl

    values = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    formulas = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True)
    sheets = {}
    for sheet, formula_sheet in zip(values.worksheets, formulas.worksheets):
        sheet.reset_dimensions()  # some programs store wrong ones
        formula_sheet.reset_dimensions()
        grid = [list(map(_format_cell, *pair)) for pair in zip(sheet.rows, formula_sheet.rows)]
        width = max(map(len, grid), default=0)
        rows = [_Row(line, cells + [""] * (width - len(cells))) for line, cells in enumerate(grid, 1)]
        sheets[sheet.title] = _skip_titles([row for row in rows if row.width], expected)
    titles = [title for title, rows in sheets.items() if len(rows) > 1]
    titles = [title for title in titles if _count_names(sheets[title][0], expected)] or titles
    if len(titles) > 1:
        raise ValueError(f"the sheets {', '.join(titles)} all hold tables. Save one of them on its own")
    return _convert_rows(sheets[titles[0]], expected) if titles else []


def _format_cell(cell: Any, formula: Any) -> str:
    """Return an openpyxl cell's text, with the leading zeros or the percent sign that its number format shows."""
    if cell.value is None:
        if formula.data_type == "f" and cell.data_type == "n":
            raise ValueError(f"cell {formula.coordinate} is a formula with no saved value. Save the file from Excel")
        return ""
    if cell.data_type == "n" and re.fullmatch("0+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))
    if cell.data_type == "n" and cell.number_format.endswith("%"):
        return f"{cell.value * 100:.15g}%"
    integer_format = re.split("[.;E]", re.sub(r'".*?"|\[.*?]|\\.', "", cell.number_format))[0]
    if cell.data_type == "n" and integer_format.count("0") > len(str(abs(int(cell.value)))):
        raise ValueError(f"cell {cell.coordinate} is zero-padded by the format {cell.number_format}. Save it as .csv")
    return str(cell.value).removesuffix(" 00:00:00") if cell.is_date else str(cell.value)


def parse_json(text: str, is_lines: bool) -> list[Record]:
    """Parse JSON Lines, a list of records, an object that wraps one such list, or an object of columns.

    Args:
        text: The file's content.
        is_lines: Whether the file's suffix says JSON Lines, where a single object is a record.
    """
    values, end = [], 0
    while start := re.compile(r"\S").search(text, end):
        value, end = json.JSONDecoder().raw_decode(text, start.start())
        values.append(value)
    document = values[0] if len(values) == 1 else values
    if isinstance(document, list) or is_lines or not isinstance(document, dict):
        return align_records(document if isinstance(document, list) else [document])
    lists = [value for value in document.values() if isinstance(value, list)]
    if len(lists) == 1 and all(isinstance(item, dict) for item in lists[0]):
        return align_records(lists[0])
    if len(lists) == len(document) and len(set(map(len, lists))) == 1 and "data" not in document:
        return align_records(dict(zip(document, cells)) for cells in zip(*lists))
    raise ValueError('it is not one list of records. In pandas, write it with to_json(orient="records")')


def align_records(records: Iterable[object]) -> list[Record]:
    """Return the non-empty records, each with every key in its first spelling. A missing value is None.

    Args:
        records: Values that should be dicts.
    """
    spellings: dict[str, str] = {}
    rows = []
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise ValueError(f'record {number} is not an object such as {{"text": "..."}}')
        keys = _check_names(record)
        for key, name in zip(keys, record):
            spellings.setdefault(key, name)
        if any(value not in (None, "") for value in record.values()):
            rows.append(dict(zip(keys, record.values())))
    return [{name: row.get(key) for key, name in spellings.items()} for row in rows]
