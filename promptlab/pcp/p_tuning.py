"""P-tuning v1 (Liu et al. 2021): one continuous prompt for every input, reparameterized by a BiLSTM and an MLP."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from promptlab.classification.cloze import ManualPrompt
from promptlab.classification.modeling import ClozeModel, insert_prompts
from promptlab.classification.template import ClozeCollator
from promptlab.core.batching import Batch
from promptlab.core.devices import autocast
from promptlab.core.errors import check_counts
from promptlab.data.validation import LabelledTexts
from promptlab.models.masked import MaskedLM


class PTuningModel(ClozeModel):
    """The prompt MLP(BiLSTM(e₁ … eₖ)) precedes the template. The loss is the label words' cross-entropy.

    Args:
        backbone: The masked language model.
        label_ids: The token ids of each class's label word.
        template_ids: The ids of the template's tokens.
        prompt_length: k.
    """

    def __init__(
        self, backbone: MaskedLM, label_ids: Sequence[list[int]], template_ids: Sequence[int], prompt_length: int
    ) -> None:
        super().__init__(backbone, label_ids, template_ids)
        size = backbone.embedding_table.shape[1]
        self.virtual_embeddings = nn.Parameter(torch.randn(prompt_length, size))
        self.lstm = nn.LSTM(size, size // 2, num_layers=2, bidirectional=True)
        self.mlp = nn.Sequential(nn.Linear(size, size), nn.ReLU(), nn.Linear(size, size))

    def embed_inputs(self, batch: Batch) -> Tensor:
        """Return the token embeddings [batch, length, hidden], with the prompt at its k reserved positions.

        Args:
            batch: `input_ids` [batch, length] and `prompt_indices` [batch, k].
        """
        with autocast(self.backbone.device, torch.float32):  # many CPUs have no LSTM in bfloat16
            states, _ = self.lstm(self.virtual_embeddings)
        return insert_prompts(self.backbone.embed(batch["input_ids"]), batch["prompt_indices"], self.mlp(states))


@dataclass(eq=False, repr=False, kw_only=True)
class PTuning(ManualPrompt):
    """The estimator of `PTuningModel`. See also `ManualPrompt`.

    Args:
        prompt_length: The number of prompt vectors.
        module_class: A subclass of `PTuningModel` to train in its place.
    """

    prompt_length: int = 3
    module_class: type[PTuningModel] | None = None

    def check_params(self) -> None:
        """Refuse invalid settings."""
        super().check_params()
        check_counts(prompt_length=self.prompt_length)

    def create_module(self, backbone: MaskedLM, train: LabelledTexts | None) -> tuple[ClozeModel, ClozeCollator]:
        """Return the module and its collator.

        Args:
            backbone: The masked language model.
            train: Not used.
        """
        collator = ClozeCollator(backbone, self.template_, self.label_words_, self.max_length, self.prompt_length)
        module_class = self.module_class or PTuningModel
        return module_class(backbone, collator.label_ids, collator.template_ids, self.prompt_length), collator
