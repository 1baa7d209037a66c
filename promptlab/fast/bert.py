"""The forward pass of BERT and RoBERTa when one token of each sequence is read: the last layer computes only that."""

from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from transformers import PreTrainedModel

from promptlab.fast.attention import KERNELS, compute_attention, mask_scores
from promptlab.fast.cpu.matmul import apply_linear
from promptlab.fast.packing import TokenLayout

LM_HEADS = {"bert": "cls", "roberta": "lm_head", "xlm-roberta": "lm_head"}


def is_supported(model: PreTrainedModel) -> bool:
    """Return whether `compute_hidden_state` can run this model.

    Args:
        model: Any transformers model.
    """
    return model.config.model_type in LM_HEADS and not model.config.is_decoder


@sdpa_kernel(KERNELS)
def compute_hidden_state(
    backbone: PreTrainedModel,
    inputs_embeds: Tensor,
    attention_mask: Tensor,
    output_index: Tensor,
    token_type_ids: Tensor | None = None,
    middle_layer: int = 0,
) -> tuple[Tensor, Tensor]:
    """Return the last hidden state at `output_index` [batch, hidden], and `hidden_states[middle_layer]`, detached.

    Args:
        backbone: The model without its head.
        inputs_embeds: [batch, length, hidden].
        attention_mask: [batch, length], boolean and right-padded.
        output_index: [batch], the position to read.
        token_type_ids: [batch, length], or None for zeros.
        middle_layer: The index of the layer whose input is returned too.
    """
    layout = TokenLayout(attention_mask)
    head_count = backbone.config.num_attention_heads
    scale = (backbone.config.hidden_size / head_count) ** -0.5
    bias = mask_scores(inputs_embeds.new_zeros(()), attention_mask[:, None, None])

    def add_and_normalize(residual: Tensor, x: Tensor, block: nn.Module) -> Tensor:
        return block.LayerNorm(residual + block.dropout(apply_linear(x, block.dense)))  # type: ignore[operator, arg-type]

    hidden = layout.flatten(backbone.embeddings(inputs_embeds=inputs_embeds, token_type_ids=token_type_ids))
    for index, layer in enumerate(backbone.encoder.layer):
        if index == middle_layer:
            middle_states = layout.unflatten(hidden.detach())
        attention = layer.attention.self
        is_last = layer is backbone.encoder.layer[-1]
        key = layout.unflatten(apply_linear(hidden, attention.key))
        value = layout.unflatten(apply_linear(hidden, attention.value))
        if is_last:
            hidden = hidden.index_select(0, layout.starts + output_index)
        query = apply_linear(hidden, attention.query)
        query = query[:, None] if is_last else layout.unflatten(query)
        bias = bias.to(query.dtype)
        x = compute_attention(query, key, value, bias, head_count, attention.dropout.p * backbone.training, scale)
        hidden = add_and_normalize(hidden, x[:, 0] if is_last else layout.flatten(x), layer.attention.output)
        x = layer.intermediate.intermediate_act_fn(apply_linear(hidden, layer.intermediate.dense))
        hidden = add_and_normalize(hidden, x, layer.output)
    return hidden, middle_states
