"""The module that every classifier implements, and the two on a masked language model that others build on."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from promptlab.classification.probe import Probe
from promptlab.core.batching import Batch, pad_sequences
from promptlab.core.devices import autocast
from promptlab.models.base import PretrainedModel
from promptlab.models.masked import MaskedLM


class ClassifierModule(nn.Module):
    """Maps a collated batch to class logits and to a loss, with tensor operations only.

    A classifier saves the parameters of `backbone` that require a gradient, and the rest of the `state_dict`.

    Args:
        backbone: The pretrained model.
    """

    def __init__(self, backbone: PretrainedModel) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, batch: Batch) -> Tensor:
        """Return the logits [batch, classes].

        Args:
            batch: `input_ids` and `attention_mask` [batch, length], and what else the collator makes.
        """
        raise NotImplementedError

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the batch's part of the step's mean cross-entropy.

        Args:
            batch: The inputs of `forward`, with `labels` and `loss_weight` [batch]. A step's weights sum to 1.
        """
        losses = F.cross_entropy(self(batch).float(), batch["labels"], reduction="none")
        return (losses * batch["loss_weight"]).sum()


class SequenceModel(ClassifierModule):
    """RoBERTa's classification head on the first token's hidden state.

    Args:
        backbone: The masked language model.
        class_count: The number of classes.
    """

    backbone: MaskedLM

    def __init__(self, backbone: MaskedLM, class_count: int) -> None:
        super().__init__(backbone)
        size = backbone.hidden_size
        self.head = nn.Sequential(
            nn.Dropout(0.1), nn.Linear(size, size), nn.Tanh(), nn.Dropout(0.1), nn.Linear(size, class_count)
        )

    def forward(self, batch: Batch) -> Tensor:
        """Return the logits [batch, classes].

        Args:
            batch: `input_ids`, `attention_mask` and `token_type_ids` [batch, length].
        """
        output = self.backbone(
            self.backbone.embed(batch["input_ids"]),
            batch["attention_mask"],
            torch.zeros_like(batch["input_ids"][:, 0]),
            token_type_ids=batch["token_type_ids"],
            apply_lm_head=False,
        )
        return self.head(output.hidden_state)


class ClozeModel(ClassifierModule):
    """A class's logit is its label word's logit at [MASK]. A word of several tokens gets their mean.

    A batch has `input_ids`, `attention_mask` and `text_mask` [batch, length], `mask_index` [batch], and
    `prompt_indices` [batch, k], the positions of the template's k tokens.

    Args:
        backbone: The masked language model.
        label_ids: The verbalizer: the token ids of each class's label word.
        template_ids: The ids of the template's k tokens.
    """

    backbone: MaskedLM
    label_ids: Tensor
    label_weights: Tensor
    template_ids: Tensor

    def __init__(self, backbone: MaskedLM, label_ids: Sequence[list[int]], template_ids: Sequence[int]) -> None:
        super().__init__(backbone)
        padded_ids = pad_sequences(label_ids, -1).to(backbone.device)
        is_token = padded_ids >= 0
        self.register_buffer("label_ids", padded_ids.clamp(min=0), persistent=False)
        self.register_buffer("label_weights", is_token / is_token.sum(1, keepdim=True), persistent=False)
        self.register_buffer("template_ids", padded_ids.new_tensor(template_ids), persistent=False)
        self.probe: Probe | None = None

    def embed_inputs(self, batch: Batch) -> Tensor:
        """Return the backbone's `inputs_embeds` [batch, length, hidden].

        Args:
            batch: The collated inputs.
        """
        return self.backbone.embed(batch["input_ids"])

    def embed_labels(self) -> Tensor:
        """Return each label word's output embedding [classes, hidden]."""
        return (self.backbone.get_output_embeddings(self.label_ids) * self.label_weights[..., None]).sum(1)

    def forward(self, batch: Batch) -> Tensor:
        """Return the logits [batch, classes]. In prediction, a probe adds its own.

        Args:
            batch: The collated inputs.
        """
        output = self.backbone(self.embed_inputs(batch), batch["attention_mask"], batch["mask_index"])
        with autocast(self.backbone.device, torch.float32):  # logits are large, and two classes may differ by little
            bias = (self.backbone.output_bias[self.label_ids] * self.label_weights).sum(1)
            logits = F.linear(output.hidden_state.float(), self.embed_labels(), bias)
            if self.probe is None or self.training:
                return logits
            return logits + self.probe(compute_masked_mean(output.middle_states, batch["text_mask"]))


def insert_prompts(inputs_embeds: Tensor, prompt_indices: Tensor, prompts: Tensor) -> Tensor:
    """Return `inputs_embeds` with the embeddings at `prompt_indices` replaced by `prompts`.

    Args:
        inputs_embeds: [batch, length, hidden].
        prompt_indices: [batch, k].
        prompts: [batch, k, hidden], or [k, hidden] for the same prompt in every sequence.
    """
    index = prompt_indices[..., None].expand(-1, -1, inputs_embeds.shape[2])
    return inputs_embeds.scatter(1, index, prompts.to(inputs_embeds.dtype).expand(index.shape))


def compute_masked_mean(states: Tensor, mask: Tensor) -> Tensor:
    """Return each sequence's mean state [batch, hidden] in float32.

    Args:
        states: [batch, length, hidden].
        mask: [batch, length], True at the positions to average.
    """
    return (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
