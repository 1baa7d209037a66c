"""Retrieving passages for a question, and ranking their sentences."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from promptlab.core.devices import Device
from promptlab.core.environment import set_default_environment
from promptlab.core.errors import PromptlabError, check_counts
from promptlab.data.validation import validate_texts
from promptlab.evaluation.metrics import split_words
from promptlab.models.reranker import RerankerModel

# Importing bm25s sets its logger to DEBUG. It also starts JAX where that is installed, as on Colab, and JAX would
# preallocate three quarters of the GPU's memory.
_log_level = logging.getLogger("bm25s").level
with set_default_environment(XLA_PYTHON_CLIENT_PREALLOCATE="false"):
    import bm25s
logging.getLogger("bm25s").setLevel(_log_level)

# (questions, the distinct sentences of each) -> an array of scores for each question
Ranker = Callable[[Sequence[str], Sequence[Sequence[str]]], list[np.ndarray]]


class BM25:
    """A lexical retriever: it scores a document by the terms that it shares with the question, rare ones most.

    Args:
        documents: The texts to search. Duplicates are dropped.
    """

    def __init__(self, documents: Iterable[str]) -> None:
        # The documents themselves are kept, since those of `load_documents` know their source.
        documents = list(documents) if isinstance(documents, Iterator) else documents
        texts = [text for (text,) in validate_texts(documents, 1)]
        originals = [document if isinstance(document, str) else text for document, text in zip(documents, texts)]
        self.documents = list(dict.fromkeys(texts if isinstance(documents, pd.DataFrame) else originals))
        if not self.documents:
            raise PromptlabError("Give at least one document.")
        self._index = bm25s.BM25()
        self._index.index([split_words(text) or [text] for text in self.documents], show_progress=False)

    def compute_scores(self, question: str) -> np.ndarray:
        """Return the score of each document.

        Args:
            question: The query.
        """
        return self._index.get_scores(split_words(question) or [question])

    def search(self, questions: Iterable[str], k: int = 5) -> list[list[str]]:
        """Return each question's best documents, the best first. One that shares no term with it is never returned.

        Args:
            questions: The queries.
            k: The maximum number of documents for each.
        """
        check_counts(k=k)
        results = []
        for (question,) in validate_texts(questions, 1):
            scores = self.compute_scores(question)
            results.append([self.documents[i] for i in np.argsort(-scores, kind="stable")[:k] if scores[i] > 0])
        return results


class CrossEncoder:
    """A ranker that encodes the question and a sentence together. It is slower than BM25, and more accurate.

    Args:
        model: A hub name or a local directory.
        device: The device, or None to choose one.
        revision: The revision that the model must have.
    """

    def __init__(self, model: str | Path, device: Device = None, *, revision: str | None = None) -> None:
        try:
            self.reranker = RerankerModel(model, device, revision=revision)
        except PromptlabError as error:  # PRCA's parameter for this model is `ranker`
            raise PromptlabError(str(error).replace("model=", "ranker=")) from error
        self._scores: dict[tuple[str, str], float] = {}

    def __call__(self, questions: Sequence[str], all_sentences: Sequence[Sequence[str]]) -> list[np.ndarray]:
        """Score the sentences of all questions in shared batches.

        The previous call's scores are reused, since stage 1 ranks each input's sentences again for its target.

        Args:
            questions: The questions.
            all_sentences: The sentences of each.
        """
        groups = [[(question, text) for text in sentences] for question, sentences in zip(questions, all_sentences)]
        pairs = dict.fromkeys(pair for group in groups for pair in group)
        self._scores = {pair: score for pair, score in self._scores.items() if pair in pairs}
        missing = [pair for pair in pairs if pair not in self._scores]
        if missing:
            self._scores.update(zip(missing, self.reranker.score_pairs(missing).tolist()))
        return [np.array([self._scores[pair] for pair in group]) for group in groups]


def rank_with_bm25(questions: Sequence[str], all_sentences: Sequence[Sequence[str]]) -> list[np.ndarray]:
    """Score each question's sentences by BM25, with those sentences as the corpus. This is the default ranker.

    Args:
        questions: The questions.
        all_sentences: The distinct sentences of each.
    """
    return [
        BM25(sentences).compute_scores(question) if sentences else np.empty(0)
        for question, sentences in zip(questions, all_sentences)
    ]


def select_within_budget(scores: np.ndarray, lengths: Sequence[int], max_tokens: int) -> list[int]:
    """Return the indices of the highest-scoring items that fit together, best first. The best one is always selected.

    Args:
        scores: Each item's score.
        lengths: Each item's length in tokens.
        max_tokens: The budget.
    """
    selected: list[int] = []
    remaining_tokens = max_tokens
    for index in np.argsort(-scores, kind="stable").tolist():
        if lengths[index] <= remaining_tokens or not selected:
            selected.append(index)
            remaining_tokens -= lengths[index]
    return selected
