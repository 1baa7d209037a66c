"""Scoring free-text answers to word problems."""

import pandas as pd

from promptlab.evaluation.metrics import extract_final_number


def score_solutions(answers: pd.DataFrame) -> pd.DataFrame:
    """Add the columns `correct` and `no_number`. An answer that contains no number is incorrect.

    Args:
        answers: A table with `answer` and the numeric `solution`.
    """
    numbers = answers["answer"].map(extract_final_number).astype(float)
    return answers.assign(correct=(numbers - answers["solution"]).abs() < 1e-6, no_number=numbers.isna())
