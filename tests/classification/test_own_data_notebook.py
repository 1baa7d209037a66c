import nbformat
import numpy as np
import pandas as pd
import pytest

from promptlab.course import COURSE
from promptlab.course.notebooks import execute_notebook


@pytest.fixture(scope="module")
def select_candidate():
    cells = nbformat.read(COURSE / "notebooks/13_your_own_data.ipynb", 4).cells
    (source,) = (cell.source for cell in cells if cell.source.startswith("def select_candidate"))
    namespace = {}
    exec(source.partition("\n\n\n")[0], namespace)
    return namespace["select_candidate"]


def simulate_selections(select_candidate, accuracies, example_count):
    """Return how often each candidate is selected, given its true accuracy."""
    rng = np.random.default_rng(0)
    selections = []
    for _ in range(300):
        correct = pd.DataFrame(rng.random((example_count, len(accuracies))) < accuracies)
        selections.append(select_candidate(correct))
        assert correct.mean()[: selections[-1] + 1].idxmax() == selections[-1]  # no simpler one scored as well
    return np.bincount(selections, minlength=len(accuracies)) / len(selections)


def test_small_validation_set_seldom_selects_a_costlier_and_worse_candidate(select_candidate):
    assert simulate_selections(select_candidate, [0.75, 0.6], 32)[1] < 0.05


def test_clearly_better_candidate_is_selected(select_candidate):
    assert simulate_selections(select_candidate, [0.7, 0.6, 0.9], 96)[2] > 0.95


@pytest.mark.slow
def test_notebook_does_not_overwrite_its_earlier_output_given_as_data(tmp_path):
    path = tmp_path / "13_your_own_data/labelled.csv"
    path.parent.mkdir()
    labels = ["bad", "good"] * 30
    texts = [f"Film {index} was {label}." for index, label in enumerate(labels)]
    pd.DataFrame({"text": texts, "label": labels}).to_csv(path, index=False)
    expected = path.read_bytes()
    parameters = {"profile": "smoke", "data": str(path), "out": str(tmp_path)}
    execute_notebook(COURSE / "notebooks/13_your_own_data.ipynb", parameters)
    assert path.read_bytes() == expected
    assert "predicted" in pd.read_csv(path.with_name("labelled-2.csv"))
