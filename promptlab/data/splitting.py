"""Splitting a table into train, dev and test. Every row goes to one split, and a `split` column is followed."""

import math
from pathlib import Path

import numpy as np
import pandas as pd

from promptlab.core.errors import PromptlabError
from promptlab.data.columns import Column

SPLITS = ("train", "dev", "test")
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["calibration", "dev", "val", "valid", "validation"], "dev"),
    **dict.fromkeys(["test", "testing"], "test"),
}
SPLIT_COLUMN = Column([["split"]], required=False, may_be_numeric=True)


def split_table(
    table: pd.DataFrame, positions: np.ndarray, weights: tuple[float, float, float], source: str | Path
) -> list[pd.DataFrame]:
    """Return the train, dev and test rows, in the table's order.

    If the `split` column marks no dev rows, they are taken from the training rows, and never from the test rows.

    Args:
        table: The rows, with an optional `split` column. The index is the row's 0-based number in the file.
        positions: A number from 0 to 1 for each row. Unmarked rows with equal positions stay in one split.
        weights: The relative sizes of the three splits, for unmarked rows.
        source: The file, for messages.
    """
    marks = table["split"] if "split" in table else pd.Series("", table.index)
    if (marks == "").all():
        boundaries = np.cumsum(weights)[:2] / sum(weights)
        names = np.array(SPLITS)[np.searchsorted(boundaries, positions)]
    else:
        names = _parse_marks(marks, source)
        if weights[1] and "dev" not in names:
            candidates = np.unique(positions[names == "train"])
            dev_count = math.ceil(len(candidates) * weights[1] / sum(weights[:2]))
            names[(names == "train") & np.isin(positions, candidates[:dev_count])] = "dev"
        if weights[2] and "test" not in names:
            raise PromptlabError(f"The split column of {source} marks no row as test. Mark some, or delete the column.")
    return [table[names == name].drop(columns="split", errors="ignore") for name in SPLITS]


def _parse_marks(marks: pd.Series, source: str | Path) -> np.ndarray:
    names = marks.str.lower().map(SPLIT_NAMES)
    if names.isna().any():
        index = names.index[names.isna()].min()
        raise PromptlabError(f"Row {index + 1} has the split {marks[index]!r} in {source}. Use train, dev or test.")
    return np.array(names, dtype=object)


def draw_positions(groups: pd.Series, seed: int) -> np.ndarray:
    """Return random positions that are evenly spaced between 0 and 1, and equal within a group.

    Args:
        groups: Each row's group.
        seed: The seed of the permutation.
    """
    codes, distinct = pd.factorize(groups)
    ranks = np.random.default_rng(seed).permutation(len(distinct))
    return (ranks[codes] + 0.5) / max(1, len(distinct))


def get_stratified_positions(groups: pd.Series, labels: pd.Series) -> np.ndarray:
    """Return the position 1 for every third group of each class, and 0 for the others.

    Args:
        groups: Each row's group, in random order.
        labels: Each row's class. A group has the class of its first row.
    """
    first_labels = labels[~groups.duplicated()]
    is_third = first_labels.groupby(first_labels).cumcount() % 3 == 0
    return is_third.to_numpy(dtype=float)[pd.factorize(groups)[0]]
