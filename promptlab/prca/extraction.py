"""Stage 1: supervised training on target contexts that are made from the passages' own sentences."""

import random
from collections.abc import Sequence

import numpy as np
import torch

from promptlab.core.batching import Batch, get_batch_limits, split_by_token_count
from promptlab.core.errors import PromptlabError
from promptlab.evaluation.metrics import contains_phrase
from promptlab.models.tokenization import tokenize
from promptlab.prca.constraint import PolicyInput
from promptlab.prca.contexts import Context, build_context
from promptlab.prca.examples import Example
from promptlab.prca.processing import Episode, Processor

TARGET_KINDS = ("evidence", "random")


def select_target_sentences(
    example: Example, sentences: Sequence[str], scores: np.ndarray, min_count: int = 1
) -> list[int]:
    """Return the indices of the sentences that hold the evidence, or [] if there are none.

    These are the supporting sentences, with those that contain an answer first, or else the best-ranked sentence that
    contains an answer.

    Args:
        example: The example.
        sentences: The candidates.
        scores: The ranker's score of each.
        min_count: The best-ranked other sentences are added up to this number.
    """
    order = np.argsort(-scores, kind="stable").tolist()
    supporting = [
        index
        for index in order
        if contains_phrase(sentences[index], example.supporting)
        or any(contains_phrase(text, [sentences[index]]) for text in example.supporting)
    ]
    with_answer = [index for index in order if contains_phrase(sentences[index], example.answers)]
    selected = sorted(supporting, key=lambda index: index not in with_answer) or with_answer[:1]
    return list(dict.fromkeys(selected + order))[: max(min_count, len(selected))] if selected else []


def build_target(processor: Processor, item: PolicyInput, selected: Sequence[int]) -> Episode:
    """Return the episode that selects the given sentences. With `point`, each suffix starts at the answer.

    Args:
        processor: The policy's processor.
        item: The policy's input.
        selected: Indices into its sentences.
    """
    token_ids = list(processor.prefix_ids)
    for index in selected:
        positions = item.token_ranges[index]
        starts = [position for position in item.start_positions if position in positions]
        offset = _find_answer_offset(processor, item.sentences[index], item.example.answers) if processor.point else 0
        start = max((position for position in starts if position <= positions.start + offset), default=starts[0])
        token_ids += item.input_ids[start : item.end_positions[index] + 1]
    context = build_context(item.example.passages, [item.source_spans[index] for index in selected])
    return Episode(item, [*token_ids, processor.end_id], context)


def build_random_targets(
    processor: Processor, examples: Sequence[Example], sentence_count: int = 1, seed: int = 0
) -> list[Episode]:
    """Return targets of random sentences. They teach the adapter to shorten, and reveal nothing about the answers.

    Args:
        processor: The policy's processor.
        examples: Validated examples. Those with no passages are dropped.
        sentence_count: The number of sentences in a target, if the input has so many.
        seed: Seeds the choice.
    """
    rng = random.Random(seed)
    inputs = processor.prepare_inputs([example._replace(answers=[]) for example in examples])
    return [
        build_target(processor, item, rng.sample(range(len(item.sentences)), min(sentence_count, len(item.sentences))))
        for item in inputs
        if item.sentences
    ]


def build_targets(processor: Processor, examples: Sequence[Example], min_sentences: int = 1) -> list[Episode]:
    """Return a target episode for each example that has a `target`, or whose input holds the evidence.

    Args:
        processor: The policy's processor.
        examples: Validated examples.
        min_sentences: The minimum number of sentences in a target.
    """
    if processor.copy and any(example.target for example in examples):
        raise PromptlabError("An adapter that copies cannot learn a `target`. Create it with copy=False.")
    inputs = processor.prepare_inputs(examples)
    all_scores = processor.ranker([example.question for example in examples], [item.sentences for item in inputs])
    targets = []
    for example, item, scores in zip(examples, inputs, all_scores):
        selected = select_target_sentences(example, item.sentences, scores, min_sentences)
        if example.target:
            target_ids = tokenize(processor.tokenizer, [example.target])[0][: processor.max_length]
            token_ids = [*processor.prefix_ids, *target_ids, processor.end_id]
            targets.append(Episode(item, token_ids, Context(example.target, [])))
        elif selected:
            targets.append(build_target(processor, item, selected))
    return targets


def collate_targets(processor: Processor, targets: Sequence[Episode]) -> list[Batch]:
    """Return micro-batches for `Policy.compute_loss` that fit in memory, and whose losses sum to the mean.

    Args:
        processor: The policy's processor.
        targets: Target episodes.
    """
    targets = sorted(targets, key=lambda target: len(target.input.input_ids))
    lengths = [len(target.input.input_ids) for target in targets]
    parts = split_by_token_count(lengths, get_batch_limits(processor.device).training_tokens)
    batches = [processor.collate(targets[part]) for part in parts]
    action_count = sum(int(batch["action_mask"].sum()) for batch in batches)
    return [batch | {"loss_weight": torch.tensor(1 / max(1, action_count))} for batch in batches]


def _find_answer_offset(processor: Processor, sentence: str, answers: Sequence[str]) -> int:
    """Count the tokens before the word at which the last answer starts, or return 0 if the sentence has no answer."""
    words = sentence.split()
    start = next((i for i in reversed(range(len(words))) if contains_phrase(" ".join(words[i:]), answers)), 0)
    return len(tokenize(processor.tokenizer, [" " + " ".join(words[:start])])[0]) if start else 0
