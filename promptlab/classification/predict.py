"""Classify texts with the model in this directory. Requires: pip install onnxruntime tokenizers

From a shell, `python predict.py "A text." "Another."` prints a JSON line for each text. Without arguments it reads a
text from each line of the standard input. The two texts of a pair are separated by a tab.

From Python, `Predictor()` has `labels`, `predict`, `predict_proba` and `predict_or_abstain`.
"""

import json
import math  # noqa: F401
import sys
import unicodedata  # noqa: F401
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple  # noqa: F401

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

# An export has the definitions in place of these imports. They need the modules that are marked F401 above.
from promptlab.classification.windows import (
    Window,
    append_demonstrations,
    fill_layout,
    format_segments,
    split_into_windows,
)
from promptlab.models.tokenization import compute_unknown_fraction

Texts = Iterable[str | Sequence[str]]


class Predictor:
    """An exported classifier.

    Args:
        directory: The export.
    """

    def __init__(self, directory: str | Path = Path(__file__).parent) -> None:
        directory = Path(directory)
        self.settings = json.loads((directory / "classifier.json").read_bytes())
        self.labels = self.settings["labels"]
        self.models = [Model(directory, prefix, self.settings | own) for prefix, own in self.settings["models"].items()]

    def predict_proba(self, texts: Texts) -> np.ndarray:
        """Return the probabilities [texts, labels].

        Args:
            texts: Strings, or tuples of two for a classifier of pairs.
        """
        if isinstance(texts, str):
            raise ValueError("Give a list of texts, even for one.")
        logits = np.array([self._compute_logits(text) for text in texts], dtype=float).reshape(-1, len(self.labels))
        weights = np.exp(logits - logits.max(1, keepdims=True))
        return weights / weights.sum(1, keepdims=True)

    def predict(self, texts: Texts) -> list[str | int]:
        """Return the most probable label of each text.

        Args:
            texts: As for `predict_proba`.
        """
        return [self.labels[index] for index in self.predict_proba(texts).argmax(1)]

    def predict_or_abstain(self, texts: Texts) -> list[str | int | None]:
        """Return each text's label, or None if its probability is below the classifier's threshold.

        Args:
            texts: As for `predict_proba`.
        """
        threshold = self.settings["threshold"]
        if threshold is None:
            raise ValueError("The classifier was exported without a threshold. Use predict.")
        return [self.labels[row.argmax()] if row.max() >= threshold else None for row in self.predict_proba(texts)]

    def _compute_logits(self, text: str | Sequence[str]) -> np.ndarray:
        """Return the sum over an ensemble's models."""
        segment_count = self.settings["segment_count"]
        segments: Sequence = text if isinstance(text, tuple | list | np.ndarray) else [text]
        segments = [segment.strip() if isinstance(segment, str) else "" for segment in segments]
        if len(segments) != segment_count or not all(segments):
            raise ValueError(f"Each example needs {segment_count} non-empty text(s), not {text!r:.80}.")
        return np.sum([model.compute_logits(segments) for model in self.models], axis=0)


class Model:
    """One ONNX graph and its tokenizer.

    Args:
        directory: The export.
        prefix: The start of its files' names.
        settings: The values of classifier.json that apply to it.
    """

    def __init__(self, directory: Path, prefix: str, settings: dict) -> None:
        self.settings = settings
        path = directory / f"{prefix}model.onnx"
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        self.tokenizer = Tokenizer.from_file(str(directory / f"{prefix}tokenizer.json"))
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.tokenizer.encode_special_tokens = True  # a typed "[MASK]" stays text

    def compute_logits(self, segments: Sequence[str]) -> np.ndarray:
        """Return the mean over an example's windows, [labels].

        Args:
            segments: Its text, or the two of a pair.
        """
        logits = []
        for window in self._encode(segments):
            input_ids, token_types = np.array(window, dtype=np.int64)[:, None]
            inputs = {"input_ids": input_ids, "attention_mask": np.ones_like(input_ids), "token_types": token_types}
            logits.append(self.session.run(["logits"], inputs)[0][0])
        return np.mean(logits, axis=0)

    def _encode(self, segments: Sequence[str]) -> list[Window]:
        settings = self.settings
        if settings["segment_formats"]:
            segments = format_segments(segments, settings["segment_formats"])
        return [
            append_demonstrations(fill_layout(settings["layout"], chunks), rounds, settings["max_length"])
            for chunks in split_into_windows(list(map(self._tokenize, segments)), settings["text_capacity"])
            for rounds in settings["demonstrations"]
        ]

    def _tokenize(self, text: str) -> list[int]:
        encoded = self.tokenizer.encode(text, add_special_tokens=False)
        fraction = compute_unknown_fraction(text, encoded.ids, encoded.offsets, self.settings["unknown_id"])
        if not text.isascii() and fraction > self.settings["max_unknown_fraction"]:
            raise ValueError(f"The model has no tokens for much of the text {text[:40]!r}.")
        return encoded.ids


def main() -> None:
    """Print a JSON line for each argument, or for each line of the standard input."""
    predictor = Predictor()
    threshold = predictor.settings["threshold"]
    for line in sys.argv[1:] or (line.decode("utf-8-sig") for line in sys.stdin.buffer):
        try:
            (row,) = predictor.predict_proba([line.split("\t") if predictor.settings["segment_count"] == 2 else line])
        except ValueError as error:
            sys.exit(str(error))
        result = {"predicted": predictor.labels[row.argmax()], "probability": row.max()}
        print(json.dumps(result if threshold is None else result | {"abstained": bool(row.max() < threshold)}))


if __name__ == "__main__":
    main()
