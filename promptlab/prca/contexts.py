"""Assembling a context from spans of the passages, within a token budget."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from promptlab.models.tokenization import tokenize, truncate_text
from promptlab.prca.examples import Example
from promptlab.prca.retrieval import rank_with_bm25
from promptlab.prca.segmentation import Span, join_spans, merge_spans, split_lines


class Context(NamedTuple):
    """What the generator reads in place of the passages.

    Args:
        text: The text.
        spans: Where it comes from, in source order. A freely generated text has none.
    """

    text: str
    spans: list[Span]


def build_context(passages: Sequence[str], segments: Iterable[Sequence[Span]]) -> Context:
    """Return the context that consists of the segments, in source order.

    Args:
        passages: The texts that the spans refer to.
        segments: The spans of each segment.
    """
    spans = merge_spans(passages, [span for segment in segments for span in segment])
    return Context(join_spans(passages, spans), spans)


def build_full_context(passages: Sequence[str]) -> Context:
    """Return the context that holds every passage unchanged, with an empty line between two.

    Args:
        passages: The texts.
    """
    return build_context(passages, [[Span(index, 0, len(text))] for index, text in enumerate(passages) if text.strip()])


def build_limited_context(
    example: Example, segments: Sequence[Sequence[Span]], tokenizer: PreTrainedTokenizerBase, max_tokens: int
) -> Context:
    """Return `build_context`'s result within a budget, by dropping the last segments.

    If the first segment alone is too long, it keeps the lines that match the question best, or else its start.

    Args:
        example: The question, and the passages that the spans refer to.
        segments: The spans of each segment, the most important segment first.
        tokenizer: Counts the tokens.
        max_tokens: The maximum length of the text.
    """
    segments = list(segments)
    while True:
        context = build_context(example.passages, segments)
        if len(tokenize(tokenizer, [context.text])[0]) <= max_tokens:
            return context
        segments.pop()
        if segments:
            continue
        lines = split_lines(example.passages, context.spans)
        if len(lines) > 2:  # two may be a table's row and its header, which belong together
            segments = [[line] for line in _rank_lines(example, lines)]
        else:
            excess = max(1, len(context.text.strip()) - len(truncate_text(tokenizer, context.text, max_tokens)))
            *spans, last = context.spans
            if last.end - excess > last.start:
                spans.append(last._replace(end=last.end - excess))
            segments = [spans]


def _rank_lines(example: Example, lines: Sequence[Span]) -> list[Span]:
    texts = {line: example.passages[line.passage_index][line.start : line.end].strip() for line in lines}
    distinct = list(dict.fromkeys(texts.values()))
    scores = dict(zip(distinct, rank_with_bm25([example.question], [distinct])[0]))
    return sorted(lines, key=lambda line: -scores[texts[line]])
