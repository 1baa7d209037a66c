from types import SimpleNamespace

import numpy as np
import pytest
import torch

from promptlab.data.validation import LabelledTexts
from promptlab.udg import NoisyLabelAnnealing, compute_threshold, is_contradicted


def run_step(probabilities, generated_count=4, dropped_at=()):
    """Return the batch that is left, and `dropped_at`, halfway through training on the targets 0, 0, 1, 1."""
    classifier = SimpleNamespace(compute_log_probs=lambda texts: torch.tensor(probabilities)[texts].log())
    annealing = NoisyLabelAnnealing(classifier, LabelledTexts([0, 1, 2, 3], [0, 0, 1, 1]), generated_count)
    annealing.dropped_at.update(dropped_at)
    state = SimpleNamespace(example_indices=[0, 1, 2, 3], step=5, step_count=11)
    annealing.on_step_begin(state)
    return state.example_indices, annealing.dropped_at


def test_threshold_and_rule():
    assert [compute_threshold(progress, 4) for progress in (0, 0.5, 1)] == pytest.approx([0.9, 0.575, 0.25])
    probabilities = np.array([[0.95, 0.05], [0.95, 0.05], [0.8, 0.2]])
    assert is_contradicted(probabilities, np.array([0, 1, 1]), 0.9).tolist() == [False, True, False]


def test_class_that_is_predicted_for_no_text_is_not_dropped():
    assert run_step([[0.95, 0.05]] * 4) == ([0, 1, 2, 3], {})
    assert run_step([[0.95, 0.05]] * 3 + [[0.2, 0.8]]) == ([0, 1, 3], {2: 0.5})


def test_real_example_is_never_dropped():
    assert run_step([[0.95, 0.05]] * 3 + [[0.2, 0.8]], generated_count=2) == ([0, 1, 2, 3], {})


def test_dropped_examples_stay_out_even_if_the_batch_is_empty():
    dropped_at = dict.fromkeys(range(4), 0.1)
    assert run_step([[0.5, 0.5]] * 4, dropped_at=dropped_at) == ([], dropped_at)
