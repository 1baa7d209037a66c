"""The wrapper of masked language models."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from promptlab.core.devices import Device
from promptlab.fast import bert
from promptlab.models.base import PretrainedModel


class MaskedOutput(NamedTuple):
    """The hidden states that classifiers read.

    Args:
        hidden_state: [batch, hidden], in the last layer at the requested position.
        middle_states: [batch, length, hidden], two thirds of the way up, without a gradient.
    """

    hidden_state: Tensor
    middle_states: Tensor


class MaskedLM(PretrainedModel):
    """A masked language model in float32, read at one position. BERT, RoBERTa and XLM-R take the optimized path.

    Every weight is trainable, but of the embedding table only the rows that training will meet, as `embedding_deltas`.
    The other rows would get no gradient, so this equals training the whole table at a fraction of the cost.

    Args:
        name: A hub name or a directory.
        device: The device. The default is the best available.
        revision: The revision that a saved object was trained on.
        allow_missing_weights: Accept a checkpoint without a language modelling head.
    """

    auto_class = transformers.AutoModelForMaskedLM

    def __init__(
        self,
        name: str | Path,
        device: Device = None,
        *,
        revision: str | None = None,
        allow_missing_weights: bool = False,
    ) -> None:
        super().__init__(name, device, "float32", revision=revision, allow_missing_weights=allow_missing_weights)
        self.supports_cuda_graphs = self.is_optimized = bert.is_supported(self.model)
        self.hidden_size: int = self.model.config.hidden_size
        self.has_segment_embeddings = getattr(self.model.config, "type_vocab_size", 0) >= 2
        self.max_length = min(self.tokenizer.model_max_length, self.max_length - 2)  # RoBERTa's positions start at 2
        self.embedding_table: Tensor = self.model.get_input_embeddings().weight.detach()
        output_layer = self.model.get_output_embeddings()
        self.output_weight: Tensor = output_layer.weight.detach()
        has_bias = output_layer.bias is not None
        self.output_bias: Tensor = (
            output_layer.bias.detach() if has_bias else torch.zeros_like(self.output_weight[:, 0])
        )
        self.is_tied = output_layer.weight is self.model.get_input_embeddings().weight
        # Without its output layer, the model stops short of scoring the whole vocabulary.
        output_path = next(path for path, module in self.model.named_modules() if module is output_layer)
        self.model.set_submodule(output_path, nn.Identity())
        self.set_trainable_tokens([])

    def set_trainable_tokens(self, token_ids: Iterable[int]) -> None:
        """Make these tokens' embeddings trainable, and every weight that is not a table over the vocabulary.

        Args:
            token_ids: The tokens that training will meet.
        """
        vocabulary_size, embedding_size = self.embedding_table.shape
        for parameter in self.model.parameters():
            parameter.requires_grad_(len(parameter) != vocabulary_size)
        self.model.get_input_embeddings().requires_grad_(False)
        distinct_ids = sorted(set(token_ids))
        self.delta_indices = torch.zeros(vocabulary_size, dtype=torch.long, device=self.device)  # 0: never changed
        self.delta_indices[distinct_ids] = torch.arange(1, len(distinct_ids) + 1, device=self.device)
        self.embedding_deltas = nn.Parameter(self.embedding_table.new_zeros(len(distinct_ids) + 1, embedding_size))

    def embed(self, input_ids: Tensor) -> Tensor:
        """Return `inputs_embeds`, [..., hidden].

        Args:
            input_ids: Token ids of any shape.
        """
        return self.model.get_input_embeddings()(input_ids) + self._get_deltas(input_ids)

    def get_output_embeddings(self, token_ids: Tensor) -> Tensor:
        """Return [..., hidden]. A token's logit is this times `forward`'s hidden state, plus its `output_bias`.

        Args:
            token_ids: Token ids of any shape.
        """
        if not self.is_tied:
            return self.output_weight[token_ids]
        # Read through the parameter, so that an exported graph holds the table once.
        return self.model.get_input_embeddings().weight[token_ids] + self._get_deltas(token_ids)

    def forward(
        self,
        inputs_embeds: Tensor,
        attention_mask: Tensor,
        output_index: Tensor,
        *,
        token_type_ids: Tensor | None = None,
        apply_lm_head: bool = True,
    ) -> MaskedOutput:
        """Return the hidden state at one position of each sequence.

        Args:
            inputs_embeds: [batch, length, hidden].
            attention_mask: [batch, length], boolean and right-padded.
            output_index: [batch], the position to read.
            token_type_ids: [batch, length]. A model without segment embeddings ignores them.
            apply_lm_head: Pass the state through the hidden layer of the language modelling head.
        """
        config = self.model.config
        middle_layer = 2 * config.num_hidden_layers // 3
        if not self.has_segment_embeddings:
            token_type_ids = None
        if self.is_optimized and not torch.compiler.is_exporting():  # its shapes depend on the mask's values
            state, middle_states = bert.compute_hidden_state(
                self.model.base_model, inputs_embeds, attention_mask, output_index, token_type_ids, middle_layer
            )
            lm_head = getattr(self.model, bert.LM_HEADS[config.model_type])
            return MaskedOutput(lm_head(state) if apply_lm_head else state, middle_states)
        model = self.model if apply_lm_head else self.model.base_model
        segments = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        output = model(
            inputs_embeds=inputs_embeds, attention_mask=attention_mask.long(), output_hidden_states=True, **segments
        )
        state = output[0].gather(1, output_index[:, None, None].expand(-1, 1, output[0].shape[2]))[:, 0]
        return MaskedOutput(state, output.hidden_states[middle_layer].detach())

    def _get_deltas(self, token_ids: Tensor) -> Tensor:
        return F.embedding(self.delta_indices[token_ids], self.embedding_deltas, padding_idx=0)
