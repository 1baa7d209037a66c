"""Finding a loader's columns in a user's table, and converting their cells to text."""

import json
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from promptlab.core.errors import PromptlabError
from promptlab.data.parsing import Record, normalize_name


def convert_to_text(cell: object) -> str:
    """Return a cell as trimmed NFC text with plain spaces and line ends. A missing value is "".

    Args:
        cell: A scalar. A list or a dict raises ValueError.
    """
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell).replace("\xa0", " ").replace("\r\n", "\n").strip()
    if isinstance(cell, bytes) or pd.api.types.is_list_like(cell):
        raise ValueError(f"a {type(cell).__name__}, where one text is expected")
    if pd.isna(cell):
        return ""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)  # pandas writes 1907 as 1907.0


def convert_to_texts(cell: object) -> list[str]:
    """Return the non-empty texts in a cell that may hold several.

    Args:
        cell: A list, SQuAD's {"text": ...} or a list of those, either as JSON, or texts separated by semicolons.
    """
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        try:
            cell = json.loads(cell)
        except ValueError:
            raise ValueError('text that is not valid JSON. Write a; b or ["a", "b"]') from None
    items = cell.split(";") if isinstance(cell, str) else _flatten(cell)
    return [text for text in map(convert_to_text, items) if text]


def _flatten(value: object) -> list[object]:
    if isinstance(value, dict):
        if "text" not in value:
            raise ValueError('an object with no "text" key')
        return _flatten(value["text"])
    if isinstance(value, Sequence | np.ndarray) and not isinstance(value, str | bytes):
        return [item for member in value for item in _flatten(member)]
    return [value]


class Column(NamedTuple):
    """How a loader finds and reads one column.

    Args:
        names: Tiers of names, the preferred first. Two columns from one tier are ambiguous.
        required: Whether the table must have the column.
        may_be_empty: Whether a required column may have empty cells.
        may_be_numeric: If False, a column that holds only numbers is an index and does not match.
        convert: Converts a cell, or raises ValueError with a description of it.
        alternative: An earlier output column. If that has any value, this one is not required.
        exclusive_names: Names that are ambiguous together although they are in different tiers.
        non_index_names: Names under which a numeric column is refused, since it is not an index to ignore.
    """

    names: Sequence[Sequence[str]]
    required: bool = True
    may_be_empty: bool = False
    may_be_numeric: bool = False
    convert: Callable[[object], object] = convert_to_text
    alternative: str = ""
    exclusive_names: Sequence[str] = ()
    non_index_names: Sequence[str] = ()


def get_required_names(columns: Mapping[str, Column]) -> list[str]:
    """Return every name of the required columns, by which the reader recognizes the header.

    Args:
        columns: A loader's columns.
    """
    return [name for column in columns.values() if column.required for tier in column.names for name in tier]


def select_columns(rows: list[Record], columns: Mapping[str, Column], source: str | Path) -> pd.DataFrame:
    """Return a table of the converted columns, with one row for each record. An absent optional column is empty.

    Args:
        rows: The file's records.
        columns: The specification of each output column. A file's column serves the first that it matches.
        source: The file, for messages.
    """
    available = {normalize_name(name): [row[name] for row in rows] for name in rows[0] if name.strip()}
    listing = ", ".join(available)
    table: dict[str, list[object]] = {}
    for output_name, column in columns.items():
        if any(table.get(column.alternative, ())):
            column = column._replace(required=False)
        name = _find_column(available, column, source, listing)
        cells = _restore_integers(available.pop(name)) if name else [None] * len(rows)
        table[output_name] = [_convert_cell(cell, column, name, number, source) for number, cell in enumerate(cells, 1)]
    return pd.DataFrame(table)


def _find_column(available: Mapping[str, list[object]], column: Column, source: str | Path, listing: str) -> str:
    hint = "The first row must name the columns"
    names = [name for tier in column.names for name in tier]
    usable = [name for name in names if name in available]
    usable = [name for name in usable if column.may_be_numeric or not _is_numeric(available[name])]
    for tier in column.names:
        found_names = [name for name in tier if name in available]
        matches = [name for name in found_names if name in usable]
        if len(matches) == 1 and matches[0] in column.exclusive_names:
            matches = [name for name in column.exclusive_names if name in usable]
        if len(matches) > 1:
            raise PromptlabError(
                f"{source} has both the columns {matches[0]!r} and {matches[1]!r}. Rename the unused one."
            )
        if matches:
            return matches[0]
        if found_names:
            hint = f"The column {found_names[0]!r} holds only numbers, and not texts"
            if found_names[0] in column.non_index_names:
                raise PromptlabError(f"Cannot use {source}. {hint}. Rename it, or name it with text_column.")
    if column.required:
        raise PromptlabError(f"{source} needs a column called {' or '.join(names[:3])}. It has: {listing}. {hint}.")
    return ""


def _restore_integers(cells: list[object]) -> list[object]:
    """Undo pandas' cast of a numeric column with missing values to float, which writes 1907 to CSV as 1907.0."""
    if "" in cells and all(isinstance(cell, str) and re.fullmatch(r"(-?\d+\.\d+)?", cell) for cell in cells):
        return [str(cell).removesuffix(".0") for cell in cells]
    return cells


def _is_numeric(cells: list[object]) -> bool:
    texts = [text for text in (str(cell).strip() for cell in cells if cell is not None) if text]
    return bool(texts) and all(re.fullmatch(r"[\d.]+|nan", text) for text in texts)


def _convert_cell(cell: object, column: Column, name: str, number: int, source: str | Path) -> object:
    try:
        value = column.convert(cell)
    except ValueError as error:
        raise PromptlabError(f"Row {number} of {source} has the {name} {cell!r:.80}: {error}.") from error
    if value == "" and column.required and not column.may_be_empty:
        raise PromptlabError(f"Row {number} of {source} has an empty {name}. Fill it in or delete the row.")
    return value
