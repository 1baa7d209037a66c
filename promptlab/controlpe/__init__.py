"""ControlPE: a prompt's effect as a LoRA with a continuous strength. `modeling.py` holds the method.

Each name is imported on first use, so that the data loaders do not import torch.
"""

from typing import TYPE_CHECKING

from promptlab.core.exports import create_lazy_exports

if TYPE_CHECKING:
    from promptlab.controlpe.calibration import Calibration, find_crossing
    from promptlab.controlpe.data import load_document_questions, load_instructions, load_word_problems, swap_passages
    from promptlab.controlpe.dial import ControlPE
    from promptlab.controlpe.modeling import Dial, LoraLayer, create_lora, fuse_loras
    from promptlab.controlpe.pairs import Example, collate_examples, tokenize_pairs
    from promptlab.controlpe.reasoning import score_solutions
    from promptlab.controlpe.references import generate_references
    from promptlab.controlpe.refusal import classify_refusal, score_refusals
    from promptlab.controlpe.templates import format_conversations, format_messages

__getattr__, __dir__, __all__ = create_lazy_exports(__file__)
