"""Classifiers saved in format 1 give the probabilities that they gave when they were saved."""

from pathlib import Path

import numpy as np
import pytest

import promptlab as pl

FIXTURES = Path(__file__).parents[1] / "fixtures"
TEXTS = ["A fine film.", "Bad."]


@pytest.mark.parametrize(
    ("kind", "name", "expected"),
    [
        (pl.PCP, "pcp-1", [0.506418, 0.536349]),
        (pl.DART, "dart-1", [0.687797, 0.072117]),  # with a probe, and numbers as label words
        (pl.PTuning, "p-tuning-1", [0.416060, 0.381287]),
        (pl.Demonstrations, "demonstrations-1", [0.443529, 0.401752]),
    ],
)
def test_format_1_loads_and_saves_again(tiny, tmp_path, kind, name, expected):
    classifier = kind.load(FIXTURES / name, model=tiny("roberta"), device="cpu")
    np.testing.assert_allclose(classifier.predict_proba(TEXTS)[:, 1], expected, atol=1e-5)
    classifier.save(tmp_path)
    np.testing.assert_allclose(kind.load(tmp_path, device="cpu").predict_proba(TEXTS)[:, 1], expected, atol=1e-5)
