"""The forward pass of Llama and its relatives, over a flat list of tokens with an adapter strength for each."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from transformers import PreTrainedModel

from promptlab.core.batching import get_batch_limits, split_by_token_count
from promptlab.fast.attention import KERNELS, mask_scores
from promptlab.fast.cpu.matmul import apply_linear
from promptlab.fast.kv_cache import KVCache
from promptlab.fast.packing import PackedBatch, pack_shared_prefixes

# By a linear layer's path: a function from its input and a strength to the update of its output.
Adapter = Mapping[str, Callable[[Tensor, Tensor], Tensor]]
# (layer index, query, key, value) -> attention output; each tensor is [tokens, heads, head_size]
Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def is_supported(model: PreTrainedModel) -> bool:
    """Return whether `Llama` can run this model.

    Args:
        model: Any transformers model.
    """
    config = model.config
    return (
        config.model_type in {"llama", "mistral", "qwen2", "qwen3"}
        and config.hidden_act == "silu"
        and config.rope_parameters["rope_type"] in {"default", "linear", "llama3", "yarn"}
        and not getattr(config, "sliding_window", None)
        and not getattr(config, "quantization_config", None)
    )


class Llama:
    """Runs a transformers model's own weights. Attention is passed in, since only it needs to know the sequences.

    Args:
        model: A supported causal model.
        adapters: The adapters to apply.
    """

    def __init__(self, model: PreTrainedModel, adapters: Sequence[Adapter] = ()) -> None:
        self.backbone = model.model
        self.head_size = self.backbone.layers[0].self_attn.head_dim
        self.updates: dict[nn.Module, list[tuple[int, Callable[[Tensor, Tensor], Tensor]]]] = {}
        for adapter_index, adapter in enumerate(adapters):
            for path, compute_update in adapter.items():
                self.updates.setdefault(model.get_submodule(path), []).append((adapter_index, compute_update))

    @sdpa_kernel(KERNELS)
    def compute_hidden_states(
        self,
        input_ids: Tensor,
        positions: Tensor,
        strengths: Tensor,
        attend: Attention,
        output_indices: Tensor | None = None,
    ) -> Tensor:
        """Return the output layer's input, [tokens, hidden].

        Args:
            input_ids: [tokens].
            positions: [tokens].
            strengths: [tokens, adapters].
            attend: Computes each layer's attention.
            output_indices: The tokens to return. The default is all.
        """

        def project(x: Tensor, layer: nn.Linear) -> Tensor:
            output = apply_linear(x, layer)
            for adapter_index, compute_update in self.updates.get(layer, ()):
                output = output + compute_update(x, strengths[:, adapter_index, None])
            return output

        def rotate(x: Tensor) -> Tensor:
            return torch.addcmul(x * cos, x.roll(half_size, -1), sin)

        hidden = self.backbone.embed_tokens(input_ids)
        half_size = self.head_size // 2
        cos, sin = (angle[0, :, None] for angle in self.backbone.rotary_emb(hidden, positions[None]))
        sin = torch.cat([-sin[..., :half_size], sin[..., half_size:]], -1)
        for layer_index, layer in enumerate(self.backbone.layers):
            attention = layer.self_attn
            x = _normalize(hidden, layer.input_layernorm)
            projections = (attention.q_proj, attention.k_proj, attention.v_proj)
            query, key, value = (project(x, linear).view(len(x), -1, self.head_size) for linear in projections)
            if hasattr(attention, "q_norm"):  # Qwen3
                query = _normalize(query, attention.q_norm)
                key = _normalize(key, attention.k_norm)
            x = attend(layer_index, rotate(query), rotate(key), value).flatten(1)
            if output_indices is not None and layer is self.backbone.layers[-1]:  # nothing reads the other tokens
                hidden, x, strengths = (tensor[output_indices] for tensor in (hidden, x, strengths))
            hidden = hidden + project(x, attention.o_proj)
            x = _normalize(hidden, layer.post_attention_layernorm)
            x = F.silu(project(x, layer.mlp.gate_proj)) * project(x, layer.mlp.up_proj)
            hidden = hidden + project(x, layer.mlp.down_proj)
        return _normalize(hidden, self.backbone.norm)

    def compute_packed_states(
        self,
        batch: PackedBatch,
        strengths: Tensor,
        output_indices: Tensor | None = None,
        store: Callable[[int, Tensor, Tensor], None] | None = None,
    ) -> Tensor:
        """Return `compute_hidden_states` for whole sequences.

        Args:
            batch: The sequences.
            strengths: [batch, adapters].
            output_indices: The tokens to return. The default is all.
            store: Called with each layer's index, keys and values, which are [batch, heads, length, head_size].
        """
        shape = batch.token_indices.shape
        has_padding = len(batch.input_ids) == shape.numel()  # or nothing to remove: the tokens are already in order
        padded_indices = batch.sequence_indices * shape[1] + batch.positions

        def pad(x: Tensor) -> Tensor:
            x = x if has_padding else x.index_select(0, batch.token_indices.flatten())
            return x.unflatten(0, shape).transpose(1, 2)

        def attend(layer_index: int, *states: Tensor) -> Tensor:
            query, key, value = map(pad, states)
            if store:
                store(layer_index, key, value)
            # The padding is on the right, where causal attention never looks.
            is_grouped = key.shape[1] != query.shape[1]
            output = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=is_grouped)
            output = output.transpose(1, 2).flatten(0, 1)
            return output if has_padding else output.index_select(0, padded_indices)

        token_strengths = strengths[batch.sequence_indices]
        return self.compute_hidden_states(batch.input_ids, batch.positions, token_strengths, attend, output_indices)


class LlamaDecoder:
    """The `fast.decoding.Decoder` for Llama and its relatives.

    Args:
        model: A supported causal model.
        adapters: The adapters to apply.
        prompts: Each request's token ids.
        strengths: Each request's strength for each adapter.
        max_length: The most tokens in a prompt and its completion.
        slot_count: The most sequences at once.
    """

    supports_cuda_graphs = True

    def __init__(
        self,
        model: PreTrainedModel,
        adapters: Sequence[Adapter],
        prompts: Sequence[list[int]],
        strengths: Sequence[tuple[float, ...]],
        max_length: int,
        slot_count: int,
    ) -> None:
        self.llama = Llama(model, adapters)
        self.lm_head = model.lm_head
        self.requests = list(zip(prompts, strengths))
        self.slot_count = slot_count
        shape = (slot_count, model.config.num_key_value_heads, max_length, self.llama.head_size)
        self.cache = KVCache(self.lm_head.weight, model.config.num_hidden_layers, *shape)
        self.strengths = torch.zeros(self.slot_count, len(adapters), device=model.device)
        self.reserve = self.cache.reserve

    def prefill(self, first_slot: int, indices: Sequence[int]) -> Tensor:
        """Cache the prompts, and return the logits of their first tokens. Equal neighbours are computed once.

        Args:
            first_slot: The first free slot.
            indices: The requests.
        """
        device = self.strengths.device
        runs = [(request, len(list(copies))) for request, copies in groupby(self.requests[i] for i in indices)]
        prompt_lengths = [len(prompt) for (prompt, _), _ in runs]
        self.reserve(max(prompt_lengths))
        slots = slice(first_slot, first_slot)
        last_states = []

        def store(layer_index: int, key: Tensor, value: Tensor) -> None:
            for cached, states in zip(self.cache.states[layer_index], (key, value)):
                cached[slots, :, : key.shape[2]] = states[run_indices]

        for chunk in split_by_token_count(prompt_lengths, get_batch_limits(device).prefill_tokens):
            prompts, strengths = zip(*(request for request, _ in runs[chunk]))
            run_indices = torch.tensor([i for i, (_, n) in enumerate(runs[chunk]) for _ in range(n)], device=device)
            slots = slice(slots.stop, slots.stop + len(run_indices))
            run_strengths = torch.tensor(strengths, device=device)
            self.strengths[slots] = run_strengths[run_indices]
            self.cache.lengths[slots] = torch.tensor(prompt_lengths[chunk], device=device)[run_indices]
            batch = pack_shared_prefixes(prompts, strengths, device)
            states = self.llama.compute_packed_states(batch, run_strengths, batch.token_indices[:, -1], store)
            last_states.append(states[run_indices])
        return apply_linear(torch.cat(last_states), self.lm_head)

    def step(self, input_ids: Tensor, width: int) -> Tensor:
        """Append one token to each of the first slots, and return the next logits.

        Args:
            input_ids: [batch, 1].
            width: From `reserve`.
        """
        batch_size = len(input_ids)
        positions = self.cache.advance(batch_size, 1)
        is_visible = torch.arange(width, device=positions.device) <= positions
        bias = mask_scores(self.cache.states.new_zeros(()), is_visible[:, None, None])

        def attend(layer_index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = self.cache.update(layer_index, positions, key[:, None], value[:, None], width)
            # The query heads that share a key head are passed as several queries, so the cache is read once.
            return F.scaled_dot_product_attention(query.unflatten(1, (key.shape[1], -1)), keys, values, bias)

        states = self.llama.compute_hidden_states(input_ids[:, 0], positions[:, 0], self.strengths[:batch_size], attend)
        return apply_linear(states, self.lm_head)

    def move(self, sources: Tensor, targets: Tensor) -> None:
        """Move sequences to other slots.

        Args:
            sources: The slots to read.
            targets: The slots to overwrite.
        """
        self.cache.move(sources, targets)
        self.strengths[targets] = self.strengths[sources]


def _normalize(x: Tensor, layer: nn.Module) -> Tensor:
    return F.rms_norm(x, layer.weight.shape, layer.weight, layer.variance_epsilon)  # type: ignore[arg-type]
