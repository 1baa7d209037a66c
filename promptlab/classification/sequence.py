"""Plain fine-tuning, the baseline for every classifier: a new head on the first token, and no prompt."""

from dataclasses import dataclass
from itertools import groupby
from typing import ClassVar

from torch import Tensor

from promptlab.classification.collation import Collator
from promptlab.classification.estimator import Classifier, Components
from promptlab.classification.modeling import ClozeModel, SequenceModel
from promptlab.classification.windows import Span
from promptlab.core.batching import Batch
from promptlab.core.errors import check_number
from promptlab.data.validation import LabelledTexts
from promptlab.models.masked import MaskedLM


class SequenceCollator(Collator):
    """Puts the tokenizer's own special tokens around a text or a pair.

    Args:
        backbone: The masked language model.
        segment_count: 1 for texts, 2 for pairs.
        max_length: The most tokens in a window.
    """

    def __init__(self, backbone: MaskedLM, segment_count: int, max_length: int) -> None:
        sample = backbone.tokenizer(*["a"] * segment_count, return_token_type_ids=True)
        tokens = zip(sample.sequence_ids(), sample["token_type_ids"], sample["input_ids"])
        layout = []
        for (segment, token_type), group in groupby(tokens, key=lambda token: token[:2]):
            token_ids = [token_id for _, _, token_id in group] if segment is None else []
            layout.append(Span(token_ids, token_type, segment))
        super().__init__(backbone, layout, max_length)

    def derive_inputs(self, token_types: Tensor) -> Batch:
        """Return `token_type_ids`.

        Args:
            token_types: [batch, length].
        """
        return {"token_type_ids": token_types}


@dataclass(eq=False, repr=False, kw_only=True)
class FineTuning(Classifier):
    """Fine-tunes a masked language model with a new classification head. See `Classifier` for the shared arguments.

    Args:
        added_rate: The learning rate of the head.
        module_class: A subclass of `SequenceModel` to train in its place.
    """

    added_rate: float = 1e-3
    module_class: type[SequenceModel] | None = None

    AUTO_EPOCHS: ClassVar[int] = 12  # a new head needs longer than a prompt does

    def check_params(self) -> None:
        """Refuse invalid settings."""
        super().check_params()
        check_number("added_rate", self.added_rate, minimum=0)

    def load_backbone(self, revision: str | None) -> MaskedLM:
        """Load the model, which needs no language modelling head.

        Args:
            revision: The required revision, if any.
        """
        return MaskedLM(self.model, self.device_, revision=revision, allow_missing_weights=True)

    def build_components(
        self, backbone: MaskedLM, train: LabelledTexts | None, dev: LabelledTexts | None
    ) -> Components:
        """Build the module and its collator.

        Args:
            backbone: The masked language model.
            train: The training examples, or None for a saved classifier.
            dev: Not used.
        """
        collator = SequenceCollator(backbone, self.metadata_["segment_count"], self.max_length)
        module = (self.module_class or SequenceModel)(backbone, len(self.classes_))
        return prepare_fine_tuning(self, module, collator, train, self.added_rate)


def prepare_fine_tuning(
    classifier: Classifier,
    module: SequenceModel | ClozeModel,
    collator: Collator,
    train: LabelledTexts | None,
    added_rate: float,
) -> Components:
    """Unfreeze a masked language model, with only the embeddings that training uses, and set the learning rates.

    Args:
        classifier: The estimator, whose `metadata_` records the trainable tokens.
        module: The module.
        collator: Its collator, whose `find_token_ids` gives the trainable tokens.
        train: The training examples, or None for a saved classifier.
        added_rate: The learning rate of every parameter outside the backbone.
    """
    if train:
        classifier.metadata_["token_ids"] = sorted(collator.find_token_ids(train.texts))
    module.backbone.set_trainable_tokens(classifier.metadata_["token_ids"])
    added_names = [name for name, _ in module.named_parameters() if not name.startswith("backbone.")]
    return Components(module, collator, dict.fromkeys(added_names, added_rate))
