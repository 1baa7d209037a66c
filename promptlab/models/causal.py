"""The wrapper of causal language models."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from promptlab.core import devices
from promptlab.core.batching import IGNORE_INDEX, collate_sequences, get_batch_limits, move_batch
from promptlab.fast import decoding, layers, llama
from promptlab.fast.cpu import matmul
from promptlab.fast.cross_entropy import compute_chunked_cross_entropy, compute_chunked_kl_divergence
from promptlab.fast.llama import Adapter
from promptlab.fast.packing import PackedBatch, pack_padded, pack_shared_prefixes
from promptlab.models.base import TextModel


class CausalLM(TextModel):
    """A decoder-only model. Llama, Mistral, Qwen2 and Qwen3 take the optimized path.

    Args:
        name: A hub name or a directory.
        device: The device. The default is the best available.
        dtype: The weights' dtype. The default depends on the device.
        revision: The revision that a saved object was trained on.
    """

    auto_class = transformers.AutoModelForCausalLM
    is_encoder_decoder = False

    def __init__(
        self, name: str | Path, device: devices.Device = None, dtype: str | None = None, *, revision: str | None = None
    ) -> None:
        super().__init__(name, device, dtype, revision=revision)
        self.supports_cuda_graphs = self.is_optimized = llama.is_supported(self.model)
        layers.replace_layers(self.model)
        if self.is_optimized:
            matmul.store_column_major(self.model.model.layers)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        adapters: Sequence[Adapter] = (),
        strengths: Tensor | None = None,
    ) -> Tensor:
        """Return the logits, [batch, length, vocabulary], by transformers' own call.

        Args:
            input_ids: [batch, length].
            attention_mask: [batch, length].
            adapters: The adapters to apply.
            strengths: [batch, adapters].
        """
        with self._apply_adapters(adapters, strengths):
            return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits

    def compute_cross_entropy(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        labels: Tensor,
        adapters: Sequence[Adapter] = (),
        strengths: Tensor | None = None,
    ) -> Tensor:
        """Return the cross-entropy of `forward`'s logits, summed over the labels. The output layer gets no gradient.

        Args:
            input_ids: [batch, length], right-padded.
            attention_mask: [batch, length], boolean.
            labels: [batch, length]: the token that follows each position, or IGNORE_INDEX.
            adapters: The adapters to apply.
            strengths: [batch, adapters].
        """
        if not self.is_optimized:
            logits = self(input_ids, attention_mask, adapters, strengths)
            is_counted = labels != IGNORE_INDEX
            return F.cross_entropy(logits[is_counted].float(), labels[is_counted], reduction="sum")
        strengths = labels.new_zeros(len(labels), 0) if strengths is None else strengths
        states = self._compute_label_states(input_ids, attention_mask, labels, adapters, strengths)
        return compute_chunked_cross_entropy(states, self.model.lm_head, self._select_labelled(labels, labels))

    def compute_kl_divergence(
        self,
        teacher_input_ids: Tensor,
        teacher_attention_mask: Tensor,
        input_ids: Tensor,
        attention_mask: Tensor,
        labels: Tensor,
        adapters: Sequence[Adapter],
        strengths: Tensor,
    ) -> Tensor:
        """Return KL(teacher ‖ student) of the next token, summed over the labelled positions.

        Args:
            teacher_input_ids: [batch, teacher_length], right-padded. The teacher is the model with no adapter.
            teacher_attention_mask: [batch, teacher_length], boolean.
            input_ids: [batch, length], right-padded. Each sequence is aligned with the teacher's at its last token.
            attention_mask: [batch, length], boolean.
            labels: [batch, length], IGNORE_INDEX where there is no loss.
            adapters: The student's adapters.
            strengths: [batch, adapters].
        """
        teacher_lengths = teacher_attention_mask.sum(1, keepdim=True)
        offsets = teacher_lengths - attention_mask.sum(1, keepdim=True)
        positions = torch.arange(labels.shape[1], device=labels.device) + offsets
        positions = positions.clamp(min=0).minimum(teacher_lengths - 1)  # the teacher's, for each of the student's
        is_counted = labels != IGNORE_INDEX
        if not self.is_optimized:  # transformers returns all the logits, so it gets one sequence at a time
            losses = []
            for i in range(len(labels)):
                teacher_logits = self(teacher_input_ids[i, None], teacher_attention_mask[i, None])[0, positions[i]]
                logits = self(input_ids[i, None], attention_mask[i, None], adapters, strengths[i, None])[0]
                losses.append(compute_chunked_kl_divergence(logits, teacher_logits, None, is_counted[i]))
            return torch.stack(losses).sum()
        no_strengths = strengths[:, :0]
        teacher_batch = self._pack(teacher_input_ids, teacher_attention_mask, no_strengths)
        output_indices = self._select_labelled(teacher_batch.token_indices.gather(1, positions), labels)
        teacher_states = llama.Llama(self.model).compute_packed_states(teacher_batch, no_strengths, output_indices)
        states = self._compute_label_states(input_ids, attention_mask, labels, adapters, strengths)
        is_counted = self._select_labelled(is_counted, labels)
        return compute_chunked_kl_divergence(states, teacher_states, self.model.lm_head, is_counted)

    def get_linear_shapes(self) -> dict[str, tuple[int, int]]:
        """Return (out_features, in_features) of every layer that an adapter can change, by its path."""
        return {
            path: (layer.nf, layer.nx) if isinstance(layer, Conv1D) else (layer.out_features, layer.in_features)
            for path, layer in self.model.named_modules()
            if isinstance(layer, nn.Linear | Conv1D) and layer is not self.model.get_output_embeddings()
        }

    def generate(
        self,
        prompts: Sequence[list[int]],
        sampler: decoding.Sampler,
        batch_size: int,
        adapters: Sequence[Adapter],
        strengths: Sequence[tuple[float, ...]],
    ) -> Iterator[list[int]]:
        """Generate into the sampler, and yield the indices of the requests that finish.

        Args:
            prompts: Each request's token ids.
            sampler: Chooses and stores the tokens.
            batch_size: The most sequences at once. There are fewer if their cache would not fit in memory.
            adapters: The adapters to apply.
            strengths: Each request's strength for each adapter.
        """
        max_length = max(map(len, prompts)) + sampler.max_new_tokens
        batch_size = max(1, min(batch_size, len(prompts), self._count_cacheable_tokens() // max_length))
        if self.is_optimized:
            decoder = llama.LlamaDecoder(self.model, adapters, prompts, strengths, max_length, batch_size)
            yield from decoding.decode(decoder, sampler, dict(enumerate(map(len, prompts))))
            return
        for start in range(0, len(prompts), batch_size):
            batch = slice(start, start + batch_size)
            indices = list(range(len(prompts))[batch])
            with self._apply_adapters(adapters, torch.tensor(strengths[batch], device=self.device)):
                self._generate_by_reference(prompts[batch], sampler, torch.tensor(indices, device=self.device))
            yield indices

    def _count_cacheable_tokens(self) -> int:
        """An estimate for a model whose layers differ, where reading `config.head_dim` would raise."""
        config = self.model.config.get_text_config()
        head_count = getattr(config, "num_attention_heads", 1)
        head_size = vars(config).get("head_dim") or config.hidden_size // head_count
        key_size = (vars(config).get("num_key_value_heads") or head_count) * head_size
        token_bytes = 2 * config.num_hidden_layers * key_size * self.dtype.itemsize
        return get_batch_limits(self.device).cache_bytes // token_bytes

    def _generate_by_reference(self, prompts: Sequence[list[int]], sampler: decoding.Sampler, indices: Tensor) -> None:
        """`model.generate` runs the model, and is made to pick the sampler's tokens."""
        reversed_batch = move_batch(collate_sequences([prompt[::-1] for prompt in prompts]), self.device)
        left_padded = {name: tensor.flip(1).long() for name, tensor in reversed_batch.items()}

        def select_token(_: Tensor, logits: Tensor) -> Tensor:
            return torch.zeros_like(logits).scatter_(1, sampler.sample_next_token(logits, indices)[:, None], 1.0)

        def is_finished(*_: object, **__: object) -> Tensor:
            return sampler.finished[indices]

        # Any field left unset would be inherited from the checkpoint's own settings, so those are put aside.
        checkpoint_config = self.model.generation_config
        self.model.generation_config = transformers.GenerationConfig(
            max_new_tokens=sampler.max_new_tokens, do_sample=False
        )
        try:
            self.model.generate(**left_padded, logits_processor=[select_token], stopping_criteria=[is_finished])
        finally:
            self.model.generation_config = checkpoint_config

    @contextlib.contextmanager
    def _apply_adapters(self, adapters: Sequence[Adapter], strengths: Tensor | None) -> Iterator[None]:
        """Inside the block, sequence i of transformers' own call has adapter j at strengths[i, j]."""

        def add_update(
            compute_update: Callable[[Tensor, Tensor], Tensor],
            strength: Tensor,
            _: object,
            inputs: tuple,
            output: Tensor,
        ) -> Tensor:
            x = inputs[0].reshape(len(strength), -1, inputs[0].shape[-1])
            return output + compute_update(x, strength[:, None, None]).view_as(output)

        with contextlib.ExitStack() as hooks:
            for adapter, strength in zip(adapters, () if strengths is None else strengths.T):
                for path, compute_update in adapter.items():
                    hook = partial(add_update, compute_update, strength)
                    hooks.enter_context(self.model.get_submodule(path).register_forward_hook(hook))
            yield

    def _pack(self, input_ids: Tensor, attention_mask: Tensor, strengths: Tensor) -> PackedBatch:
        if devices.uses_static_shapes(self.device):
            return pack_padded(input_ids)
        sequences = [ids[:length] for ids, length in zip(input_ids.tolist(), attention_mask.sum(1).tolist())]
        return pack_shared_prefixes(sequences, list(map(tuple, strengths.tolist())), self.device)

    def _select_labelled(self, values: Tensor, labels: Tensor) -> Tensor:
        """Flatten [batch, length]. Without static shapes, only the positions that have a label are kept."""
        return values.flatten() if devices.uses_static_shapes(self.device) else values[labels != IGNORE_INDEX]

    def _compute_label_states(
        self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor, adapters: Sequence[Adapter], strengths: Tensor
    ) -> Tensor:
        """Return the output layer's input, [tokens, hidden], at the positions that `_select_labelled` keeps."""
        batch = self._pack(input_ids, attention_mask, strengths)
        output_indices = None
        if not devices.uses_static_shapes(self.device):
            output_indices = batch.token_indices[labels[:, : batch.token_indices.shape[1]] != IGNORE_INDEX]
        return llama.Llama(self.model, adapters).compute_packed_states(batch, strengths, output_indices)

    def _compute_target_logits(self, inputs: Tensor, attention_mask: Tensor, prefix_ids: Tensor) -> Tensor:
        _, target_count, prefix_length = prefix_ids.shape
        prefix_ids = prefix_ids.flatten(0, 1)
        if self.is_optimized and inputs.ndim == 2:
            if not (torch.is_grad_enabled() and devices.uses_static_shapes(self.device)):
                return self._compute_packed_logits(inputs, attention_mask, prefix_ids)
            inputs = self.embed(inputs)  # packing reads the ids on the host, which a captured step cannot
        has_ids = inputs.ndim == 2
        order = attention_mask.int().argsort(dim=1, stable=True)  # left padding, so that a target follows its input
        inputs = inputs.take_along_dim(order if has_ids else order[..., None], 1)
        input_name = "input_ids" if has_ids else "inputs_embeds"
        input_length = inputs.shape[1]
        mask = attention_mask.take_along_dim(order, 1).repeat_interleave(target_count, 0)
        mask = F.pad(mask, (0, prefix_length), value=True).long()
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        if target_count == 1 or not self.is_optimized:  # a hybrid model's cache cannot be repeated
            prefix = prefix_ids if has_ids else self.embed(prefix_ids)
            joined = {input_name: torch.cat([inputs.repeat_interleave(target_count, 0), prefix], 1)}
            kept_count = prefix_length + 1
            options = {"attention_mask": mask, "position_ids": positions, "logits_to_keep": kept_count}
            return self.model(**joined, **options, use_cache=False).logits[:, -kept_count:]
        # The input is computed once, and each target continues from a copy of its cache.
        input_slice = (slice(None, None, target_count), slice(input_length))
        options = {"attention_mask": mask[input_slice], "position_ids": positions[input_slice], "logits_to_keep": 1}
        output = self.model(inputs_embeds=inputs, use_cache=True, **options)
        first_logits = output.logits.repeat_interleave(target_count, 0)
        if not prefix_length:
            return first_logits
        cache_name = get_cache_name(self.model)
        output[cache_name].batch_repeat_interleave(target_count)
        options = {"attention_mask": mask, "position_ids": positions[:, input_length:], cache_name: output[cache_name]}
        return torch.cat([first_logits, self.model(input_ids=prefix_ids, use_cache=True, **options).logits], 1)

    def _compute_packed_logits(self, input_ids: Tensor, attention_mask: Tensor, prefix_ids: Tensor) -> Tensor:
        """What the sequences share, such as few-shot examples, is computed once."""
        target_count = len(prefix_ids) // len(input_ids)
        lengths = attention_mask.sum(1).repeat_interleave(target_count)
        inputs = zip(input_ids.repeat_interleave(target_count, 0).tolist(), lengths.tolist(), prefix_ids.tolist())
        sequences = [ids[:length] + prefix for ids, length, prefix in inputs]
        batch = pack_shared_prefixes(sequences, [0] * len(sequences), self.device)
        positions = lengths[:, None] - 1 + torch.arange(prefix_ids.shape[1] + 1, device=self.device)
        output_indices = batch.token_indices.gather(1, positions).flatten()
        states = llama.Llama(self.model).compute_packed_states(
            batch, lengths.new_zeros(len(lengths), 0), output_indices
        )
        return self.model.lm_head(states).unflatten(0, positions.shape)


def get_cache_name(model: transformers.PreTrainedModel) -> str:
    """Return the name of the KV cache in a model's arguments and outputs, which depends on transformers' version.

    Args:
        model: A model that generates text.
    """
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
