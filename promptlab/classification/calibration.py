"""Temperature scaling, and the probability threshold below which a classifier abstains. Both use held-out examples."""

from typing import Self

import numpy as np
from scipy import special, stats
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV

from promptlab.core.errors import PromptlabError

THRESHOLD_STEPS = 10_000  # a threshold has four decimals, so rounding errors do not decide ties


class _PrecomputedLogits(ClassifierMixin, BaseEstimator):
    """Presents logits that are already computed to scikit-learn, as a classifier whose input they are."""

    def fit(self, logits: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray | None = None) -> Self:
        """Record the classes.

        Args:
            logits: [examples, classes].
            targets: Not used.
            sample_weight: Not used.
        """
        self.classes_ = np.arange(logits.shape[1])
        return self

    def decision_function(self, logits: np.ndarray) -> np.ndarray:
        """Return the logits. For two classes, scikit-learn expects the x of (−x, x).

        Args:
            logits: [examples, classes].
        """
        return (logits[:, 1] - logits[:, 0]) / 2 if logits.shape[1] == 2 else logits


def fit_temperature(log_probs: np.ndarray, targets: np.ndarray) -> float:
    """Return the temperature T at which softmax(log_probs / T) has the lowest cross-entropy.

    On a small set with no mistake that would be T = 0, and every probability 0 or 1. So, as in Platt scaling, the
    labels are smoothed: of n examples, each gives the weight 1 / (n + 2) to its most probable wrong class.

    Args:
        log_probs: [examples, classes].
        targets: The class indices [examples]. A class may have no example.
    """
    example_count, class_count = log_probs.shape
    smoothing = 1 / (example_count + 2)
    runner_ups = np.where(np.eye(class_count, dtype=bool)[targets], -np.inf, log_probs).argmax(1)
    # scikit-learn takes no soft labels, so each example has two weighted rows. Rows of weight 0 declare every class.
    logits = np.concatenate([log_probs, log_probs, np.zeros((class_count, class_count))])
    labels = np.concatenate([targets, runner_ups, np.arange(class_count)])
    weights = np.repeat([1 - smoothing, smoothing, 0], [example_count, example_count, class_count])
    indices = np.arange(len(labels))
    calibrated = CalibratedClassifierCV(_PrecomputedLogits(), method="temperature", cv=[(indices, indices)])
    calibrated.fit(logits, labels, sample_weight=weights)
    return 1 / float(calibrated.calibrated_classifiers_[0].calibrators[0].beta_)


def apply_temperature(log_probs: np.ndarray, temperature: float) -> np.ndarray:
    """Return the probabilities softmax(log_probs / temperature).

    Args:
        log_probs: [examples, classes].
        temperature: T.
    """
    return special.softmax(log_probs / temperature, axis=1)


def select_threshold(probabilities: np.ndarray, targets: np.ndarray, precision: float, confidence: float) -> float:
    """Return the lowest threshold at which the Clopper-Pearson lower bound of the precision reaches `precision`.

    The precision is the accuracy on the examples whose highest probability is at least the threshold.

    Args:
        probabilities: [examples, classes].
        targets: The class indices [examples].
        precision: The required precision.
        confidence: The one-sided confidence level of the bound.
    """
    rounded = np.floor(probabilities.max(1) * THRESHOLD_STEPS) / THRESHOLD_STEPS
    thresholds, groups = np.unique(rounded, return_inverse=True)
    is_correct = probabilities.argmax(1) == targets
    accepted, correct = (np.bincount(groups, weights)[::-1].cumsum()[::-1] for weights in (None, is_correct))
    bounds = np.nan_to_num(stats.beta.ppf(1 - confidence, correct, accepted - correct + 1))  # NaN if none is correct
    if bounds.max() < precision:
        required_count = int(np.ceil(np.log(1 - confidence) / np.log(precision)))
        raise PromptlabError(
            f"No threshold gives precision={precision:g} with confidence={confidence:g} on these {len(targets)} "
            f"examples; the most that they support is precision={np.floor(bounds.max() * 1000) / 1000:g}. That takes "
            f"{required_count} accepted examples with no mistake, or more with some. Give more held-out examples, "
            "or lower precision."
        )
    return float(thresholds[bounds >= precision][0])
