"""Metrics for generated text."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np
import regex

if TYPE_CHECKING:
    from rouge_score.scoring import Score

# Chinese, Japanese and the Southeast Asian scripts such as Thai (\p{lb=SA}) have no spaces, so each of their characters
# counts as a word. \p{M} covers the vowel signs of Hindi and Thai.
UNSPACED = r"\u3040-\u30ff\u3400-\u9fff\p{lb=SA}"
WORD = regex.compile(rf"(?V1)[{UNSPACED}]\p{{M}}*|[\p{{L}}\p{{N}}][[\p{{L}}\p{{N}}\p{{M}}]--[{UNSPACED}]]*")
# A minus is a sign only if no number comes before it: "5-3" holds 5 and 3.
NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])(?<![\d)] )[-−])?[$€£]?(?<![\d.])"
    r"(?P<digits>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)(?:/(?P<denominator>[1-9]\d*))?"
)
# What may follow the number in a reference answer. A word is not valid: it can change the value, as "million" does.
NUMBER_SUFFIX = re.compile(r"(?P<exponent>[eE][-+]?\d{1,2})?\s*[%°$€£]?\.?")
ANSWER_MARKER = re.compile(r"\\boxed\{|####|\banswer(?: is|:)", re.IGNORECASE)


def split_words(text: str) -> list[str]:
    """Return the lower-case words, in any script. For ASCII text this equals rouge-score's tokenizer.

    Args:
        text: The text to split.
    """
    return WORD.findall(unicodedata.normalize("NFKC", text).lower())


def compute_rouge_l(text: str, reference: str, measure: Callable[["Score"], float] = attrgetter("fmeasure")) -> float:
    """Return ROUGE-L, which scores the longest common subsequence of words.

    Args:
        text: The prediction.
        reference: The reference text.
        measure: Maps a score, which has `precision`, `recall` and `fmeasure`, to the result.
    """
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=split_words))
    return measure(scorer.score(reference, text)["rougeL"])


def contains_phrase(text: str, phrases: Iterable[str]) -> bool:
    """Return whether the text contains any of the phrases as whole words, ignoring case, punctuation and articles.

    Args:
        text: The text to search.
        phrases: The alternatives.
    """
    normalized = _normalize_phrase(text)
    return any(phrase.strip() and phrase in normalized for phrase in map(_normalize_phrase, phrases))


def _normalize_phrase(text: str) -> str:
    words = split_words(re.sub(r"(?<=\d),(?=\d{3}\b)", "", text))
    content_words = [word for word in words if word not in {"a", "an", "the"}]
    return f" {' '.join(content_words or words)} "


def compute_fact_recall(text: str, facts: Sequence[str]) -> float:
    """Return the fraction of the facts that the text contains, or NaN if there are none.

    Args:
        text: The text to search.
        facts: The expected phrases. "eight|8" is one fact with two spellings.
    """
    return float(np.mean([contains_phrase(text, fact.split("|")) for fact in facts])) if len(facts) else np.nan


def compute_repetition(text: str) -> float:
    """Return the fraction of word trigrams that occurred earlier in the text: near 0 for prose, near 1 for a loop.

    Args:
        text: The text to score.
    """
    words = split_words(text)
    trigrams = list(zip(words, words[1:], words[2:]))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


def parse_number(text: str) -> float | None:
    """Return the value of a text that is exactly one number, and None for any other text.

    Args:
        text: A reference answer, such as "1,200", "$5.00", "3/4", "-3°" or "1e-3".
    """
    text = text.strip().removeprefix("+")
    number = NUMBER.match(text)
    suffix = NUMBER_SUFFIX.fullmatch(text, number.end()) if number else None
    if not number or not suffix:
        return None
    return float(f"{_get_value(number):.15f}{suffix['exponent']}") if suffix["exponent"] else _get_value(number)


def extract_final_number(text: str) -> float | None:
    """Return the number that a reply announces ("the answer is 5"), or else its last number, or else None.

    Args:
        text: A model's reply.
    """
    *earlier, tail = ANSWER_MARKER.split(text)
    sentence = re.split(r"\n|\.\s", tail.strip())[0].rpartition("=")[2] if earlier else ""
    matches = list(NUMBER.finditer(sentence))[:1] or list(NUMBER.finditer(text))[-1:]
    return _get_value(matches[0]) if matches else None


def _get_value(number: re.Match[str]) -> float:
    sign = -1 if number["minus"] else 1
    return sign * float(number["digits"].replace(",", "")) / float(number["denominator"] or 1)
