"""The generator as a reader: it answers a question from a context, and only the text of its answer is scored."""

import contextlib
import math
import shutil
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
import regex

from promptlab.core.cache import ResultCache, compute_digest, find_cache_key, get_unfinished_directory
from promptlab.core.progress import report_resume
from promptlab.evaluation.metrics import compute_rouge_l, contains_phrase, split_words
from promptlab.generation.base import (
    Generator,
    IncompleteError,
    TextFunction,
    call_generator,
    get_first_line,
    retain_results,
)
from promptlab.prca.examples import Example

INSTRUCTION = "Answer the question in a few words."

RewardFunction = Callable[[Sequence[Example], Sequence[str]], Sequence[float]]  # (examples, contexts) -> rewards


def format_reader_prompt(question: str, context: str) -> str:
    """Return the prompt that the generator gets.

    Args:
        question: The question.
        context: The context, which may be empty.
    """
    context_section = f"Context: {context}\n\n" if context else ""
    return f"{INSTRUCTION}\n\n{context_section}Question: {question}\nAnswer:"


class Reader:
    """Sends each distinct prompt to a generator once. A call that fails raises, and so is never scored.

    A server may refuse a prompt, as a content filter does. That is an error only once it has refused more than half
    of the questions so far.

    Args:
        generator: A generator, or a function from a list of prompts to a list of texts.
        cache: Where the answers are kept. The default is in memory.
    """

    def __init__(self, generator: Generator | TextFunction, cache: ResultCache | None = None) -> None:
        self.generator = generator
        self.cache = cache or ResultCache()
        self._refused_keys: set[str] = set()
        self._is_answered: dict[str, bool] = {}  # by question: whether any of its prompts got an answer

    def generate_answers(self, examples: Sequence[Example], contexts: Sequence[str]) -> list[str | None]:
        """Return the first line of each reply, without its reasoning block, or None where the prompt was refused.

        Args:
            examples: The examples.
            contexts: A context for each.
        """
        prompts = [format_reader_prompt(item.question, text) for item, text in zip(examples, contexts, strict=True)]
        keys = list(map(compute_digest, prompts))
        missing = {
            key: prompt
            for key, prompt in zip(keys, prompts)
            if key not in self.cache.entries and key not in self._refused_keys
        }
        refusal = None
        try:
            replies = call_generator(self.generator, list(missing.values()), temperature=0.0, one_line=True)
        except IncompleteError as error:
            refusal = error
            replies = list(error.texts)
        for key, reply in zip(missing, replies):
            if refusal and not reply:
                self._refused_keys.add(key)
            else:
                self.cache.add(key, get_first_line(reply))

        for example, key in zip(examples, keys):
            self._is_answered[example.question] = self._is_answered.get(example.question) or key in self.cache.entries
        if refusal and sum(self._is_answered.values()) < len(self._is_answered) / 2:
            raise refusal
        return [self.cache.entries.get(key) for key in keys]

    def compute_rewards(self, examples: Sequence[Example], contexts: Sequence[str]) -> list[float]:
        """Return the ROUGE-L of each answer, or NaN where the prompt was refused.

        Args:
            examples: The examples.
            contexts: A context for each.
        """
        return _score_answers(compute_answer_rouge_l, self.generate_answers(examples, contexts), examples)


@contextlib.contextmanager
def open_reward_function(
    generators: Sequence[Generator | TextFunction], examples: Sequence[Example]
) -> Iterator[RewardFunction]:
    """Yield the generators' mean reward as a function. Their answers stay on disk until the block succeeds.

    Args:
        generators: The generators. The answers of one that cannot be identified stay in memory only.
        examples: The training set. A later run on the same set reuses the answers, whatever its hyperparameters.
    """
    keys = [find_cache_key("reader", generator, examples) for generator in generators]
    directories = [get_unfinished_directory(key) if key else None for key in keys]
    readers = [Reader(generator, ResultCache(directory)) for generator, directory in zip(generators, directories)]
    saved_count = sum(len(reader.cache.entries) for reader in readers)
    if saved_count:
        report_resume("generator answers", saved_count)

    def compute_mean_rewards(batch: Sequence[Example], contexts: Sequence[str]) -> list[float]:
        return np.mean([reader.compute_rewards(batch, contexts) for reader in readers], axis=0).tolist()

    with contextlib.ExitStack() as stack:
        for generator in generators:
            stack.enter_context(retain_results(generator))
        yield compute_mean_rewards
    for directory in filter(None, directories):
        shutil.rmtree(directory, ignore_errors=True)


