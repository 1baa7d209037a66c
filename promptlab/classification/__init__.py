"""The scikit-learn estimator, and the classifiers that several methods share."""

from typing import TYPE_CHECKING

from promptlab.core.exports import create_lazy_exports

if TYPE_CHECKING:
    from promptlab.classification.cloze import ManualPrompt
    from promptlab.classification.embedding import EmbeddingClassifier
    from promptlab.classification.estimator import Classifier
    from promptlab.classification.labelling import label_file
    from promptlab.classification.modeling import ClassifierModule, ClozeModel, SequenceModel, insert_prompts
    from promptlab.classification.sequence import FineTuning

__getattr__, __dir__, __all__ = create_lazy_exports(__file__)
