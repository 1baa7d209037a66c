import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from promptlab.evaluation.intervals import (
    compute_mean_interval,
    compute_paired_difference,
    compute_ratio_interval,
    summarize_groups,
)


@pytest.mark.parametrize("sample", [lambda rng: rng.gamma(4, 10, 40), lambda rng: 400.0 * (rng.random(40) < 0.1)])
def test_intervals_have_their_nominal_coverage(sample):
    rng = np.random.default_rng(0)
    intervals = [compute_mean_interval(sample(rng) / 400) for _ in range(300)]
    assert 0.91 < np.mean([low <= 0.1 <= high for _, low, high in intervals]) < 0.99


def test_the_t_interval_equals_scipys_and_ignores_missing_values():
    expected = stats.ttest_1samp([2, 3, 7], 0).confidence_interval()
    assert compute_mean_interval([2, None, 3, 7]) == pytest.approx((4, *expected))
    assert f"{compute_mean_interval([2.5])}" == "2.5 (nan to nan)"
    assert f"{compute_mean_interval([])}" == "no data"


def test_a_rate_of_zero_is_not_certain_but_a_difference_of_zero_is():
    assert compute_mean_interval([False] * 20).high == pytest.approx(0.161, abs=1e-3)
    assert compute_paired_difference([1, 0, 1], [1, 0, 1]) == (0, 0, 0)
    assert compute_paired_difference([1, 0, 0, 0], [0, 0, 0, 0]).low < 0


def test_a_ratio_of_sums_has_an_interval_unless_it_is_unbounded():
    interval = compute_ratio_interval([10] * 100, [True, False] * 50)
    assert interval == pytest.approx((20, 10 / 0.6, 10 / 0.4), rel=0.04)
    assert math.isnan(compute_ratio_interval([10] * 100, [True] + [False] * 99).high)
    assert math.isnan(compute_ratio_interval([10, 20], [False, False]).mean)


def test_groups_are_summarized_in_order_of_appearance():
    summary = summarize_groups(pd.DataFrame({"group": list("baba"), "score": [2, 5, 4, 7]}), "group", "score")
    assert list(summary["mean"].items()) == [("b", 3), ("a", 6)]
