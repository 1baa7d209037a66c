"""UDG: a language model generates training texts for each label, and a classifier learns them. Start at modeling.py."""

from promptlab.udg.baselines import predict_untrained, predict_with_generator
from promptlab.udg.descriptions import get_descriptions
from promptlab.udg.modeling import NoisyLabelAnnealing, build_prompt, compute_threshold, is_contradicted
from promptlab.udg.uda import UDA, UDAModel
from promptlab.udg.udg import UDG, DefaultClassifier

__all__ = [
    "UDA",
    "UDG",
    "DefaultClassifier",
    "NoisyLabelAnnealing",
    "UDAModel",
    "build_prompt",
    "compute_threshold",
    "get_descriptions",
    "is_contradicted",
    "predict_untrained",
    "predict_with_generator",
]
