"""Generating episodes with the policy: greedily for `compress`, and by sampling for stage 2."""

from collections.abc import Sequence

import torch

from promptlab.core.batching import get_batch_limits, move_batch
from promptlab.core.devices import explain_out_of_memory
from promptlab.generation.decoding import generate_token_ids
from promptlab.generation.sampling import Request, SamplingParams
from promptlab.models.seq2seq import EncoderOutput
from promptlab.models.tokenization import truncate_text
from promptlab.prca.constraint import PolicyInput
from promptlab.prca.contexts import Context
from promptlab.prca.modeling import Policy
from promptlab.prca.processing import Episode, Processor


@torch.no_grad()
def generate_episodes(
    policy: Policy,
    processor: Processor,
    inputs: Sequence[PolicyInput],
    max_tokens: int,
    seeds: Sequence[str] = (),
    encoder_output: EncoderOutput | None = None,
) -> list[Episode]:
    """Generate one episode for each input of a batch.

    Args:
        policy: The policy.
        processor: Its processor.
        inputs: At least one input.
        max_tokens: The maximum length of a context.
        seeds: A seed for each input, to sample from the policy's unaltered distribution. Without them it is greedy.
        encoder_output: The encoder's output for each input, if the caller has it already.
    """
    if encoder_output is None:
        encoder_output = policy.encode(move_batch(processor.collate_inputs(inputs), processor.device))
    constraint = processor.create_constraint(inputs, max_tokens, processor.device) if processor.copy else None
    length = max(_bound_copied_length(item, max_tokens) for item in inputs) if constraint else max_tokens
    max_new_tokens = len(processor.prefix_ids) + min(length, processor.max_length) + 1
    params = SamplingParams(max_new_tokens, temperature=1.0 if seeds else 0.0)
    requests = [Request(item.input_ids, seed=seed) for item, seed in zip(inputs, seeds or [""] * len(inputs))]

    generated = dict(
        generate_token_ids(policy.backbone, requests, params, constraint=constraint, encoder_output=encoder_output)
    )
    token_ids = [generated[index] for index in range(len(inputs))]
    if constraint:
        selections = constraint.get_selected_sentences()
        contexts = [processor.build_context(item, selected, max_tokens) for item, selected in zip(inputs, selections)]
    else:
        texts = processor.tokenizer.batch_decode(token_ids, skip_special_tokens=True)
        contexts = [Context(truncate_text(processor.tokenizer, text, max_tokens), []) for text in texts]
    return list(map(Episode, inputs, token_ids, contexts))


def _bound_copied_length(item: PolicyInput, max_tokens: int) -> int:
    """A copied output has each sentence at most once, and only its first sentence may exceed `max_tokens`."""
    lengths = [end + 1 - positions.start for positions, end in zip(item.token_ranges, item.end_positions)]
    return min(max([max_tokens, *lengths]), sum(lengths))


@explain_out_of_memory("Lower window or max_tokens.")
def generate_contexts(
    policy: Policy, processor: Processor, inputs: Sequence[PolicyInput], max_tokens: int
) -> list[Context]:
    """Return the greedy context of each input, empty if it has no sentences. Inputs of similar length share a batch.

    Args:
        policy: The policy.
        processor: Its processor.
        inputs: Any number of inputs.
        max_tokens: The maximum length of a context.
    """
    order = [index for index, item in enumerate(inputs) if item.sentences]
    order.sort(key=lambda index: len(inputs[index].input_ids))
    prompts = [inputs[index].input_ids for index in order]
    contexts = [Context("", []) for _ in inputs]
    for part in policy.backbone.split_into_batches(prompts, get_batch_limits(processor.device).sequences):
        episodes = generate_episodes(policy, processor, [inputs[index] for index in order[part]], max_tokens)
        for index, episode in zip(order[part], episodes):
            contexts[index] = episode.context
    return contexts
