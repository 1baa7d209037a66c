"""The wrapper of sequence-to-sequence models."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from promptlab.core import devices
from promptlab.core.batching import collate_sequences, get_batch_limits, move_batch, split_by_token_count
from promptlab.fast import decoding, layers, t5
from promptlab.fast.llama import Adapter
from promptlab.models.base import TextModel
from promptlab.models.causal import get_cache_name

REFERENCE_CPU_TOKENS = 384  # enough for a CPU to multiply at full speed
PASSES_PER_BATCH = 8  # the inputs that are decoded together fill at most this many encoder passes


class EncoderOutput(NamedTuple):
    """The encoder's output.

    Args:
        hidden_states: [batch, length, hidden].
        attention_mask: [batch, length], boolean and right-padded.
    """

    hidden_states: Tensor
    attention_mask: Tensor

    def select(self, indices: Tensor | Sequence[int]) -> "EncoderOutput":
        """Return the output for some of the inputs.

        Args:
            indices: Their indices, which may repeat.
        """
        indices = torch.as_tensor(indices, device=self.hidden_states.device)
        return EncoderOutput(self.hidden_states[indices], self.attention_mask[indices])


class Seq2SeqLM(TextModel):
    """An encoder-decoder model. T5 and mT5 take the optimized path.

    Args:
        name: A hub name or a directory.
        device: The device. The default is the best available.
        dtype: The weights' dtype. The default depends on the device.
        revision: The revision that a saved object was trained on.
    """

    auto_class = transformers.AutoModelForSeq2SeqLM
    is_encoder_decoder = True

    def __init__(
        self, name: str | Path, device: devices.Device = None, dtype: str | None = None, *, revision: str | None = None
    ) -> None:
        super().__init__(name, device, dtype, revision=revision)
        self.supports_cuda_graphs = self.is_optimized = t5.is_supported(self.model)
        layers.replace_layers(self.model)
        self.max_encoder_tokens = get_batch_limits(self.device).prefill_tokens
        start_id = getattr(self.model.config, "decoder_start_token_id", None)
        self.decoder_start_id: int = self.model.generation_config.bos_token_id if start_id is None else start_id

    def encode(self, inputs: Tensor, attention_mask: Tensor) -> EncoderOutput:
        """Run the encoder. Without static shapes, inputs of similar length go together, to save padding.

        Args:
            inputs: `input_ids` [batch, length] or `inputs_embeds` [batch, length, hidden], right-padded.
            attention_mask: [batch, length], boolean.
        """
        batch_size, length = attention_mask.shape
        max_tokens = self.max_encoder_tokens
        if devices.uses_static_shapes(self.device):
            chunks = split_by_token_count([length] * batch_size, max_tokens)
            states = [self._run_encoder(inputs[chunk], attention_mask[chunk]) for chunk in chunks]
            return EncoderOutput(torch.cat(states), attention_mask)
        if inputs.is_cpu and not self.is_optimized:
            max_tokens = REFERENCE_CPU_TOKENS
        lengths, order = attention_mask.sum(1).cpu().sort(stable=True)
        states = []
        for chunk in split_by_token_count(lengths.tolist(), max_tokens):
            width = int(lengths[chunk][-1])
            hidden = self._run_encoder(inputs[order[chunk], :width], attention_mask[order[chunk], :width])
            states.append(F.pad(hidden, (0, 0, 0, length - width)))
        return EncoderOutput(torch.cat(states)[order.argsort()], attention_mask)

    def forward(self, encoder_output: EncoderOutput, decoder_input_ids: Tensor) -> Tensor:
        """Return the decoder's last hidden states, [batch · n, tokens, hidden].

        Args:
            encoder_output: From `encode`.
            decoder_input_ids: [batch · n, tokens], with n consecutive sequences for each input.
        """
        decoder = self.model.get_decoder()
        states, mask = encoder_output
        if self.is_optimized:
            has_many_queries = decoder_input_ids.numel() > t5.MAX_UNPROJECTED_QUERIES * len(states)
            cross_states = t5.project_encoder_states(decoder, states) if has_many_queries else []
            position_bias = t5.compute_position_bias(decoder, decoder_input_ids.shape[1])
            return t5.decode(decoder, decoder_input_ids, position_bias, states, mask, cross_states)
        states, mask = (x.repeat_interleave(len(decoder_input_ids) // len(states), 0) for x in encoder_output)
        return decoder(
            input_ids=decoder_input_ids,
            attention_mask=torch.ones_like(decoder_input_ids),
            encoder_hidden_states=states,
            encoder_attention_mask=mask,
            use_cache=False,
        )[0]

    compute_decoder_states = forward

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the logits, [..., vocabulary].

        Args:
            hidden_states: [..., hidden], from `forward`.
        """
        config = self.model.config
        if getattr(config, "scale_decoder_outputs", False):  # the first T5
            hidden_states = hidden_states * config.d_model**-0.5
        logits = self.model.get_output_embeddings()(hidden_states)
        if hasattr(self.model, "final_logits_bias"):  # BART and its relatives
            logits = logits + self.model.final_logits_bias[0]
        cap = getattr(self.model.get_decoder().config, "final_logit_softcapping", None)  # T5Gemma
        return cap * torch.tanh(logits / cap) if cap else logits

    def split_into_batches(self, prompts: Sequence[Sequence[int]], batch_size: int) -> Iterator[slice]:
        """Split consecutive prompts into the batches that are decoded together.

        Args:
            prompts: Each request's token ids.
            batch_size: The most sequences in a batch.
        """
        max_tokens = PASSES_PER_BATCH * self.max_encoder_tokens
        min_length = max_tokens // batch_size  # counting each prompt as at least this long enforces batch_size
        return split_by_token_count([max(len(prompt), min_length) for prompt in prompts], max_tokens)

    def generate(
        self,
        prompts: Sequence[list[int]],
        sampler: decoding.Sampler,
        batch_size: int,
        adapters: Sequence[Adapter] = (),
        strengths: Sequence[tuple[float, ...]] = (),
    ) -> Iterator[list[int]]:
        """Generate into the sampler, and yield the indices of the requests that finish.

        Args:
            prompts: Each request's token ids. Equal ones in a batch are encoded once.
            sampler: Chooses and stores the tokens.
            batch_size: The most sequences at once.
            adapters: Unused: only causal models take adapters.
            strengths: Unused.
        """
        for chunk in self.split_into_batches(prompts, batch_size):
            distinct = {prompt: i for i, prompt in enumerate(dict.fromkeys(map(tuple, prompts[chunk])))}
            batch = move_batch(collate_sequences(list(distinct)), self.device)
            with torch.no_grad():
                encoder_output = self.encode(batch["input_ids"], batch["attention_mask"])
            encoder_output = encoder_output.select([distinct[tuple(prompt)] for prompt in prompts[chunk]])
            yield from self.generate_encoded(encoder_output, sampler, chunk.start)

    @torch.no_grad()
    def generate_encoded(
        self, encoder_output: EncoderOutput, sampler: decoding.Sampler, first_index: int = 0
    ) -> Iterator[list[int]]:
        """Generate for inputs that are already encoded, and yield the indices of the requests that finish.

        Args:
            encoder_output: One row for each request.
            sampler: Chooses and stores the tokens.
            first_index: The sampler's index of the first request.
        """
        decoder: decoding.Decoder
        if self.is_optimized:
            decoder = t5.T5Decoder(self.model.decoder, self.compute_logits, *encoder_output, sampler.max_new_tokens)
        else:
            decoder = _ReferenceDecoder(self, encoder_output)
        indices = range(first_index, first_index + decoder.slot_count)
        yield from decoding.decode(decoder, sampler, dict.fromkeys(indices, 1))

    def _run_encoder(self, inputs: Tensor, attention_mask: Tensor) -> Tensor:
        encoder = self.model.get_encoder()
        if self.is_optimized:
            return t5.encode(encoder, self.embed(inputs) if inputs.ndim == 2 else inputs, attention_mask)
        if inputs.ndim == 2:
            return encoder(input_ids=inputs, attention_mask=attention_mask)[0]
        # Marian and Pegasus scale only the embeddings that they look up themselves.
        return encoder(inputs_embeds=inputs * getattr(encoder, "embed_scale", 1), attention_mask=attention_mask)[0]

    def _compute_target_logits(self, inputs: Tensor, attention_mask: Tensor, prefix_ids: Tensor) -> Tensor:
        decoder_input_ids = F.pad(prefix_ids.flatten(0, 1), (1, 0), value=self.decoder_start_id)
        return self.compute_logits(self(self.encode(inputs, attention_mask), decoder_input_ids))


