"""Labelling a file with a trained classifier."""

from pathlib import Path
from typing import Protocol

import numpy as np
import pandas as pd

from promptlab.data.tables import normalize_name
from promptlab.data.tasks import read_texts_to_label


class ProbabilisticClassifier(Protocol):
    """A fitted scikit-learn classifier of texts."""

    classes_: np.ndarray

    def predict_proba(self, texts: pd.DataFrame) -> np.ndarray:
        """Return the probabilities [texts, classes].

        Args:
            texts: One column of texts, or two for pairs.
        """


def label_file(classifier: ProbabilisticClassifier, path: str | Path, text_column: str = "") -> pd.DataFrame:
    """Return the file's rows and columns as they are, and two more columns: `predicted` and its `probability`.

    A classifier with a `threshold_` adds a third, `abstained`. A row with no text stays, with none of them. If the
    file has such columns already, the new ones are numbered.

    Args:
        classifier: A fitted classifier.
        path: The table to label. It is not changed.
        text_column: The name of the column of texts, if it is not a usual one.
    """
    table, texts = read_texts_to_label(path, text_column)
    probabilities = classifier.predict_proba(texts)
    columns = {"predicted": classifier.classes_[probabilities.argmax(1)], "probability": probabilities.max(1).round(4)}
    threshold = getattr(classifier, "threshold_", None)
    if threshold is not None:
        columns["abstained"] = probabilities.max(1) < threshold
    existing_names = [normalize_name(name) for name in table]
    for name, values in columns.items():
        candidates = [name, *(f"{name} {number}" for number in range(2, len(existing_names) + 2))]
        unused_name = next(candidate for candidate in candidates if candidate not in existing_names)
        table[unused_name] = pd.Series(values.tolist(), texts.index, dtype=object)
    return table
