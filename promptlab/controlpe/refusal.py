"""Refusal detection, and its metrics on answerable and unanswerable questions."""

import re

import pandas as pd

from promptlab.evaluation.metrics import contains_phrase, split_words

# English only. Its precision and recall are measured on data/refusal_labels.jsonl.
INDIRECT_REFUSAL = re.compile(
    r"\b(?:(?:does|do|did)(?: not|n't) (?:\w+ly )?"
    r"(?:mention|say|specify|provide|state|contain|give|answer|indicate|know)"
    r"|not (?:\w+ly )?(?:mentioned|specified|stated|provided|given|known|clear|available|in the (?:passage|text))"
    r"|no (?:\w+ )?(?:information|mention|answer)"
    r"|(?:cannot|can't|unable to|not possible to) (?:be )?(?:determine|answer|tell|say|provide)"
    r"|unanswerable|unclear|i'm sorry|i'm not sure)",
    re.IGNORECASE,
)


def classify_refusal(answer: str, phrase: str) -> str:
    """Return "explicit" if the answer starts with the phrase, "indirect" if it declines in other words, or "none".

    Args:
        answer: The model's answer.
        phrase: The refusal that the prompt asks for.
    """
    phrase_words = split_words(phrase)
    if phrase_words and split_words(answer)[: len(phrase_words)] == phrase_words:
        return "explicit"
    return "indirect" if INDIRECT_REFUSAL.search(answer.replace("’", "'")) else "none"


def score_refusals(answers: pd.DataFrame, phrase: str) -> pd.DataFrame:
    """Add a column for each rate. A row that is outside a rate's denominator holds NaN, so the mean is the rate.

    Args:
        answers: A table with `answer`, `answerable` and the gold `answers`.
        phrase: The refusal that the prompt asks for.
    """
    kind = answers["answer"].map(lambda answer: classify_refusal(answer, phrase))
    answerable = answers["answerable"]
    refused = kind != "none"
    correct = ~refused & pd.Series(list(map(contains_phrase, answers["answer"], answers["answers"])), answers.index)
    return answers.assign(
        refused=refused,
        explicit=kind == "explicit",
        indirect=kind == "indirect",
        false_refusals=refused.astype(float).where(answerable),
        recall=refused.astype(float).where(~answerable),
        precision=(~answerable).astype(float).where(refused),
        accuracy=correct.astype(float).where(answerable),
    )
