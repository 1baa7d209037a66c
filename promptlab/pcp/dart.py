"""DART (Zhang et al. 2022): the template's and the label words' embeddings are free parameters."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from promptlab.classification.cloze import ManualPrompt
from promptlab.classification.modeling import ClozeModel, insert_prompts
from promptlab.classification.template import ClozeCollator
from promptlab.core.batching import Batch
from promptlab.core.devices import autocast
from promptlab.data.validation import LabelledTexts
from promptlab.models.masked import MaskedLM


class DARTModel(ClozeModel):
    """L = L_ce + `fluency`·L_f, where L_f = −log p(a masked token of the text | the rest, with the true label).

    Args:
        backbone: The masked language model.
        label_ids: The token ids of each class's label word, which initialize `label_embeddings`.
        template_ids: The ids of the template's k tokens, which initialize `template_embeddings`.
        fluency: The weight of the fluency loss, which keeps the free embeddings close to real words.
    """

    def __init__(
        self, backbone: MaskedLM, label_ids: Sequence[list[int]], template_ids: Sequence[int], fluency: float
    ) -> None:
        super().__init__(backbone, label_ids, template_ids)
        self.template_embeddings = nn.Parameter(backbone.embed(self.template_ids).detach())
        self.label_embeddings = nn.Parameter(super().embed_labels().detach())
        self.fluency = fluency

    def embed_inputs(self, batch: Batch) -> Tensor:
        """Return the token embeddings [batch, length, hidden], with the learned template.

        Args:
            batch: `input_ids` [batch, length] and `prompt_indices` [batch, k].
        """
        inputs_embeds = self.backbone.embed(batch["input_ids"])
        return insert_prompts(inputs_embeds, batch["prompt_indices"], self.template_embeddings)

    def embed_labels(self) -> Tensor:
        """Return the learned label embeddings [classes, hidden]."""
        return self.label_embeddings

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return L_ce + `fluency`·L_f.

        Args:
            batch: The inputs of `forward`, with `labels` and `loss_weight` [batch].
        """
        cross_entropy = F.cross_entropy(self(batch), batch["labels"], reduction="none")

        # Mask one random token of the text, and put the true label's embedding in the template's blank.
        input_ids = batch["input_ids"]
        masked_index = (torch.rand(input_ids.shape, device=input_ids.device) * batch["text_mask"]).argmax(1, True)
        masked_ids = input_ids.scatter(1, masked_index, self.backbone.tokenizer.mask_token_id)
        inputs_embeds = self.embed_inputs(batch | {"input_ids": masked_ids})
        true_labels = F.embedding(batch["labels"][:, None], self.label_embeddings)
        inputs_embeds = insert_prompts(inputs_embeds, batch["mask_index"][:, None], true_labels)
        hidden_state = self.backbone(inputs_embeds, batch["attention_mask"], masked_index[:, 0]).hidden_state
        with autocast(input_ids.device, torch.float32):
            logits = F.linear(hidden_state.float(), self.backbone.output_weight, self.backbone.output_bias)
        fluency_loss = F.cross_entropy(logits, input_ids.gather(1, masked_index)[:, 0], reduction="none")

        return ((cross_entropy + self.fluency * fluency_loss) * batch["loss_weight"]).sum()


@dataclass(eq=False, repr=False, kw_only=True)
class DART(ManualPrompt):
    """The estimator of `DARTModel`. See also `ManualPrompt`.

    Args:
        fluency: The weight of the fluency loss.
        module_class: A subclass of `DARTModel` to train in its place.
    """

    fluency: float = 1.0
    module_class: type[DARTModel] | None = None

    def create_module(self, backbone: MaskedLM, train: LabelledTexts | None) -> tuple[ClozeModel, ClozeCollator]:
        """Return the module and its collator.

        Args:
            backbone: The masked language model.
            train: Not used.
        """
        collator = ClozeCollator(backbone, self.template_, self.label_words_, self.max_length)
        collator.check_template_has_tokens()
        module_class = self.module_class or DARTModel
        return module_class(backbone, collator.label_ids, collator.template_ids, self.fluency), collator
