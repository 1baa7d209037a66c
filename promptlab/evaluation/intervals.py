"""Confidence intervals for means, differences and ratios."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

BOOTSTRAP_SAMPLES = 1000


class Interval(NamedTuple):
    """An estimate and its confidence interval. It formats as "0.5 (0.4 to 0.6)".

    Args:
        mean: The estimate.
        low: The lower bound.
        high: The upper bound.
    """

    mean: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        spec = spec or ".3g"
        if np.isnan(self.mean):
            return "no data"
        return f"{self.mean:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def compute_mean_interval(values: Iterable[float], level: float = 0.95) -> Interval:
    """Return the mean with Student's t interval, or with Wilson's interval for binary values.

    Args:
        values: The sample. Missing values are ignored.
        level: The confidence level.
    """
    from scipy import stats

    sample = pd.Series(list(values), dtype=float).dropna()
    if sample.empty or not sample.isin((0, 1)).all():
        return _compute_t_interval(sample, level)
    low, high = stats.binomtest(int(sample.sum()), len(sample)).proportion_ci(level, method="wilson")
    return Interval(float(sample.mean()), float(low), float(high))


def compute_paired_difference(a: Iterable[float], b: Iterable[float]) -> Interval:
    """Return the mean of a − b with Student's 95% t interval.

    Args:
        a: One score for each example.
        b: The other score for the same examples, in the same order.
    """
    differences = pd.Series([float(x) - float(y) for x, y in zip(a, b, strict=True)], dtype=float)
    return _compute_t_interval(differences, level=0.95)


def _compute_t_interval(sample: pd.Series, level: float) -> Interval:
    from scipy import stats

    mean = float(sample.mean())
    margin = float(stats.t.ppf((1 + level) / 2, sample.count() - 1) * sample.sem())  # NaN below two values
    return Interval(mean, mean - margin, mean + margin)


def compute_ratio_interval(numerators: Iterable[float], denominators: Iterable[float]) -> Interval:
    """Return Σ numerators / Σ denominators with a 95% bootstrap interval. NaN means that there is no finite value.

    Args:
        numerators: One value for each example.
        denominators: One value for each of the same examples.
    """
    pairs = np.array([list(numerators), list(denominators)], dtype=float)
    rng = np.random.default_rng(0)
    resamples = (rng.choice(pairs, pairs.shape[1], axis=1) for _ in range(BOOTSTRAP_SAMPLES))
    sums = np.array([pairs.sum(1), *(resample.sum(1) for resample in resamples)])
    ratios = np.divide(sums[:, 0], sums[:, 1], out=np.full(len(sums), np.inf), where=sums[:, 1] != 0)
    tail_count = BOOTSTRAP_SAMPLES // 40
    bounds = np.sort(ratios[1:])[[tail_count, -tail_count - 1]]
    return Interval(*(float(value) if np.isfinite(value) else np.nan for value in (ratios[0], *bounds)))


def summarize_groups(table: pd.DataFrame, by: str | list[str], column: str) -> pd.DataFrame:
    """Return a column's mean, low and high (95%) for each group, in order of first appearance.

    Args:
        table: The data.
        by: The column or columns to group by.
        column: The column to average.
    """
    groups = table.groupby(by, sort=False)[column]
    return pd.DataFrame([compute_mean_interval(values) for _, values in groups], index=groups.size().index)
