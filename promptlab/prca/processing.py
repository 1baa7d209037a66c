"""The policy's text side: examples to token ids, episodes to batches, and generated tokens to contexts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from promptlab.core import devices
from promptlab.core.batching import IGNORE_INDEX, Batch, collate_sequences, get_padded_length, pad_sequences
from promptlab.core.errors import PromptlabError
from promptlab.models.seq2seq import Seq2SeqLM
from promptlab.models.tokenization import check_script, get_special_tokens, tokenize
from promptlab.prca.constraint import CopyConstraint, PolicyInput, count_identifying_tokens, find_prefix_free
from promptlab.prca.contexts import Context, build_limited_context
from promptlab.prca.examples import Example
from promptlab.prca.retrieval import Ranker, select_within_budget
from promptlab.prca.segmentation import Span, segment_passage_lists

SCRIPT_SAMPLE_CHARACTERS = 1_000


class Episode(NamedTuple):
    """One output of the policy, or a target for it.

    Args:
        input: The policy's input.
        token_ids: The actions, with the end token.
        context: What the generator gets.
    """

    input: PolicyInput
    token_ids: list[int]
    context: Context


class Processor:
    """Tokenizes, collates and decodes for a policy.

    Args:
        backbone: The policy's model, for its tokenizer, device and maximum length.
        ranker: Scores sentences against their question.
        window: The maximum input length, in tokens.
        copy: Whether the policy can only select sentences of its input.
        point: With `copy`, whether it selects a sentence by any suffix, and the ranker fills the rest of the budget.
        abbreviate: With `copy` and without `point`, whether it generates only the tokens that identify a sentence.
    """

    def __init__(
        self, backbone: Seq2SeqLM, ranker: Ranker, window: int, copy: bool, point: bool, abbreviate: bool
    ) -> None:
        self.tokenizer = backbone.tokenizer
        self.device = backbone.device
        self.ranker = ranker
        self.max_length = backbone.max_length - 2  # without the special tokens
        self.window = min(window, self.max_length)
        self.copy = copy
        self.point = point and copy
        self.abbreviate = abbreviate
        self.prefix_ids, self.suffix_ids = get_special_tokens(self.tokenizer)
        self.end_id = self.tokenizer.eos_token_id

    def prepare_inputs(self, examples: Sequence[Example]) -> list[PolicyInput]:
        """Build the inputs, with one call of the tokenizer and one of the ranker for all examples.

        If the passages exceed the window, the best-ranked sentences go in. With `point` they are always ranked and
        come best first, so that the policy sees what the ranker would select.

        Args:
            examples: Validated examples.
        """
        self.check_script(examples)
        all_sentences = segment_passage_lists(example.passages for example in examples)
        texts = {"context:", *(example.question for example in examples)}.union(*all_sentences)
        token_ids = dict(zip(texts, tokenize(self.tokenizer, [f" {text}" for text in texts])))
        (question_tag,) = tokenize(self.tokenizer, ["question:"])

        headers = []
        budgets = []
        candidates: list[dict[str, list[int]]] = []  # for each example, token ids by sentence
        for example, sentences in zip(examples, all_sentences):
            question_ids = self._truncate_history(example, token_ids[example.question])
            headers.append(self.prefix_ids + question_tag + question_ids + token_ids["context:"])
            budgets.append(self.window - len(headers[-1]) - len(self.suffix_ids))
            sentence_ids = [token_ids[sentence][: budgets[-1]] for sentence in sentences]
            items = list(zip(sentences, sentence_ids))
            candidates.append(dict(items[index] for index in find_prefix_free(sentence_ids)))

        ranked = [i for i, budget in enumerate(budgets) if self.point or sum(map(len, candidates[i].values())) > budget]
        all_scores = self.ranker([examples[i].question for i in ranked], [list(candidates[i]) for i in ranked])
        for index, scores in zip(ranked, all_scores):
            items = list(candidates[index].items())
            selected = select_within_budget(scores, [len(ids) for _, ids in items], budgets[index])
            candidates[index] = dict(items[i] for i in (selected if self.point else sorted(selected)))
        return list(map(self._build_input, examples, headers, candidates, all_sentences))

    def check_script(self, examples: Sequence[Example]) -> None:
        """Refuse passages that the tokenizer has no tokens for, since it could neither read them nor count them.

        Args:
            examples: Validated examples.
        """
        check_script(self.tokenizer, [" ".join(example.passages)[:SCRIPT_SAMPLE_CHARACTERS] for example in examples])

    def create_constraint(
        self, inputs: Sequence[PolicyInput], max_tokens: int, device: torch.device, length: int | None = None
    ) -> CopyConstraint:
        """Create the copy constraint in its initial state.

        Args:
            inputs: One input for each request.
            max_tokens: The budget of the selected sentences.
            device: The device of the state.
            length: The padded input length. The default is that of the longest input.
        """
        return CopyConstraint(inputs, max_tokens, len(self.prefix_ids), self.end_id, device, length)

    def collate_inputs(self, inputs: Sequence[PolicyInput]) -> Batch:
        """Return `input_ids` and `attention_mask`, both [batch, input length] on the CPU.

        Args:
            inputs: The policy's inputs.
        """
        sequences = [item.input_ids for item in inputs]
        return collate_sequences(sequences, get_padded_length(max(map(len, sequences)), self.device, self.window))

    def collate(self, episodes: Sequence[Episode], max_tokens: int | None = None) -> Batch:
        """Return the inputs of `Policy.forward`, with `completion_mask` and `action_mask`, on the CPU.

        Args:
            episodes: Sampled episodes or targets.
            max_tokens: The budget under which they were sampled. The default, for targets, is the window.
        """
        inputs = [episode.input for episode in episodes]
        batch = self.collate_inputs(inputs)
        longest = max(len(episode.token_ids) for episode in episodes)
        length = get_padded_length(longest, self.device, self.max_length)
        labels = pad_sequences([episode.token_ids for episode in episodes], IGNORE_INDEX, length)
        completion_mask = labels != IGNORE_INDEX
        action_mask = completion_mask

        if self.copy:  # replay the episodes through the constraint
            input_length = batch["input_ids"].shape[1]
            constraint = self.create_constraint(inputs, max_tokens or self.window, labels.device, input_length)
            indices = torch.arange(len(episodes))
            allowed_ids = torch.full((len(episodes), length, input_length), self.end_id)
            for position in range(longest):
                allowed_ids[:, position] = constraint.get_allowed_ids(indices)
                constraint.advance(indices, labels[:, position])
            action_mask = allowed_ids.amin(2) != allowed_ids.amax(2)

        # Scoring only the positions with a choice saves arithmetic, but their number differs from batch to batch.
        is_scored = torch.ones_like(action_mask) if devices.uses_static_shapes(self.device) else action_mask
        if self.copy:
            batch["allowed_ids"] = allowed_ids[is_scored]
        batch["scored_indices"] = is_scored.flatten().nonzero().flatten()
        return batch | {"labels": labels, "completion_mask": completion_mask, "action_mask": action_mask}

    def build_context(self, item: PolicyInput, selected: Sequence[int], max_tokens: int) -> Context:
        """Return the selected sentences in source order. With `point`, the best-ranked others that fit are added.

        Args:
            item: The policy's input.
            selected: Indices into its sentences.
            max_tokens: The budget.
        """
        indices = list(selected)
        remaining_tokens = max_tokens - sum(len(item.token_ranges[index]) for index in selected)
        for index, positions in enumerate(item.token_ranges if self.point else []):
            if index not in selected and len(positions) <= remaining_tokens:
                indices.append(index)
                remaining_tokens -= len(positions)
        segments = [item.source_spans[index] for index in indices]
        return build_limited_context(item.example, segments, self.tokenizer, max_tokens)

    def _truncate_history(self, example: Example, question_ids: list[int]) -> list[int]:
        """A conversation gets a third of the window. The question itself is never cut."""
        kept_count = math.ceil(self.window / 3)
        if len(question_ids) <= kept_count:
            return question_ids
        question = example.question[example.history_length :].strip()
        question_length = len(tokenize(self.tokenizer, [f" {question}"])[0])
        if question_length > 2 * kept_count:
            raise PromptlabError(
                f"The question {question[:40]!r} has {question_length} tokens, over two thirds of "
                f"window={self.window}. Shorten it, or raise window."
            )
        return question_ids[-max(kept_count, question_length) :]

    def _build_input(
        self, example: Example, header: list[int], sentence_ids: dict[str, list[int]], spans: dict[str, list[Span]]
    ) -> PolicyInput:
        """Concatenate the sentences, without those that no suffix identifies."""
        suffixes = [
            (sentence, offset)
            for sentence, ids in sentence_ids.items()
            for offset in range(len(ids) if self.point else 1)
        ]
        offsets: dict[str, list[int]] = {}
        for index in find_prefix_free([sentence_ids[sentence][offset:] for sentence, offset in suffixes]):
            sentence, offset = suffixes[index]
            offsets.setdefault(sentence, []).append(offset)

        input_ids = list(header)
        token_ranges = []
        start_positions = []
        for sentence, sentence_offsets in offsets.items():
            start = len(input_ids)
            input_ids += sentence_ids[sentence]
            token_ranges.append(range(start, len(input_ids)))
            start_positions += [start + offset for offset in sentence_offsets]
        sequences = [sentence_ids[sentence] for sentence in offsets]
        counts = count_identifying_tokens(sequences) if self.abbreviate else map(len, sequences)
        end_positions = [positions[count - 1] for positions, count in zip(token_ranges, counts)]
        source_spans = [spans[sentence] for sentence in offsets]
        input_ids += self.suffix_ids
        return PolicyInput(
            example, input_ids, list(offsets), source_spans, token_ranges, start_positions, end_positions
        )
