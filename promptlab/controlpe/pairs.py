"""Training data: from (question, answer) pairs to the batches that `Dial.compute_loss` reads."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd
import torch

from promptlab.controlpe.conversations import expand_conversations, is_empty
from promptlab.controlpe.templates import PLAIN_TEMPLATE, format_conversations, get_fields, validate_template
from promptlab.core import batching, devices
from promptlab.core.batching import IGNORE_INDEX, Batch
from promptlab.core.errors import PromptlabError
from promptlab.models.causal import CausalLM
from promptlab.models.reasoning import strip_reasoning
from promptlab.models.tokenization import tokenize


class Example(NamedTuple):
    """A tokenized pair.

    Args:
        prompt_ids: The question in the chat template, without the distilled prompt.
        answer_ids: The answer. It ends with the end token only if the teacher finished it.
        group: A passage that other examples also start with. They are batched together and share its tokens.
        teacher_ids: The question with the distilled prompt. Only the KL loss has it.
    """

    prompt_ids: list[int]
    answer_ids: list[int]
    group: str = ""
    teacher_ids: Sequence[int] = ()

    @property
    def input_length(self) -> int:
        """The length of the longest sequence that a model reads. The answer's last token is only a label."""
        return max(len(self.prompt_ids), len(self.teacher_ids)) + len(self.answer_ids) - 1


def remove_reasoning(pairs: pd.DataFrame) -> pd.DataFrame:
    """Strip each answer's reasoning block. A pair with no text outside that block is dropped, with a warning.

    Args:
        pairs: A table with an `answer` column.
    """
    answers = pairs["answer"].map(lambda answer: strip_reasoning(answer) if isinstance(answer, str) else answer)
    # Generation has stripped its answers already, and counts the reasoning in `tokens`.
    has_tokens = pd.to_numeric(pairs["tokens"], errors="coerce") > 0 if "tokens" in pairs else False
    is_only_reasoning = (answers == "") & ((pairs["answer"] != "") | has_tokens)
    if is_only_reasoning.any():
        message = (
            f"{is_only_reasoning.sum()} of {len(pairs)} answers have no text outside a reasoning block, and cannot be "
            "trained on. Distill with a higher max_new_tokens, or use a model whose thinking can be turned off."
        )
        if is_only_reasoning.all():
            raise PromptlabError(message)
        warnings.warn(message, stacklevel=3)
    return pairs.assign(answer=answers)[~is_only_reasoning]


def get_setting(pairs: pd.DataFrame, name: str) -> str:
    """Return the one value of a setting that the pairs were made with, or "" if they have none.

    Args:
        pairs: Any rows.
        name: The column that `distill` records the setting in.
    """
    values = {"" if is_empty(value) else str(value) for value in pairs.get(name, ())}
    if len(values) > 1:
        raise PromptlabError(f"These pairs were made with different {name}s. Train one dial for each.")
    return values.pop() if values else ""


def get_template(pairs: pd.DataFrame) -> str:
    """Return the one template that the pairs were made with.

    Args:
        pairs: Any rows, optionally with a `template` column.
    """
    return validate_template(get_setting(pairs, "template") or PLAIN_TEMPLATE)


