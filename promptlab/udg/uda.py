"""Unsupervised data augmentation (UDA; Xie et al. 2020), a semi-supervised baseline for UDG.

    L = −log p(y | x)  +  1[max_c p(c | u) > β] · KL(softmax(log p(· | u) / τ) ‖ p(· | u⁺))

The first term is a mean over labelled examples (x, y). The second is a mean over unlabelled texts u, of which u⁺ is a
copy with words dropped. The prediction for u is the target: it has no dropout and no gradient.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from promptlab.classification.augmentation import drop_words
from promptlab.classification.estimator import Components
from promptlab.classification.modeling import SequenceModel
from promptlab.classification.sequence import FineTuning, SequenceCollator, prepare_fine_tuning
from promptlab.core.batching import Batch
from promptlab.core.errors import PromptlabError, check_counts, check_number
from promptlab.data.validation import LabelledTexts, Text, validate_texts
from promptlab.models.masked import MaskedLM
from promptlab.training.trainer import Collate

ORIGINAL = "original_"  # in a batch of u⁺, the prefix of the names of u's tensors


class UDAModel(SequenceModel):
    """A sequence classifier with UDA's consistency loss.

    Args:
        backbone: The masked language model.
        class_count: The number of classes.
        sharpening: The temperature τ.
        confidence: The threshold β.
    """

    def __init__(self, backbone: MaskedLM, class_count: int, sharpening: float, confidence: float) -> None:
        super().__init__(backbone, class_count)
        self.sharpening = sharpening
        self.confidence = confidence

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the cross-entropy of a labelled batch, or the consistency loss of an unlabelled one.

        Args:
            batch: The inputs of `forward` and `loss_weight` [batch], with either `labels` or the `original_` inputs.
        """
        if "labels" in batch:
            return super().compute_loss(batch)
        log_probs = self._predict_original(batch)
        is_confident = log_probs.exp().amax(1) > self.confidence
        targets = (log_probs / self.sharpening).softmax(1)
        divergences = F.kl_div(self(batch).float().log_softmax(1), targets, reduction="none").sum(1)
        return (is_confident * divergences * batch["loss_weight"]).sum()

    @torch.no_grad()
    def _predict_original(self, batch: Batch) -> Tensor:
        """Return log p(· | u), [batch, classes]."""
        was_training = self.training
        self.eval()
        logits = self({name.removeprefix(ORIGINAL): batch[name] for name in batch if name.startswith(ORIGINAL)})
        self.train(was_training)
        return logits.float().log_softmax(1)


class UDACollator(SequenceCollator):
    """Adds batches of unlabelled texts and their augmented copies to each training step.

    Args:
        classifier: The estimator, for its settings.
        backbone: The masked language model.
    """

    def __init__(self, classifier: "UDA", backbone: MaskedLM) -> None:
        segment_count = classifier.metadata_["segment_count"]
        super().__init__(backbone, segment_count, classifier.max_length)
        self.unlabelled = validate_texts(classifier.unlabelled, segment_count)
        self.ratio = classifier.ratio
        self.seed = classifier.seed

    def find_token_ids(self, texts: Sequence[Text]) -> set[int]:
        """Return the tokens of the labelled and of the unlabelled texts.

        Args:
            texts: The labelled texts.
        """
        return super().find_token_ids([*texts, *self.unlabelled])

    def create_collate(self, train: LabelledTexts) -> Collate:
        """Return the trainer's collate function.

        Args:
            train: The labelled examples.
        """
        collate_labelled = super().create_collate(train)

        def collate(indices: list[int], step: int) -> list[Batch]:
            rng = random.Random(f"{self.seed} {step}")
            texts = rng.sample(self.unlabelled, min(len(self.unlabelled), self.ratio * len(indices)))
            return collate_labelled(indices, step) + (self._collate_unlabelled(texts, rng) if texts else [])

        return collate

    def _collate_unlabelled(self, texts: list[Text], rng: random.Random) -> list[Batch]:
        """Of a long text and its copy, a step takes the windows at one random position."""
        augmented = list(zip(*(drop_words(column, rng.getrandbits(32)) for column in zip(*texts))))
        originals = []
        copies = []
        for windows, copy_windows in zip(self.encode(texts), self.encode(augmented)):
            position = rng.random()
            originals.append(windows[int(position * len(windows))])
            copies.append([copy_windows[int(position * len(copy_windows))]])
        batches = self.create_micro_batches(copies, range(len(copies)))
        for batch in batches:
            text_indices = batch.pop("labels").tolist()
            inputs = self.pad_for_training([originals[index] for index in text_indices])
            batch.update({ORIGINAL + name: tensor for name, tensor in inputs.items()})
        return batches


@dataclass(eq=False, repr=False, kw_only=True)
class UDA(FineTuning):
    """Fine-tuning with a consistency loss on unlabelled texts. See `FineTuning` for the shared arguments.

    Args:
        unlabelled: The unlabelled texts.
        ratio: Unlabelled texts for each labelled example in a step.
        sharpening: The temperature of the target distribution.
        confidence: A target counts only if its top probability, before sharpening, exceeds this.
        module_class: A subclass of `UDAModel` to train in its place.
    """

    unlabelled: Sequence[str] = ()
    ratio: int = 3
    sharpening: float = 0.4
    confidence: float = 0.8

    def check_params(self) -> None:
        """Refuse invalid settings."""
        super().check_params()
        check_counts(ratio=self.ratio)
        check_number("sharpening", self.sharpening, minimum=1e-3)
        check_number("confidence", self.confidence, minimum=0)

    def build_components(
        self, backbone: MaskedLM, train: LabelledTexts | None, dev: LabelledTexts | None
    ) -> Components:
        """Build the module and its collator.

        Args:
            backbone: The masked language model.
            train: The labelled examples, or None for a saved classifier.
            dev: Not used.
        """
        module_class = self.module_class or UDAModel
        if not issubclass(module_class, UDAModel):
            raise PromptlabError(f"UDA's module_class must be a subclass of UDAModel, not {module_class.__name__}.")
        module = module_class(backbone, len(self.classes_), self.sharpening, self.confidence)
        return prepare_fine_tuning(self, module, UDACollator(self, backbone), train, self.added_rate)