class _ReferenceDecoder:
    """The `fast.decoding.Decoder` that calls transformers' own forward pass, with its growing cache."""

    supports_cuda_graphs = False

    def __init__(self, model: Seq2SeqLM, encoder_output: EncoderOutput) -> None:
        self.model = model
        self.encoder_output = encoder_output
        self.slot_count = len(encoder_output.hidden_states)
        self.cache_name = get_cache_name(model.model)
        self.cache: transformers.Cache | None = None
        self.cache_rows = torch.arange(self.slot_count, device=model.device)  # the cache's row for each slot
        self.is_reordered = False

    def prefill(self, first_slot: int, indices: Sequence[int]) -> Tensor:
        return self.step(self.cache_rows.new_full((len(indices), 1), self.model.decoder_start_id), 0)

    def reserve(self, length: int) -> int:
        return length

    def step(self, input_ids: Tensor, width: int) -> Tensor:
        batch_size = len(input_ids)
        if self.cache is not None and (self.is_reordered or batch_size < len(self.cache_rows)):
            self.cache.batch_select_indices(self.cache_rows[:batch_size])
            self.encoder_output = self.encoder_output.select(self.cache_rows[:batch_size])
            self.cache_rows = torch.arange(batch_size, device=input_ids.device)
            self.is_reordered = False
        output = self.model.model(
            encoder_outputs=transformers.modeling_outputs.BaseModelOutput(self.encoder_output.hidden_states),
            attention_mask=self.encoder_output.attention_mask,
            decoder_input_ids=input_ids,
            use_cache=True,
            **{self.cache_name: self.cache},
        )
        self.cache = output[self.cache_name]
        return output.logits[:, -1]

    def move(self, sources: Tensor, targets: Tensor) -> None:
        self.cache_rows[targets] = self.cache_rows[sources]
        self.is_reordered = True