def tokenize_pairs(base_model: CausalLM, pairs: pd.DataFrame, with_teacher: bool = False) -> list[Example]:
    """Validate and tokenize the pairs. No reasoning block becomes a target.

    Args:
        base_model: The model whose tokenizer and chat template are used.
        pairs: The template's fields and `answer`, and optionally the other columns of `ControlPE.distill`.
        with_teacher: Whether to tokenize each question with the pairs' `prompt` too, for the KL loss.
    """
    template = get_template(pairs)
    fields = get_fields(template)
    pairs = expand_conversations(pairs, fields)
    if pairs.empty or "answer" not in pairs:
        raise PromptlabError("Training needs at least one pair with a question and an answer. Use `distill`.")
    pairs = remove_reasoning(pairs)
    system_prompt = get_setting(pairs, "default_system_prompt")
    prompts = base_model.encode_conversations(format_conversations(pairs, template, "", system_prompt))
    teacher_prompts: Sequence[Sequence[int]] = [()] * len(pairs)
    if with_teacher:
        prompt = get_setting(pairs, "prompt")
        if not prompt:
            raise PromptlabError("loss='kl' needs the teacher's prompt in the pairs' `prompt` column. Use `distill`.")
        teacher_prompts = base_model.encode_conversations(format_conversations(pairs, template, prompt, system_prompt))
    examples = []
    for index, pair, prompt_ids, teacher_ids in zip(pairs.index, pairs.to_dict("records"), prompts, teacher_prompts):
        finished = str(pair.get("finished", True)).lower()
        if not isinstance(pair["answer"], str) or finished not in {"true", "false", "1", "0"}:
            raise PromptlabError(f"Pair {index} needs text as its answer, and true or false as `finished`.")
        answer_ids = tokenize(base_model.tokenizer, [pair["answer"]])[0]
        if finished in {"true", "1"}:  # an end token after a truncated answer would train the model to stop early
            answer_ids = answer_ids + base_model.stop_ids[:1]
        prompt_length = max(len(prompt_ids), len(teacher_ids))
        if not answer_ids or prompt_length + len(answer_ids) > base_model.max_length:
            raise PromptlabError(
                f"Pair {index} has {prompt_length} question and {len(answer_ids)} answer tokens. It needs an "
                f"answer, and at most {base_model.max_length} tokens in all. Shorten it or drop it."
            )
        group = "" if fields[0] == "question" else pair[fields[0]]
        examples.append(Example(prompt_ids, answer_ids, group, teacher_ids))
    return examples


def collate_examples(examples: Sequence[Example], device: torch.device, max_length: int = 2**31) -> list[Batch]:
    """Return one training step as micro-batches on the CPU. Their losses sum to the mean over all answer tokens.

    Args:
        examples: The step's examples.
        device: The model's device, which decides the padding and the size of a micro-batch.
        max_length: The length of the longest input in any step. No batch is padded beyond it.
    """
    examples = sorted(examples, key=lambda example: (example.group, len(example.prompt_ids + example.answer_ids)))
    inputs = [example.prompt_ids + example.answer_ids[:-1] for example in examples]
    # Labels are masked by position and not by token id, since the end token may also be the padding token.
    labels = [[IGNORE_INDEX] * (len(example.prompt_ids) - 1) + example.answer_ids for example in examples]
    loss_weight = torch.tensor(1 / sum(len(example.answer_ids) for example in examples))
    teacher_inputs = [[*example.teacher_ids, *example.answer_ids[:-1]] for example in examples if example.teacher_ids]
    lengths = _get_padded_lengths(inputs, device, max_length)
    teacher_lengths = _get_padded_lengths(teacher_inputs, device, max_length) if teacher_inputs else lengths
    micro_batches = []
    for indices in batching.split_by_token_count(teacher_lengths, batching.get_batch_limits(device).training_tokens):
        length = max(lengths[indices])
        batch = batching.collate_sequences(inputs[indices], length)
        batch["labels"] = batching.pad_sequences(labels[indices], IGNORE_INDEX, length)
        batch["loss_weight"] = loss_weight
        if teacher_inputs:
            teacher_batch = batching.collate_sequences(teacher_inputs[indices], max(teacher_lengths[indices]))
            batch |= {f"teacher_{name}": tensor for name, tensor in teacher_batch.items()}
        micro_batches.append(batch)
    return micro_batches


def _get_padded_lengths(inputs: Sequence[list[int]], device: torch.device, max_length: int) -> list[int]:
    lengths = [len(input_ids) for input_ids in inputs]
    if devices.uses_static_shapes(device):  # one length for the whole step keeps the number of CUDA graphs small
        return [batching.get_padded_length(max(lengths), device, max_length)] * len(lengths)
    return lengths
