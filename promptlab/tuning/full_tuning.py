"""Full fine-tuning of a text-to-text model, the baseline of prompt tuning."""

from dataclasses import dataclass

from promptlab.classification.estimator import Components
from promptlab.classification.text_to_text import TextToTextClassifier, TextToTextCollator, TextToTextModel
from promptlab.data.validation import LabelledTexts
from promptlab.models.auto import load_text_model
from promptlab.models.base import TextModel


@dataclass(eq=False, repr=False, kw_only=True)
class FullTuning(TextToTextClassifier):
    """Trains every parameter on prompt tuning's loss. See `TextToTextClassifier` for the shared arguments.

    Args:
        learning_rate: The peak learning rate.
    """

    learning_rate: float = 3e-4

    def load_backbone(self, revision: str | None) -> TextModel:
        """Load the model in float32.

        Args:
            revision: The required revision, if any.
        """
        return load_text_model(self.model, self.device_, "float32", revision=revision)

    def build_components(
        self, backbone: TextModel, train: LabelledTexts | None, dev: LabelledTexts | None
    ) -> Components:
        """Build the module, with the whole model unfrozen, and its collator.

        Args:
            backbone: The model.
            train: Not used.
            dev: Not used.
        """
        collator = TextToTextCollator(self, backbone)
        return Components(TextToTextModel(backbone, collator.target_ids).requires_grad_(), collator)
