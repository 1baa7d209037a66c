"""What the model wrappers share. A wrapper alone chooses between the optimized path and transformers' own call."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from jinja2 import TemplateError
from torch import Tensor, nn

from promptlab.core.batching import IGNORE_INDEX
from promptlab.core.cache import compute_digest
from promptlab.core.devices import Device
from promptlab.core.errors import PromptlabError
from promptlab.fast import layers
from promptlab.fast.decoding import Sampler
from promptlab.fast.llama import Adapter
from promptlab.models.loading import load_pretrained, loaded_revisions, resolve_model_name
from promptlab.models.reasoning import REASONING_TAGS, find_open_tag
from promptlab.models.tokenization import tokenize

DEFAULT_MAX_LENGTH = 8192  # for a model with relative positions
TEMPLATE_DATE = datetime(2024, 7, 26)  # what a chat template prints for today, so that results do not change overnight
DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class PretrainedModel(nn.Module):
    """A frozen transformers model with its tokenizer.

    Args:
        name: A hub name or a directory.
        device: The device. The default is the best available.
        dtype: The weights' dtype. The default depends on the device.
        revision: The revision that a saved object was trained on.
        allow_missing_weights: Accept a checkpoint that lacks some weights, which are then random.
    """

    auto_class: ClassVar[type]
    supports_cuda_graphs = False

    def __init__(
        self,
        name: str | Path,
        device: Device = None,
        dtype: str | None = None,
        *,
        revision: str | None = None,
        allow_missing_weights: bool = False,
    ) -> None:
        super().__init__()
        self.name = resolve_model_name(name)
        self.model, self.tokenizer = load_pretrained(
            self.auto_class, self.name, device, dtype, revision=revision, allow_missing_weights=allow_missing_weights
        )
        self.revision = loaded_revisions[self.name]
        self.device: torch.device = self.model.device
        self.dtype: torch.dtype = self.model.dtype
        text_config = self.model.config.get_text_config()
        self.max_length: int = getattr(text_config, "max_position_embeddings", None) or DEFAULT_MAX_LENGTH
        self.cache_key = compute_digest(self.revision, self.dtype, self.device.type)
        self.eval()


class TargetScores(NamedTuple):
    """How likely a model finds each of a few continuations.

    Args:
        log_probs: [batch, targets], summed over a target's tokens.
        is_greedy: [batch, targets], whether greedy decoding would generate exactly this target.
    """

    log_probs: Tensor
    is_greedy: Tensor


class TextModel(PretrainedModel):
    """A model that generates text: the base class of `CausalLM` and `Seq2SeqLM`."""

    is_encoder_decoder: ClassVar[bool]

    @property
    def has_chat_template(self) -> bool:
        """Whether prompts can be encoded as a user's turn."""
        return bool(self.tokenizer.chat_template) and not self.is_encoder_decoder

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end a text. The first is the one that the chat template ends a turn with."""
        configured = self.model.generation_config.eos_token_id
        configured_ids = configured if isinstance(configured, list) else [configured]
        stop_ids = sorted({self.tokenizer.eos_token_id, *configured_ids} - {None})
        if not self.has_chat_template:
            return stop_ids
        conversation = self._render_chat([{"role": "user", "content": "?"}, {"role": "assistant", "content": "\0"}])
        turn_end_ids = [i for i in self._tokenize_template(conversation.partition("\0")[2]) if i in stop_ids]
        return list(dict.fromkeys([*turn_end_ids, *stop_ids]))

    @cached_property
    def line_flags(self) -> Tensor:
        """[vocabulary, 3]: whether a token holds text, a line break, and a line break after text."""
        token_ids = torch.arange(len(self.tokenizer))[:, None]  # `batch_decode` would check a list's rows one by one
        texts = self.tokenizer.batch_decode(token_ids, skip_special_tokens=True)
        flags = [(bool(text.strip()), "\n" in text, "\n" in text.lstrip()) for text in texts]
        return torch.tensor(flags, device=self.device)

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        return {i: token.content for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    def encode_prompts(self, texts: Sequence[str], *, chat: bool = False, thinking: bool = False) -> list[list[int]]:
        """Return each prompt's token ids. Special tokens that a user typed stay text.

        Args:
            texts: The prompts.
            chat: Encode each as a user's turn, with the special tokens of the chat template alone.
            thinking: With `chat`, let a thinking model reason before it answers.
        """
        distinct = list(dict.fromkeys(texts))
        if not distinct:
            return []
        if not chat:
            encoded = self.tokenizer(distinct, split_special_tokens=True, verbose=False)["input_ids"]
        else:
            encoded = self.encode_conversations([[{"role": "user", "content": text}] for text in distinct], thinking)
        ids_by_text = dict(zip(distinct, encoded))
        return [ids_by_text[text] for text in texts]

    def encode_conversations(
        self, conversations: Sequence[list[dict[str, str]]], thinking: bool = False
    ) -> list[list[int]]:
        """Return the token ids that prompt each conversation's reply. Special tokens in a message stay text.

        Args:
            conversations: Messages with a `role` and a `content`. The last of each conversation is a user's.
            thinking: Let a thinking model reason before it answers.
        """
        prompts = [self._render_prompt(messages, thinking) for messages in conversations]
        encoded = self.tokenizer(prompts, add_special_tokens=False, verbose=False)["input_ids"] if prompts else []
        for index, messages in enumerate(conversations):
            if any(self._has_special_token(message["content"]) for message in messages):
                encoded[index] = self._encode_in_segments(messages, thinking)
        return encoded

    def decode_tokens(self, token_ids: Sequence[int]) -> str:
        """Return the text without special tokens, except the tags of a reasoning block.

        Args:
            token_ids: The generated tokens.
        """
        tags = "".join([*REASONING_TAGS, *REASONING_TAGS.values()])
        special = self._special_tokens
        return self.tokenizer.decode([i for i in token_ids if i not in special or special[i] in tags])

    def embed(self, input_ids: Tensor) -> Tensor:
        """Return `inputs_embeds`, [batch, length, hidden].

        Args:
            input_ids: [batch, length].
        """
        return self.model.get_input_embeddings()(input_ids)

    def score_targets(self, inputs: Tensor, attention_mask: Tensor, target_ids: Tensor) -> TargetScores:
        """Score a few continuations of each input, such as the class labels.

        Args:
            inputs: `input_ids` [batch, length] or `inputs_embeds` [batch, length, hidden], right-padded.
            attention_mask: [batch, length], boolean.
            target_ids: [batch, targets, tokens], padded with IGNORE_INDEX.
        """
        is_padding = target_ids == IGNORE_INDEX
        token_ids = target_ids.masked_fill(is_padding, 0)
        logits = self._compute_target_logits(inputs, attention_mask, token_ids[..., :-1])
        logits = logits.unflatten(0, target_ids.shape[:2])
        log_probs = logits.log_softmax(-1, dtype=torch.float32).gather(3, token_ids[..., None])[..., 0]
        is_greedy = ((logits.argmax(-1) == target_ids) | is_padding).all(-1)
        return TargetScores(log_probs.masked_fill(is_padding, 0).sum(-1), is_greedy)

    @torch.no_grad()
    def check_inputs_embeds(self) -> None:
        """Refuse a model that gives other scores for `inputs_embeds` than for `input_ids`: it takes no soft prompt."""
        if self.supports_cuda_graphs:  # the optimized paths always read embeddings
            return
        input_ids = torch.tensor(tokenize(self.tokenizer, ["A short test."]), device=self.device)
        arguments = (torch.ones_like(input_ids, dtype=torch.bool), input_ids[:, None].expand(-1, 2, -1))
        message = f"{self.name} ({self.model.config.model_type}) cannot take a soft prompt through inputs_embeds"
        if getattr(self.model.config.get_text_config(), "hidden_size_per_layer_input", 0):  # Gemma 3n and Gemma 4
            raise PromptlabError(f"{message}: each of its layers looks up the token ids. Choose another model.")
        try:
            expected = self.score_targets(input_ids, *arguments).log_probs
            actual = self.score_targets(self.embed(input_ids), *arguments).log_probs
        except (ValueError, TypeError, RuntimeError, AttributeError) as error:
            raise PromptlabError(f"{message} ({error}). Choose another model.") from error
        if not torch.allclose(actual, expected, rtol=1e-4):
            raise PromptlabError(f"{message}: its scores differ from those for input_ids. Choose another model.")

    def cast_linear_weights(self, dtype: torch.dtype) -> None:
        """Store the frozen linear layers in the autocast dtype, on a CPU, so that they are not cast at every call.

        Args:
            dtype: The autocast dtype.
        """
        layers.cast_linear_weights(self.model, dtype)

    def generate(
        self,
        prompts: Sequence[list[int]],
        sampler: Sampler,
        batch_size: int,
        adapters: Sequence[Adapter],
        strengths: Sequence[tuple[float, ...]],
    ) -> Iterator[list[int]]:
        """Generate into the sampler, and yield the indices of the requests that finish.

        Args:
            prompts: Each request's token ids.
            sampler: Chooses and stores the tokens.
            batch_size: The most sequences at once.
            adapters: The adapters to apply.
            strengths: Each request's strength for each adapter.
        """
        raise NotImplementedError

    def _compute_target_logits(self, inputs: Tensor, attention_mask: Tensor, prefix_ids: Tensor) -> Tensor:
        """[batch · targets, tokens, vocabulary]. `prefix_ids` holds the targets without their last tokens."""
        raise NotImplementedError

    def _has_special_token(self, text: str) -> bool:
        return any(special in text for special in self._special_tokens.values())

    def _encode_in_segments(self, messages: list[dict[str, str]], thinking: bool) -> list[int]:
        """Render a placeholder for each content that has a special token, and tokenize that content as text."""
        masked = list(messages)
        for index, message in enumerate(messages):
            if self._has_special_token(message["content"]) or "\0" in message["content"]:
                masked[index] = message | {"content": f"\0{index}\0"}  # indexed, since a template may reorder them
        segments = self._render_prompt(masked, thinking).split("\0")
        token_ids = self._tokenize_template(segments[0])
        for placeholder, markup in zip(segments[1::2], segments[2::2]):
            token_ids += tokenize(self.tokenizer, [messages[int(placeholder)]["content"]])[0]
            token_ids += self._tokenize_template(markup)
        return token_ids

    def _render_prompt(self, messages: list[dict[str, str]], thinking: bool) -> str:
        try:
            prompt = self._render_chat(messages, thinking)
        except TemplateError as error:
            roles = [message["role"] for message in messages]
            raise PromptlabError(f"The chat template of {self.name} refuses the roles {roles}: {error}") from error
        open_tag = find_open_tag(prompt)
        # A template with no switch opens a reasoning block in any case. An empty one turns the thinking off.
        return f"{prompt}\n{REASONING_TAGS[open_tag]}\n\n" if open_tag and not thinking else prompt

    def _render_chat(self, messages: list[dict[str, str]], thinking: bool = False) -> str:
        template = DATE_CALL.sub(lambda call: repr(TEMPLATE_DATE.strftime(call[2])), self.tokenizer.get_chat_template())
        return self.tokenizer.apply_chat_template(
            messages,
            chat_template=template,
            tokenize=False,
            add_generation_prompt=messages[-1]["role"] == "user",
            enable_thinking=thinking,
            thinking=thinking,
        )

    def _tokenize_template(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
