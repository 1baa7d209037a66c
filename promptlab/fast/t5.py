"""The forward passes of T5's encoder and decoder."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import PreTrainedModel
from transformers.models.t5.modeling_t5 import T5Attention

from promptlab.fast.attention import KERNELS, compute_attention, mask_scores
from promptlab.fast.kv_cache import KVCache
from promptlab.fast.packing import TokenLayout

MAX_UNPROJECTED_QUERIES = 32  # with more decoder tokens, projecting the encoder's states takes less arithmetic

KeysAndValues = Sequence[Tensor]  # two tensors of [batch, length, hidden]


def is_supported(model: PreTrainedModel) -> bool:
    """Return whether this module can run the model. In float16, transformers clamps T5's activations.

    Args:
        model: Any transformers model.
    """
    return model.config.model_type in ("t5", "mt5") and model.dtype != torch.float16


@sdpa_kernel(KERNELS)
def encode(encoder: PreTrainedModel, inputs_embeds: Tensor, attention_mask: Tensor) -> Tensor:
    """Return the encoder's last hidden states, [batch, length, hidden].

    Args:
        encoder: T5's encoder.
        inputs_embeds: [batch, length, hidden].
        attention_mask: [batch, length], boolean and right-padded.
    """
    layout = TokenLayout(attention_mask)
    bias = mask_scores(compute_position_bias(encoder, inputs_embeds.shape[1]), attention_mask[:, None, None])
    hidden = encoder.dropout(layout.flatten(inputs_embeds))
    for block in encoder.block:
        self_attention, feed_forward = block.layer
        attention = self_attention.SelfAttention
        x = self_attention.layer_norm(hidden)
        query, key, value = (layout.unflatten(project(x)) for project in (attention.q, attention.k, attention.v))
        bias = bias.to(query.dtype)
        x = layout.flatten(_attend(attention, query, key, value, bias))
        hidden = feed_forward(hidden + self_attention.dropout(attention.o(x)))
    return layout.unflatten(encoder.dropout(encoder.final_layer_norm(hidden)))


def compute_position_bias(stack: PreTrainedModel, length: int) -> Tensor:
    """Return the relative position bias, [1, heads, length, length]. A decoder's is −∞ for later positions.

    Args:
        stack: T5's encoder or decoder.
        length: The number of positions.
    """
    bias = stack.block[0].layer[0].SelfAttention.compute_bias(length, length).contiguous()
    return mask_scores(bias, torch.ones_like(bias[0, 0], dtype=torch.bool).tril()) if stack.is_decoder else bias


def project_encoder_states(decoder: PreTrainedModel, encoder_states: Tensor) -> list[KeysAndValues]:
    """Return each layer's keys and values for cross-attention.

    Args:
        decoder: T5's decoder.
        encoder_states: [batch, length, hidden].
    """
    layers = [block.layer[1].EncDecAttention for block in decoder.block]
    return [(attention.k(encoder_states), attention.v(encoder_states)) for attention in layers]


@sdpa_kernel(KERNELS)
def decode(
    decoder: PreTrainedModel,
    input_ids: Tensor,
    position_bias: Tensor,
    encoder_states: Tensor,
    encoder_mask: Tensor,
    cross_states: Sequence[KeysAndValues] = (),
    update_cache: Callable[[int, Tensor, Tensor], KeysAndValues] | None = None,
) -> Tensor:
    """Return the decoder's last hidden states, [batch · n, tokens, hidden].

    Args:
        decoder: T5's decoder.
        input_ids: [batch · n, tokens], with n sequences for each encoder input.
        position_bias: Broadcastable to [batch · n, heads, tokens, keys].
        encoder_states: [batch, length, hidden].
        encoder_mask: [batch, length].
        cross_states: From `project_encoder_states`. Without them, the queries are projected instead.
        update_cache: Given a layer's index and its new keys and values, returns all that are attended to.
    """
    hidden = decoder.dropout(decoder.embed_tokens(input_ids))
    encoder_bias = mask_scores(encoder_states.new_zeros(()), encoder_mask[:, None])
    for layer_index, block in enumerate(decoder.block):
        self_attention, cross_attention, feed_forward = block.layer
        attention = self_attention.SelfAttention
        x = self_attention.layer_norm(hidden)
        query, key, value = (project(x) for project in (attention.q, attention.k, attention.v))
        if update_cache:
            key, value = update_cache(layer_index, key, value)
        hidden = hidden + self_attention.dropout(attention.o(_attend(attention, query, key, value, position_bias)))

        attention = cross_attention.EncDecAttention
        query = attention.q(cross_attention.layer_norm(hidden)).view(len(encoder_states), -1, attention.inner_dim)
        encoder_states = encoder_states.to(query.dtype)
        encoder_bias = encoder_bias.to(query.dtype)
        if cross_states:
            key, value = cross_states[layer_index]
            x = _attend(attention, query, key, value, encoder_bias[:, None])
        else:
            x = _attend_unprojected(attention, query, encoder_states, encoder_bias)
        hidden = feed_forward(hidden + cross_attention.dropout(attention.o(x).view(hidden.shape)))
    return decoder.dropout(decoder.final_layer_norm(hidden))


class T5Decoder:
    """The `fast.decoding.Decoder` for T5, with a slot for each request.

    Args:
        decoder: T5's decoder.
        compute_logits: The output layer.
        encoder_states: [requests, length, hidden].
        encoder_mask: [requests, length].
        max_new_tokens: The most tokens to generate for a request.
    """

    supports_cuda_graphs = True

    def __init__(
        self,
        decoder: PreTrainedModel,
        compute_logits: Callable[[Tensor], Tensor],
        encoder_states: Tensor,
        encoder_mask: Tensor,
        max_new_tokens: int,
    ) -> None:
        self.decoder = decoder
        self.compute_logits = compute_logits
        self.slot_count = len(encoder_states)
        device_type = encoder_states.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        self.encoder_states = encoder_states.to(dtype or encoder_states.dtype, copy=True)  # `move` reorders these
        self.encoder_mask = encoder_mask.clone()
        # Keys and values for every layer would fill a GPU. On a CPU they repay their cost in a long text.
        projects_states = encoder_states.is_cpu and max_new_tokens > MAX_UNPROJECTED_QUERIES
        self.cross_states = project_encoder_states(decoder, encoder_states) if projects_states else []
        inner_size = decoder.config.num_heads * decoder.config.d_kv
        self.cache = KVCache(self.encoder_states, len(decoder.block), self.slot_count, 1, max_new_tokens, inner_size)
        self.position_bias = compute_position_bias(decoder, self.cache.max_length)[0].to(self.encoder_states.dtype)
        self.reserve = self.cache.reserve

    def prefill(self, first_slot: int, indices: Sequence[int]) -> Tensor:
        """Return the logits after the start token.

        Args:
            first_slot: 0, as all requests start together.
            indices: The requests.
        """
        start_ids = self.cache.lengths.new_full((len(indices), 1), self.decoder.config.decoder_start_token_id)
        return self.step(start_ids, self.reserve(1))

    def step(self, input_ids: Tensor, width: int) -> Tensor:
        """Append tokens to the first slots, and return the next logits.

        Args:
            input_ids: [batch, tokens].
            width: From `reserve`.
        """
        batch_size = len(input_ids)
        positions = self.cache.advance(batch_size, input_ids.shape[1])

        def update_cache(layer_index: int, key: Tensor, value: Tensor) -> KeysAndValues:
            return self.cache.update(layer_index, positions, key[:, :, None], value[:, :, None], width)[
                :, :, 0
            ].unbind()

        hidden = decode(
            self.decoder,
            input_ids,
            self.position_bias[:, positions, :width].transpose(0, 1).contiguous(),
            self.encoder_states[:batch_size],
            self.encoder_mask[:batch_size],
            [(key[:batch_size], value[:batch_size]) for key, value in self.cross_states],
            update_cache,
        )
        return self.compute_logits(hidden[:, -1])

    def move(self, sources: Tensor, targets: Tensor) -> None:
        """Move sequences to other slots.

        Args:
            sources: The slots to read.
            targets: The slots to overwrite.
        """
        self.cache.move(sources, targets)
        for tensor in (self.encoder_states, self.encoder_mask, *(t for layer in self.cross_states for t in layer)):
            tensor[targets] = tensor[sources]


def _attend_unprojected(attention: T5Attention, query: Tensor, states: Tensor, bias: Tensor) -> Tensor:
    """Cross-attention in the other order, so that only the few queries q are projected, never the many states S.

    q·(S Wₖᵀ)ᵀ = (q Wₖ)·Sᵀ, and a·(S Wᵥᵀ) = (a·S) Wᵥᵀ. So no layer caches keys and values of its own.
    """
    batch_size, _, hidden_size = states.shape
    head_count = attention.n_heads
    key_weight, value_weight = (layer.weight.view(head_count, -1, hidden_size) for layer in (attention.k, attention.v))
    query = torch.einsum("bthd,hds->bths", query.unflatten(2, (head_count, -1)), key_weight)
    scores = torch.baddbmm(bias, query.reshape(batch_size, -1, hidden_size), states.mT)
    weights = F.dropout(scores.softmax(-1), attention.dropout, attention.training)
    mixed = (weights @ states).view(batch_size, -1, head_count, hidden_size)
    return torch.einsum("bths,hds->bthd", mixed, value_weight).flatten(2)


def _attend(attention: T5Attention, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    return compute_attention(query, key, value, bias, attention.n_heads, attention.dropout * attention.training)
