"""Tracing a classifier's module into an ONNX graph."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from promptlab.classification.collation import Collator
from promptlab.classification.modeling import ClassifierModule
from promptlab.core.batching import collate_sequences, pad_sequences
from promptlab.core.errors import PromptlabError
from promptlab.data.validation import Text

OPSET_VERSION = 18


class CalibratedModel(nn.Module):
    """Gives every classifier's module the same three integer inputs, and applies the temperature.

    Args:
        module: The classifier's module.
        collator: Its collator.
        temperature: The divisor of the logits.
    """

    def __init__(self, module: ClassifierModule, collator: Collator, temperature: float) -> None:
        super().__init__()
        self.module = module
        self.collator = collator
        self.temperature = temperature

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_types: Tensor) -> Tensor:
        """Return the logits [batch, classes].

        Args:
            input_ids: [batch, length], right-padded.
            attention_mask: [batch, length], 1 at tokens and 0 at padding.
            token_types: [batch, length], each token's `Span.token_type`, and 0 at padding.
        """
        batch = {"input_ids": input_ids, "attention_mask": attention_mask.bool()}
        return self.module(batch | self.collator.derive_inputs(token_types)) / self.temperature


def write_onnx_model(
    module: ClassifierModule, collator: Collator, temperature: float, texts: Sequence[Text], path: Path
) -> None:
    """Write a graph for any batch size and length. Weights that exceed ONNX's 2 GB go in a second file.

    Args:
        module: The module, on the CPU.
        collator: Its collator.
        temperature: The divisor of the logits.
        texts: At least two examples to trace.
        path: The destination.
    """
    input_ids, token_types = zip(*(windows[0] for windows in collator.encode(texts)))
    batch = collate_sequences(input_ids)
    inputs = (batch["input_ids"], batch["attention_mask"].long(), pad_sequences(token_types))
    try:
        with _silence_exporter(), torch.no_grad():
            program = torch.onnx.export(
                CalibratedModel(module, collator, temperature).eval(),
                inputs,
                output_names=["logits"],
                opset_version=OPSET_VERSION,
                dynamic_shapes=[{0: "batch", 1: "length"}] * len(inputs),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise PromptlabError(
            f"torch cannot convert {type(module).__name__} on {module.backbone.name} to ONNX; see the chained error. "
            "Choose a model such as BERT or RoBERTa, or use save."
        ) from error
    assert program is not None
    program.model.graph.metadata_props.clear()
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the user's files
    program.save(path)


@contextlib.contextmanager
def _silence_exporter() -> Iterator[None]:
    """Hide the exporter's warnings about its own internals, such as that torchvision is not installed."""
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
