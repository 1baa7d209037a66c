"""A benchmark's results file: a header that describes the run, and one row for each workload and contender."""

import json
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from promptlab.core.files import write_json

CPU_SIZES = ["one", "small", "large"]
FORMAT_VERSION = 1
COMPARABLE_KEYS = ("command", "model", "dtype", "hardware", "versions")  # rows are merged only if these are equal


def merge_results(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Return `later`, with the rows of `earlier` for other contenders, if the two runs are comparable.

    A compiled peer that was timed only when warm keeps its earlier cold time.
    """
    if any(earlier.get(key) != later[key] for key in COMPARABLE_KEYS):
        return later
    row_counts = {row["work"]: row["rows"] for row in later["rows"]}
    rows = {
        (row["work"], row["contender"]): row
        for row in earlier["rows"]
        if row_counts.get(row["work"], row["rows"]) == row["rows"]
    }
    for row in later["rows"]:
        key = (row["work"], row["contender"])
        is_warm_only = "warm_seconds" in row and "seconds" not in row
        rows[key] = rows[key] | row if is_warm_only and "seconds" in rows.get(key, {}) else row
    return earlier | later | {"rows": list(rows.values())}


def read_results(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {"rows": []}


def describe_run(command: str, model: str, dtype: str | None = None) -> dict[str, Any]:
    from promptlab.core import devices  # it imports torch, which printing a table does not need

    device = devices.choose_device()
    return {
        "format_version": FORMAT_VERSION,
        "command": command,
        "model": Path(model).name,
        "dtype": str(devices.choose_dtype(device, dtype)),
        "hardware": devices.describe_device(device),
        "versions": {name: version(name) for name in ("torch", "transformers", "peft", "trl") if find_spec(name)},
    }


def compute_gain(rows: list[dict[str, Any]], ours: dict[str, Any]) -> float | None:
    """Return the fastest peer's seconds over ours, or None if either side has no time."""
    peer_seconds = [row["seconds"] for row in rows if row["peer"] and row["work"] == ours["work"] and "seconds" in row]
    if not peer_seconds or not ours.get("seconds"):
        return None
    return min(peer_seconds) / ours["seconds"]


class ResultsFile:
    """It is rewritten after every row, so an interrupted run keeps the rows that it finished."""

    def __init__(self, path: Path, command: str, model: str, dtype: str) -> None:
        self.path = path
        self.header = describe_run(command, model, dtype)

    def update_row(self, row: dict[str, Any]) -> None:
        write_json(self.path, merge_results(read_results(self.path), self.header | {"rows": [row]}))

    def extend_row(self, values: dict[str, Any]) -> None:
        self.update_row(self._find_row(values["work"], values["contender"]) | values)

    def get_gain(self, work: str, contender: str) -> float | None:
        return compute_gain(read_results(self.path)["rows"], self._find_row(work, contender))

    def _find_row(self, work: str, contender: str) -> dict[str, Any]:
        rows = read_results(self.path)["rows"]
        return next(row for row in rows if row["work"] == work and row["contender"] == contender)
