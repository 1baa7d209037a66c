"""Unsupervised data generation (UDG; Wang, Yu, Firat and Cao 2021): a classifier from no labelled example.

1. For each label y, a frozen language model generates inputs by top-k sampling:
   x ~ p(x | task, K unlabelled texts, description of y).
2. Any classifier trains on the pairs (x, y) with its usual cross-entropy, −log p(y | x).
3. Some x do not fit their y. Noisy label annealing (NLA) drops a pair from that loss permanently once

       argmax_c p(c | x) ≠ y  and  max_c p(c | x) > μ_t,      μ_t = 0.9 + t · (1 / C − 0.9)

   where t goes from 0 to 1 during training, and C is the number of classes. The classifier predicts without
   dropout. Real examples are never dropped, nor is one whose class is predicted for no text of its batch.
"""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from promptlab.classification.callbacks import ExampleFilter
from promptlab.classification.estimator import Classifier
from promptlab.data.validation import LabelledTexts
from promptlab.training.callbacks import TrainerState

EXAMPLE_PREFIX = "Sample:"
INITIAL_THRESHOLD = 0.9


def build_prompt(task: str, examples: Iterable[str], description: str) -> str:
    """Return the prompt whose continuation is a new x.

    Args:
        task: What the texts are, such as "Movie reviews.".
        examples: K unlabelled texts, which show the style.
        description: The description of the label y, such as "A bad review:".
    """
    return "\n\n".join([task, *(f"{EXAMPLE_PREFIX} {text}" for text in examples), description]).strip()


def compute_threshold(progress: float, class_count: int) -> float:
    """Return μ_t, which falls linearly from 0.9 to 1 / class_count.

    Args:
        progress: t, the fraction of training that is done.
        class_count: C.
    """
    return INITIAL_THRESHOLD + progress * (1 / class_count - INITIAL_THRESHOLD)


def is_contradicted(probabilities: np.ndarray, targets: np.ndarray, threshold: float) -> np.ndarray:
    """Return True for each example whose predicted class is not its label and has a probability above the threshold.

    Args:
        probabilities: p(c | x), [batch, classes].
        targets: The class index of each label y, [batch].
        threshold: μ_t.
    """
    return (probabilities.argmax(1) != targets) & (probabilities.max(1) > threshold)


class NoisyLabelAnnealing(ExampleFilter):
    """Before each training step, drops the batch's examples that the classifier confidently misclassifies.

    Args:
        classifier: The classifier whose `fit` is given this callback.
        examples: Its training examples, in the same order.
        generated_count: The number of generated examples. They come first, and the real ones follow.
    """

    def __init__(self, classifier: Classifier, examples: LabelledTexts, generated_count: int) -> None:
        super().__init__()
        self.classifier = classifier
        self.examples = examples
        self.generated_count = generated_count

    def on_step_begin(self, state: TrainerState) -> None:
        """Remove the dropped examples from the coming batch.

        Args:
            state: The trainer's state.
        """
        indices = np.array([index for index in state.example_indices if index not in self.dropped_at], dtype=int)
        targets = np.array([self.examples.targets[index] for index in indices])
        probabilities = self.classifier.compute_log_probs([self.examples.texts[i] for i in indices]).exp().numpy()
        progress = state.step / max(1, state.step_count - 1)
        is_dropped = is_contradicted(probabilities, targets, compute_threshold(progress, probabilities.shape[1]))
        is_dropped &= indices < self.generated_count
        # Not in the paper. Early on, a classifier may predict one class for every text, and dropping the other classes'
        # examples would reinforce that. So an example stays while its class is predicted for no text of the batch.
        is_dropped &= np.isin(targets, probabilities.argmax(1))
        self.dropped_at |= dict.fromkeys(indices[is_dropped].tolist(), progress)
        state.example_indices = indices[~is_dropped].tolist()

    @property
    def cache_key(self) -> int | None:
        """What a checkpoint depends on, beside the classifier and its examples. None for a user's subclass."""
        return self.generated_count if type(self) is NoisyLabelAnnealing else None

    def get_state(self) -> tuple[list[tuple[int, float]], dict[str, Tensor]]:
        """Return the dropped examples, for a checkpoint."""
        return list(self.dropped_at.items()), {}

    def set_state(self, value: list[tuple[int, float]], tensors: dict[str, Tensor]) -> None:
        """Restore the dropped examples from a checkpoint.

        Args:
            value: The first value of `get_state`.
            tensors: Not used.
        """
        self.dropped_at.update(value)
