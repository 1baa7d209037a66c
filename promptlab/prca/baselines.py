"""The contexts that PRCA's are compared with."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from promptlab.evaluation.metrics import contains_phrase, split_words
from promptlab.generation.base import Generator, IncompleteError, TextFunction, call_generator, retain_results
from promptlab.models.tokenization import tokenize, truncate_text
from promptlab.prca.contexts import Context, build_context, build_full_context, build_limited_context
from promptlab.prca.examples import Example
from promptlab.prca.extraction import select_target_sentences
from promptlab.prca.retrieval import Ranker, rank_with_bm25, select_within_budget
from promptlab.prca.segmentation import segment_passage_lists, segment_passages

SUMMARY_PROMPT = "Passages: {passages}\n\nIn one or two sentences, say what the passages tell about this: {question}"


def join_passages(examples: Sequence[Example]) -> list[str]:
    """Return each example's passages as they were retrieved.

    Args:
        examples: The examples.
    """
    return [build_full_context(example.passages).text for example in examples]


def truncate_passages(examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase, max_tokens: int) -> list[str]:
    """Return the start of each example's passages.

    Args:
        examples: The examples.
        tokenizer: Counts the tokens.
        max_tokens: The maximum length of a context.
    """
    return [truncate_text(tokenizer, text, max_tokens) for text in join_passages(examples)]


def select_top_sentences(
    examples: Sequence[Example], ranker: Ranker, tokenizer: PreTrainedTokenizerBase, max_tokens: int
) -> list[str]:
    """Return each example's best-ranked sentences, as many as fit: extractive compression, as in RECOMP.

    Args:
        examples: The examples.
        ranker: Scores the sentences.
        tokenizer: Counts the tokens.
        max_tokens: The maximum length of a context.
    """
    return [context.text for context in build_ranked_contexts(examples, ranker, tokenizer, max_tokens)]


def build_ranked_contexts(
    examples: Sequence[Example], ranker: Ranker, tokenizer: PreTrainedTokenizerBase, max_tokens: int
) -> list[Context]:
    """Return the contexts of `select_top_sentences` with their spans.

    Args:
        examples: The examples.
        ranker: Scores the sentences.
        tokenizer: Counts the tokens.
        max_tokens: The maximum length of a context.
    """
    all_segments = segment_passage_lists(example.passages for example in examples)
    all_scores = ranker([example.question for example in examples], list(map(list, all_segments)))
    contexts = []
    for example, segments, scores in zip(examples, all_segments, all_scores):
        lengths = [len(ids) for ids in tokenize(tokenizer, list(segments))]
        spans = list(segments.values())
        selected = [spans[index] for index in select_within_budget(scores, lengths, max_tokens)]
        contexts.append(build_limited_context(example, selected, tokenizer, max_tokens))
    return contexts


def select_gold_sentences(examples: Sequence[Example]) -> list[str]:
    """Return the evidence among each example's sentences. This is an oracle, since it looks at the answer.

    Args:
        examples: The examples.
    """
    all_segments = segment_passage_lists(example.passages for example in examples)
    contexts = []
    for example, segments in zip(examples, all_segments):
        (scores,) = rank_with_bm25([example.question], [list(segments)])
        spans = list(segments.values())
        selected = select_target_sentences(example, list(segments), scores)
        contexts.append(build_context(example.passages, [spans[index] for index in selected]).text)
    return contexts


def add_summary_targets(
    examples: Sequence[Example], generator: Generator | TextFunction, max_tokens: int
) -> list[Example]:
    """Make a generator's summaries the targets: abstractive compression, as in RECOMP.

    Args:
        examples: The examples. Those whose summary lacks the answer, or whose prompt is refused, are dropped.
        generator: Writes the summaries.
        max_tokens: The maximum length of a summary.
    """
    prompts = [
        SUMMARY_PROMPT.format(passages=passages, question=example.question)
        for example, passages in zip(examples, join_passages(examples))
    ]
    with retain_results(generator):
        try:
            summaries = call_generator(generator, prompts, max_new_tokens=max_tokens, temperature=0.0)
        except IncompleteError as error:
            if not any(error.texts):
                raise
            summaries = list(error.texts)
    return [
        example._replace(target=summary)
        for example, summary in zip(examples, summaries)
        if contains_phrase(summary, example.answers)
    ]


def has_hallucination(example: Example, context: str) -> bool:
    """Return whether the context has a sentence that is not in the passages.

    Args:
        example: The example.
        context: Its context. The last word may be truncated, and is ignored.
    """
    context = " ".join(context.split())
    for sentence in sorted(segment_passages(example.passages), key=len, reverse=True):
        context = context.replace(sentence, "\n\n")
    sentences = segment_passages([context.rpartition(" ")[0]])
    passages = " ".join(example.passages)
    return any(split_words(sentence) and not contains_phrase(passages, [sentence]) for sentence in sentences)
