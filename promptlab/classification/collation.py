"""From texts to tensors. A text that exceeds `max_length` is split into windows, so that all of it counts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from promptlab.classification.windows import Span, Window, fill_layout, split_into_windows
from promptlab.core import devices
from promptlab.core.batching import (
    Batch,
    collate_sequences,
    get_batch_limits,
    get_padded_length,
    pad_sequences,
    split_by_token_count,
)
from promptlab.core.errors import PromptlabError
from promptlab.data.validation import LabelledTexts, Text
from promptlab.models.base import PretrainedModel
from promptlab.models.tokenization import tokenize
from promptlab.training.trainer import Collate


class Collator:
    """Tokenizes texts into windows, and pads windows into batches on the CPU.

    Args:
        backbone: The model whose tokenizer and device are used.
        layout: The spans of every window, in order. Only texts are split; fixed tokens are in each window.
        max_length: The most tokens in a window.
    """

    def __init__(self, backbone: PretrainedModel, layout: Sequence[Span], max_length: int) -> None:
        self.tokenizer = backbone.tokenizer
        self.device = backbone.device
        self.limits = get_batch_limits(backbone.device)
        self.layout = layout
        self.max_length = min(max_length, backbone.max_length)
        self.text_capacity = self.max_length - sum(len(span.token_ids) for span in layout)
        if self.text_capacity < sum(span.segment is not None for span in layout):
            raise PromptlabError(
                f"The prompt alone fills the maximum length of {self.max_length} tokens. "
                "Raise max_length, or shorten the template or instruction."
            )

    def encode(self, texts: Sequence[Text]) -> list[list[Window]]:
        """Return the windows of each text.

        Args:
            texts: Tuples of one or two strings.
        """
        columns = [tokenize(self.tokenizer, column) for column in zip(*texts)]
        return [
            [fill_layout(self.layout, chunks) for chunks in split_into_windows(segments, self.text_capacity)]
            for segments in zip(*columns)
        ]

    def pad(self, windows: Sequence[Window], length: int | None = None) -> Batch:
        """Return the module's inputs: `input_ids` and `attention_mask` [batch, length], and those of `derive_inputs`.

        Args:
            windows: The batch.
            length: The padded length. The default is that of the longest window.
        """
        token_types = pad_sequences([window.token_types for window in windows], 0, length)
        return collate_sequences([window.input_ids for window in windows], length) | self.derive_inputs(token_types)

    def derive_inputs(self, token_types: Tensor) -> Batch:
        """Return the module's further inputs. An export traces this, so no shape may depend on a tensor's values.

        Args:
            token_types: [batch, length], each token's `Span.token_type`, and 0 at padding.
        """
        return {}

    def get_export_settings(self) -> dict[str, Any]:
        """Return the JSON values from which an export's predict.py repeats `encode`."""
        return {
            "layout": self.layout,
            "text_capacity": self.text_capacity,
            "max_length": self.max_length,
            "segment_formats": None,
            "demonstrations": [[]],
        }

    def pad_for_training(self, windows: Sequence[Window]) -> Batch:
        """Pad to one of a few lengths where steps are replayed as CUDA graphs, and to the longest window elsewhere.

        Args:
            windows: The batch.
        """
        longest = max(len(window.input_ids) for window in windows)
        return self.pad(windows, get_padded_length(longest, self.device, self.max_length))

    def count_tokens(self, length: int, training: bool) -> int:
        """Return how many tokens of a batch's limit one window uses.

        Args:
            length: The window's length.
            training: True for a training step, False for prediction.
        """
        return length

    def create_collate(self, train: LabelledTexts) -> Collate:
        """Return the trainer's collate function. Override it to add the inputs of another loss.

        Args:
            train: The training examples.
        """
        examples = self.encode(train.texts)

        def collate(indices: list[int], step: int) -> list[Batch]:
            return self.create_micro_batches([examples[i] for i in indices], [train.targets[i] for i in indices])

        return collate

    def create_micro_batches(self, examples: Sequence[Sequence[Window]], targets: Sequence[int]) -> list[Batch]:
        """Split a step's windows into batches that fit in memory, each with `labels` and `loss_weight` [batch].

        The weights sum to 1 over the step, and an example's windows share its weight equally.

        Args:
            examples: The windows of each example.
            targets: The class index of each example.
        """
        windows = [window for example in examples for window in example]
        labels = [target for example, target in zip(examples, targets) for _ in example]
        weights = [1 / (len(examples) * len(example)) for example in examples for _ in example]
        lengths = [len(window.input_ids) for window in windows]
        if devices.uses_static_shapes(self.device):  # filler windows of weight 0 keep the number of shapes small
            filler_count = -len(windows) % len(examples)
            windows += windows[:filler_count]
            labels += labels[:filler_count]
            weights += [0.0] * filler_count
            lengths = [get_padded_length(max(lengths), self.device, self.max_length)] * len(windows)
        token_counts = [self.count_tokens(length, training=True) for length in lengths]
        return [
            self.pad_for_training(windows[part])
            | {"labels": torch.tensor(labels[part]), "loss_weight": torch.tensor(weights[part])}
            for part in split_by_token_count(token_counts, self.limits.training_tokens)
        ]

    def find_token_ids(self, texts: Sequence[Text]) -> set[int]:
        """Return the tokens whose embeddings get a gradient when training on these texts.

        Args:
            texts: The training texts.
        """
        return set().union(*(window.input_ids for windows in self.encode(texts) for window in windows))
