"""Prompt tuning: the model stays frozen, and a few vectors before its input learn the task. Start at modeling.py."""

from promptlab.tuning.adaptation import adapt
from promptlab.tuning.full_tuning import FullTuning
from promptlab.tuning.modeling import PromptTuningModel, vote
from promptlab.tuning.prompt_tuning import INITIALIZATIONS, PromptTuning

__all__ = ["INITIALIZATIONS", "FullTuning", "PromptTuning", "PromptTuningModel", "adapt", "vote"]
