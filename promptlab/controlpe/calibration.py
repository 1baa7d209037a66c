"""Calibration: the strength at which a metric's mean meets a goal, such as 40 tokens or at most 10% refusals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from promptlab.controlpe.templates import get_fields
from promptlab.core.errors import PromptlabError, build_name_error, check_number
from promptlab.evaluation.intervals import BOOTSTRAP_SAMPLES, Interval, compute_mean_interval

MIN_PASSAGES = 5
BISECTION_STEPS = 2  # the curve bends, so the bracket is narrowed before it is interpolated

Metric = str | Callable[[str], float]


@dataclass(frozen=True)
class Calibration:
    """The result of `ControlPE.calibrate`.

    Args:
        strength: The chosen strength.
        low: The lower end of a 95% bootstrap interval for the strength at which the mean reaches the goal.
            The interval is extended to `strength` where a confidence bound puts that outside it.
        high: The upper end of that interval.
        value: The metric's mean on the calibration questions, at `strength`.
        curve: The metric's `mean`, `low` and `high` (95%) at every measured strength.
    """

    strength: float
    low: float
    high: float
    value: float
    curve: pd.DataFrame = field(repr=False)

    def __str__(self) -> str:
        return f"strength {self.strength:.2f} (95% interval {self.low:.2f} to {self.high:.2f})"


class ClusterBootstrap:
    """A bootstrap that resamples whole passages, since the answers about one passage are correlated.

    Args:
        passages: [questions], equal for the questions that share a passage.
    """

    def __init__(self, passages: ArrayLike) -> None:
        self.cluster_ids = pd.factorize(pd.Series(passages), use_na_sentinel=False)[0]
        self.sizes = np.bincount(self.cluster_ids)
        count = len(self.sizes)
        # How often each resample draws each passage: [resamples, passages].
        self.weights = np.random.default_rng(0).multinomial(count, [1 / count] * count, BOOTSTRAP_SAMPLES).astype(float)

    def resample_means(self, scores: np.ndarray) -> np.ndarray:
        """Return the mean score in each resample.

        Args:
            scores: [questions].
        """
        return self.weights @ np.bincount(self.cluster_ids, scores) / (self.weights @ self.sizes)

    def compute_interval(self, scores: np.ndarray, level: float = 0.95) -> Interval:
        """Return the mean with a studentized bootstrap interval, no narrower than for independent questions.

        Args:
            scores: [questions].
            level: The two-sided confidence level.
        """
        mean, low, high = compute_mean_interval(scores, level)
        # A resample may miss every passage with a rare event. The floor keeps its t statistic finite.
        min_error = max(scores.std() / len(scores) ** 0.5 / 2, 1e-12)
        sums = np.bincount(self.cluster_ids, scores)
        error = np.linalg.norm(sums - mean * self.sizes) / len(scores)
        means = self.resample_means(scores)
        residuals = sums - means[:, None] * self.sizes
        errors = np.sqrt((self.weights * residuals**2).sum(1)) / (self.weights @ self.sizes)
        t_statistics = (means - mean) / np.maximum(errors, min_error)
        t_low, t_high = np.quantile(t_statistics, [(1 - level) / 2, (1 + level) / 2])
        return Interval(mean, min(low, mean - t_high * error), max(high, mean - t_low * error))


def get_passages(questions: pd.DataFrame, template: str) -> pd.Series:
    """Return each question's passage: the `passage` column, or else the varying field that is most shared.

    Args:
        questions: The calibration questions. If no field varies, each one is its own passage.
        template: The validated template.
    """
    names = [name for name in ("passage", *get_fields(template)) if name in questions]
    columns = {name: questions[name].map(str) for name in names}
    counts = {name: texts.nunique() for name, texts in columns.items() if texts.nunique() > 1}
    if not counts:
        return questions.index.to_series()
    # A field with very few values, such as a language, is a fixed category and not a sample of passages.
    shared = [name for name in counts if counts[name] >= min(MIN_PASSAGES, max(counts.values()))]
    return columns["passage" if "passage" in counts else min(shared, key=counts.__getitem__)]


def find_crossing(strengths: ArrayLike, means: ArrayLike, goal: float) -> float:
    """Return the first strength at which the interpolated mean reaches the goal, or else the last that is nearest.

    Args:
        strengths: The measured strengths, in increasing order.
        means: The metric's mean at each.
        goal: The value to reach.
    """
    strengths = np.asarray(strengths)
    gaps = np.asarray(means) - goal
    for index in np.flatnonzero(gaps[:-1] * gaps[1:] <= 0):
        fraction = gaps[index] / (gaps[index] - gaps[index + 1]) if gaps[index] else 0.0
        return float(strengths[index] + fraction * (strengths[index + 1] - strengths[index]))
    return float(strengths[::-1][np.abs(gaps[::-1]).argmin()])


def calibrate_strength(
    generate_answers: Callable[[float], pd.DataFrame],
    passages: pd.Series,
    metric: Metric,
    strengths: Sequence[float],
    target: float | None = None,
    at_most: float | None = None,
    at_least: float | None = None,
) -> Calibration:
    """Measure strengths from 1 outwards until they bracket the goal, bisect, and resample for an interval.

    Args:
        generate_answers: Returns the columns `answer` and `tokens` at a strength, one row for each question.
        passages: Each question's passage.
        metric: "tokens", "words" or a function of one answer.
        strengths: The first strengths to measure, and the limits of the search.
        target: The goal for the mean. The strength is interpolated.
        at_most: The limit for the mean's one-sided 95% upper bound. The strength is a measured one.
        at_least: The same for the lower bound.
    """
    options = {"target": target, "at_most": at_most, "at_least": at_least}
    given = [name for name, value in options.items() if value is not None]
    if len(given) != 1:
        raise PromptlabError("Give exactly one of target=, at_most= and at_least=.")
    if len(passages) < 2 or len(strengths) < 2:
        raise PromptlabError("Calibration needs at least two questions and two strengths.")
    if not callable(metric) and metric not in ("tokens", "words"):
        raise build_name_error("metric", metric, ["tokens", "words"])
    kind = given[0]
    goal = check_number(kind, options[kind])
    bootstrap = ClusterBootstrap(passages)
    scores: dict[float, np.ndarray] = {}
    intervals: dict[float, Interval] = {}
    estimates: dict[float, float] = {}  # the mean or the bound that has to meet the goal

    def measure_strength(strength: float) -> None:
        scores[strength] = _score_answers(generate_answers(strength), metric)
        intervals[strength] = bootstrap.compute_interval(scores[strength])
        mean, low, high = bootstrap.compute_interval(scores[strength], level=0.90)  # each end is a one-sided 95% bound
        estimates[strength] = {"target": mean, "at_most": high, "at_least": low}[kind]

    def meets_limit(strength: float) -> bool:
        return estimates[strength] >= goal if kind == "at_least" else estimates[strength] <= goal

    def find_bracket() -> tuple[float, float] | None:
        return next(((a, b) for a, b in pairwise(sorted(estimates)) if meets_limit(a) != meets_limit(b)), None)

    for strength in sorted(strengths, key=lambda strength: abs(strength - 1)):
        measure_strength(strength)
        _, lows, highs = zip(*intervals.values())
        if min(highs) < goal < max(lows):
            break  # the remaining strengths are further from the trained one, and each costs a sweep
    lowest = min(estimates.values())
    highest = max(estimates.values())
    if (kind != "at_least" and lowest > goal) or (kind != "at_most" and highest < goal):
        statistic = "the mean" if kind == "target" else f"the mean's 95% bound on {len(passages)} questions"
        raise PromptlabError(
            f"{kind}={goal:g} is out of reach: over strengths {min(strengths):g} to {max(strengths):g}, {statistic} "
            f"ranges from {lowest:.3g} to {highest:.3g}. Ask for a value in that range, or widen strengths=."
        )
    bracket = find_bracket()
    for _ in range(BISECTION_STEPS):
        if bracket:
            measure_strength(sum(bracket) / 2)
            bracket = find_bracket()

    grid = sorted(scores)
    curve = pd.DataFrame([intervals[strength] for strength in grid], index=grid)
    if kind == "target":
        chosen = find_crossing(grid, curve["mean"], goal)
    elif bracket:
        chosen = next(filter(meets_limit, bracket))
    else:  # every strength meets the limit: take the end that is nearer to it, or the stronger one on a tie
        chosen = min(grid[-1], grid[0], key=lambda strength: abs(estimates[strength] - goal))
    resampled_curves = np.stack([bootstrap.resample_means(scores[strength]) for strength in grid], axis=1)
    low, high = np.quantile([find_crossing(grid, means, goal) for means in resampled_curves], [0.025, 0.975]).tolist()
    value = float(np.interp(chosen, grid, curve["mean"]))
    return Calibration(chosen, min(low, chosen), max(high, chosen), value, curve)


def _score_answers(answers: pd.DataFrame, metric: Metric) -> np.ndarray:
    if callable(metric):
        values = [np.asarray(metric(answer)).tolist() for answer in answers["answer"]]
        return np.array([check_number("The metric's value", value) for value in values])
    return (answers["tokens"] if metric == "tokens" else answers["answer"].str.split().str.len()).to_numpy(float)
