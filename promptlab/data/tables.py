"""Reading and writing tables: CSV, TSV, JSON, JSON Lines, Parquet and xlsx."""

import json
import re
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from promptlab.core.errors import PromptlabError
from promptlab.core.files import write_file
from promptlab.data import parsing
from promptlab.data.parsing import Record, align_records, normalize_name

if TYPE_CHECKING:
    from datasets import Dataset

MAX_BYTES = 500 * 2**20

input_files: set[Path] = set()  # those that a loader has read in this process; write_table protects them


def read_table(path: str | Path, columns: Collection[str] = ()) -> "Dataset":
    """Read a file into a `datasets.Dataset`. Column names are lower-cased; cells such as NA or 007 stay as typed.

    Args:
        path: The file.
        columns: The columns that it must have. They also tell the header from a title above it.
    """
    from datasets import Dataset

    rows = read_rows(path, columns)
    table = {name: [row[name] for row in rows] for name in rows[0]}
    for name in columns:
        if normalize_name(name) not in table:
            raise PromptlabError(f"{path} has no column {name!r}. Its columns are: {', '.join(table)}.")
    for name, values in table.items():
        types = {type(value) for value in values if value is not None}
        if len(types) > 1 and types & {list, dict}:
            raise PromptlabError(
                f"The column {name!r} of {path} mixes lists or objects with other values. Use one type."
            )
        if len(types) > 1 and types != {int, float}:  # an Arrow column has one type
            table[name] = [value if isinstance(value, str | None) else json.dumps(value) for value in values]
    try:
        return Dataset.from_dict(table)
    except (ValueError, TypeError, OverflowError) as error:
        raise PromptlabError(f"{path} has a column whose values are of different types ({error}).") from error


def read_rows(path: str | Path, expected: Collection[str] = (), as_typed: bool = False) -> list[Record]:
    """Read a file's non-empty rows as dicts that all have the same keys.

    Args:
        path: The file. Its suffix gives its format.
        expected: Column names that tell the header from a title above it. Default: the loaders' usual names.
        as_typed: Keep the spelling of column names, and keep the columns that have no name.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        raise PromptlabError(f"{path} is a directory. Give one table, such as a .csv file with a row for each text.")
    if not path.is_file():
        raise PromptlabError(f"There is no file {path}. Check the path.")
    try:
        rows = _parse_file(path, {normalize_name(name) for name in expected} or parsing.USUAL_NAMES)
    except UnicodeDecodeError as error:
        raise PromptlabError(f"{path} is not UTF-8. Save it again as UTF-8 (in Excel: “CSV UTF-8”).") from error
    except (OSError, ValueError, KeyError, RecursionError, zipfile.BadZipFile) as error:
        raise PromptlabError(f"Cannot read {path}: {error}.") from error
    if not rows:
        raise PromptlabError(f"{path} has no rows. It needs a header and at least one row below it.")
    if as_typed:
        return rows
    names = {normalize_name(name): name for name in rows[0] if name.strip()}
    return [{key: row[name] for key, name in names.items()} for row in rows]


def _parse_file(path: Path, expected: set[str]) -> list[Record]:
    suffix = path.suffix.lower()
    size = path.stat().st_size
    if suffix == ".xlsx":
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    if size > MAX_BYTES:
        raise ValueError(f"its content is over {MAX_BYTES // 2**20} MB. Use a sample of it")
    if suffix == ".xlsx":
        return parsing.parse_workbook(path, expected)
    if suffix == ".parquet":
        from pyarrow import parquet

        return align_records(parquet.read_table(path).to_pylist())
    if suffix not in (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson"):
        raise ValueError("save it as .csv, .tsv, .json, .jsonl, .parquet or .xlsx")
    text = path.read_bytes().decode("utf-8-sig")
    fenced = re.fullmatch(r"```\w*(\r?\n.*\n)```", text.strip(), re.DOTALL)  # a table copied from a chat
    text = fenced[1] if fenced else text
    if "json" in suffix:
        return parsing.parse_json(text, is_lines=suffix != ".json")
    return parsing.parse_delimited(text, expected, is_csv=suffix == ".csv")


def write_table(path: str | Path, table: pd.DataFrame, *, overwrite: bool = False) -> None:
    """Write a table atomically. In CSV, a text that a spreadsheet would run as a formula gets a leading apostrophe.

    Args:
        path: A .csv or .jsonl file.
        table: The rows. The index is not written.
        overwrite: Allow replacing cells of a file that a loader or `label_file` has read in this process.
    """
    path = Path(path).expanduser()
    cells = table.astype(object).where(table.notna(), None).rename(columns=str)
    if path.suffix.lower() == ".jsonl":
        text = "".join(_format_json(record) + "\n" for record in cells.to_dict("records"))
    elif path.suffix.lower() == ".csv":
        rows = [[_format_csv_cell(cell) for cell in row] for row in [cells.columns, *cells.to_numpy()]]
        text = "".join(",".join(row) + "\n" for row in rows)
        text = text if text.isascii() else "\ufeff" + text  # without the byte-order mark, Excel misreads UTF-8
    else:
        raise PromptlabError(f"Cannot write {path}: give a name that ends in .csv or .jsonl.")
    if not overwrite and is_input_file(path) and path.read_bytes() != text.encode() and not _keeps_cells(cells, path):
        raise PromptlabError(
            f"{path} was loaded as data, and writing would replace its rows. Choose another path, or pass "
            "overwrite=True to write_table."
        )
    write_file(path, text)


def is_input_file(path: Path) -> bool:
    """Return whether a loader has read this file in this process, under any name.

    Args:
        path: A path, which need not exist.
    """
    return path.exists() and any(file.exists() and path.samefile(file) for file in input_files)


def _keeps_cells(table: pd.DataFrame, path: Path) -> bool:
    """Return whether `table` has every column of the file at `path`, with equal cells."""
    try:
        rows = read_rows(path, list(table), as_typed=True)
    except PromptlabError:
        return False
    columns = table.to_dict("list")
    return all(columns.get(name) == [row[name] for row in rows] for name in rows[0])


def _format_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=lambda item: getattr(item, "tolist", item.__str__)())


def _format_csv_cell(cell: object) -> str:
    """Quote every separator that the reader knows, so that the file is never ambiguous."""
    text = "" if cell is None else _format_json(cell) if pd.api.types.is_list_like(cell) else str(cell)
    if isinstance(cell, str) and re.match(r"\s*[=+\-@]", text) and not re.fullmatch(r"[+-][\d.]+", text):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if re.search(r'[,;\t|"\r\n]', text) else text