def compute_answer_rouge_l(answer: str, reference: str) -> float:
    """Return the paper's ROUGE-L: the length of the longest common subsequence of words over the longer length.

    Args:
        answer: The generator's answer.
        reference: A correct answer.
    """
    return compute_rouge_l(answer, reference, lambda score: min(score.precision, score.recall))


def compute_exact_match(answer: str, reference: str) -> float:
    """Return SQuAD's exact match: 1 if the answers are equal but for case, punctuation and articles.

    Args:
        answer: The generator's answer.
        reference: A correct answer.
    """
    return float(_normalize_answer(answer) == _normalize_answer(reference))


def compute_f1(answer: str, reference: str) -> float:
    """Return SQuAD's F1 of the words that the answers share.

    Args:
        answer: The generator's answer.
        reference: A correct answer.
    """
    answer_words = Counter(_normalize_answer(answer))
    reference_words = Counter(_normalize_answer(reference))
    word_count = answer_words.total() + reference_words.total()
    return 2 * (answer_words & reference_words).total() / word_count if word_count else 1.0


def compute_containment(answer: str, reference: str) -> float:
    """Return 1 if the answer contains the reference. Unlike F1, this does not penalize a wordy answer.

    Args:
        answer: The generator's answer.
        reference: A correct answer.
    """
    return float(contains_phrase(answer, [reference]))


METRICS = {
    "EM": compute_exact_match,
    "F1": compute_f1,
    "ROUGE-L": compute_answer_rouge_l,
    "containment": compute_containment,
}


def compare_contexts(
    examples: Sequence[Example],
    contexts: Mapping[str, Sequence[str]],
    generator: Generator | TextFunction,
    count_tokens: Callable[[Sequence[str]], list[int]],
) -> pd.DataFrame:
    """Return a row for each kind of context and each question, with its scores and, if F1 is under 0.5, the `fault`.

    `answer kept` is 1 where the context holds an answer, and `containment` where the generator's reply does.
    A question with a refused prompt has NaN scores for every kind, so that all means cover the same questions.

    Args:
        examples: The examples.
        contexts: A context for each example, by the name of their kind.
        generator: A generator, or a function from a list of prompts to a list of texts.
        count_tokens: Returns the length of each text.
    """
    questions = [example.question for example in examples]
    tables = []
    with retain_results(generator):
        for name, texts in contexts.items():
            start_time = time.monotonic()
            answers = Reader(generator).generate_answers(examples, texts)
            seconds = (time.monotonic() - start_time) / len(texts)
            table = pd.DataFrame({"context": name, "question": questions, "text": texts, "answer": answers})
            for column, metric in METRICS.items():
                table[column] = _score_answers(metric, answers, examples)
            table["answer kept"] = _score_answers(compute_containment, texts, examples)
            table["fault"] = list(map(_classify_error, examples, texts, table["F1"]))
            tables.append(table.assign(tokens=count_tokens(texts), seconds=seconds))

    is_refused = pd.concat([table["answer"] for table in tables], axis=1).isna().any(axis=1)
    if is_refused.any():
        message = f"The generator refused {is_refused.sum()} of {len(examples)} questions. They are not scored."
        warnings.warn(message, stacklevel=2)
        for table in tables:
            table.loc[is_refused, list(METRICS)] = math.nan
            table.loc[is_refused, "fault"] = "prompt refused"
    return pd.concat(tables, ignore_index=True)


def contains_evidence(example: Example, text: str) -> bool:
    """Return whether the text contains every supporting sentence or, if none is known, an answer.

    Args:
        example: The example.
        text: A context or passages.
    """
    if example.supporting:
        return all(contains_phrase(text, [sentence]) for sentence in example.supporting)
    return contains_phrase(text, example.answers)


def _score_answers(
    metric: Callable[[str, str], float], answers: Sequence[str | None], examples: Sequence[Example]
) -> list[float]:
    return [
        math.nan if answer is None else max(metric(answer, reference) for reference in example.answers)
        for answer, example in zip(answers, examples)
    ]


def _classify_error(example: Example, context: str, f1: float) -> str:
    if f1 >= 0.5:
        return ""
    if not contains_evidence(example, " ".join(example.passages)):
        return "retrieval missed"
    return "generator got it wrong" if contains_evidence(example, context) else "adapter dropped the answer"


def _normalize_answer(text: str) -> list[str]:
    return [word for word in split_words(regex.sub(r"\p{P}", "", text)) if word not in ("a", "an", "the")]
