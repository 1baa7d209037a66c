"""What a classifier does with its log-probabilities: prediction, calibration and abstention."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from torch import Tensor

from promptlab.classification.calibration import apply_temperature, fit_temperature, select_threshold
from promptlab.core.errors import PromptlabError
from promptlab.data.validation import Label, Text, validate_examples

Texts = Iterable[str | Sequence[str]]  # a pair is a tuple of two strings


class BaseClassifier(ClassifierMixin, BaseEstimator, ABC):
    """The base of `Classifier` and `Ensemble`. Their `fit` sets `classes_`, and `metadata_` with the key `classes`."""

    classes_: np.ndarray
    metadata_: dict[str, Any]

    @abstractmethod
    def validate_inputs(self, texts: Texts) -> list[Text]:
        """Return the texts as tuples, or refuse what `fit` would refuse.

        Args:
            texts: Strings or pairs.
        """

    @abstractmethod
    def compute_log_probs(self, texts: Sequence[Text]) -> Tensor:
        """Return the log-probabilities [texts, classes] in float64, before calibration.

        Args:
            texts: Validated texts.
        """

    def predict_proba(self, texts: Texts) -> np.ndarray:
        """Return the probabilities [texts, classes], in the order of `classes_`. `calibrate` rescales them.

        Args:
            texts: Strings or pairs, as in `fit`.
        """
        return apply_temperature(self.compute_log_probs(self.validate_inputs(texts)).numpy(), self.temperature_)

    def predict(self, texts: Texts) -> np.ndarray:
        """Return the most probable label of each text.

        Args:
            texts: Strings or pairs, as in `fit`.
        """
        class_indices = self.predict_proba(texts).argmax(1)
        return self.classes_[class_indices]

    def calibrate(
        self, texts: Texts, labels: Iterable[Label], *, precision: float | None = None, confidence: float = 0.9
    ) -> Self:
        """Fit `temperature_` on held-out examples and, given a precision, `threshold_`. No predicted label changes.

        It replaces an earlier calibration, and `fit` discards it. If it fails, the classifier stays as it was.

        Args:
            texts: Strings or pairs that the classifier was not trained on, sampled like those that it will meet.
            labels: The label of each text.
            precision: The required accuracy of the labels that `predict_or_abstain` returns, such as 0.95.
            confidence: The one-sided confidence level at which the examples must show that precision.
        """
        for name, value in [("precision", 0.5 if precision is None else precision), ("confidence", confidence)]:
            if not isinstance(value, Real) or not 0 < float(value) < 1:
                raise PromptlabError(f"{name} must be a number above 0 and below 1, not {value!r}.")
        examples = validate_examples(self.validate_inputs(texts), labels, self.metadata_["classes"], None)
        log_probs = self.compute_log_probs(examples.texts).numpy()
        targets = np.array(examples.targets)
        temperature = fit_temperature(log_probs, targets)
        probabilities = apply_temperature(log_probs, temperature)
        threshold = None if precision is None else select_threshold(probabilities, targets, precision, confidence)
        self.metadata_ = self.metadata_ | {"temperature": temperature, "threshold": threshold}
        return self

    @property
    def temperature_(self) -> float:
        """The divisor of the logits in `predict_proba`: 1 until `calibrate` fits it."""
        return self.metadata_.get("temperature", 1.0)

    @property
    def threshold_(self) -> float | None:
        """The probability below which the classifier abstains: None until `calibrate` is given a precision."""
        return self.metadata_.get("threshold")

    def predict_or_abstain(self, texts: Texts) -> np.ndarray:
        """Return the most probable label of each text, or None where its probability is below `threshold_`.

        Args:
            texts: Strings or pairs, as in `fit`.
        """
        self.check_fitted()
        if self.threshold_ is None:
            raise PromptlabError(
                "This classifier has no threshold. Call calibrate(texts, labels, precision=0.95) first."
            )
        probabilities = self.predict_proba(texts)
        labels = self.classes_.astype(object)[probabilities.argmax(1)]
        labels[probabilities.max(1) < self.threshold_] = None
        return labels

    def check_fitted(self) -> None:
        """Refuse a classifier that was neither fitted nor loaded."""
        if not hasattr(self, "classes_"):
            raise PromptlabError("This classifier is not trained yet. Call fit(texts, labels) first.")
