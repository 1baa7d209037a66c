"""ControlPE's three kinds of data. Each loader takes "bundled", a public data set's short name, or a file."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from promptlab.controlpe.conversations import CONVERSATION_KEYS, expand_conversations, parse_conversation
from promptlab.controlpe.templates import SYSTEM_KEYS
from promptlab.core.errors import PromptlabError
from promptlab.data.columns import Column, convert_to_text, convert_to_texts
from promptlab.data.sources import find_data_file, load_columns, load_public
from promptlab.data.splitting import SPLIT_COLUMN, draw_positions, split_table
from promptlab.evaluation.metrics import contains_phrase, parse_number

QUESTION = Column(
    [["question", "instruction", "prompt", "problem", "query", "questions", "instructions"], ["text"], ["input"]],
    alternative="messages",
    exclusive_names=["question", "text"],
)
CHAT_COLUMNS = {
    "messages": Column([[key] for key in CONVERSATION_KEYS], required=False, convert=parse_conversation),
    "system": Column([SYSTEM_KEYS], required=False),
}
# Encoding the passage is most of the cost of an answer, so the public sets keep their short passages.
MAX_PASSAGE_WORDS = {"squad": 100, "squad_v2": 160}
QUESTIONS_OF_EACH_KIND = 4  # for each passage of "squad"


class Splits(NamedTuple):
    """Three shuffled tables, so that the first rows of each are a random sample.

    Args:
        train: The rows to distil on.
        calibration: The rows to choose a strength on.
        test: The rows to report on.
    """

    train: pd.DataFrame
    calibration: pd.DataFrame
    test: pd.DataFrame

    def head(self, train: int, calibration: int, test: int) -> "Splits":
        """Return the first rows of each split.

        Args:
            train: The maximum number of training rows.
            calibration: The maximum number of calibration rows.
            test: The maximum number of test rows.
        """
        counts = (train, calibration, test)
        return Splits(*(split.head(count).reset_index(drop=True) for split, count in zip(self, counts)))


def load_instructions(data: str | Path = "bundled", seed: int = 0) -> Splits:
    """Load general instructions, as `question`, with the `facts` that a correct answer must contain (often none).

    Args:
        data: "bundled", "alpaca" or a file.
        seed: The seed of the split and of the row order.
    """
    if data == "alpaca":
        rows = load_public("tatsu-lab/alpaca", "train").head(11_000)
        table = pd.DataFrame({"question": (rows["instruction"] + "\n\n" + rows["input"]).str.strip()})
        table["facts"] = [[] for _ in table.index]
        # As in the paper, the test rows follow the first 10,000. Later rows replace the calibration rows in training.
        return Splits(table.drop(table.index[9_500:10_500]), table[9_500:10_000], table[10_000:10_500])
    columns = {
        "question": QUESTION,
        "facts": Column([["facts", "fact"]], required=False, may_be_numeric=True, convert=convert_to_texts),
        "input": Column([["input"]], required=False, may_be_numeric=True),
        "split": SPLIT_COLUMN,
    }
    table = _load_questions(find_data_file(data, "instructions", ["alpaca"]), columns)
    return _split(table, "question", (2, 1, 1), seed, data)


def load_document_questions(data: str | Path = "squad_v2", seed: int = 0) -> Splits:
    """Load rows of a `passage`, a `question` and its `answers`, which are empty if it is not `answerable`.

    Args:
        data: "bundled", a file, or a public set. Its unanswerable questions were asked about another article
            ("squad_easy") or another paragraph of the same article ("squad"), or written to deceive ("squad_v2").
        seed: The seed of the split and of the row order.
    """
    if data in ("squad", "squad_easy"):
        train = _load_squad("squad", "train")
        _, calibration, test = _split(_load_squad("squad", "validation"), "passage", (0, 1, 1), seed, data)
        return Splits(*(_add_misplaced_questions(split, data == "squad", seed) for split in (train, calibration, test)))
    if data == "squad_v2":
        _, calibration, test = _split(_load_squad("squad_v2", "validation"), "passage", (0, 1, 1), seed, data)
        # 80% are answerable, as in the paper; in training 50%, so that the teacher shows enough refusals.
        train = _sample_per_passage(_load_squad("squad_v2", "train"), 2, 2, seed)
        return Splits(train, _sample_per_passage(calibration, 4, 1, seed), _sample_per_passage(test, 4, 1, seed))
    columns = {
        "passage": Column([["passage", "context"], ["document"]]),
        "question": QUESTION,
        "answers": Column([["answers"], ["answer"]], may_be_numeric=True, convert=convert_to_texts),
        "split": SPLIT_COLUMN,
    }
    table = _load_questions(find_data_file(data, "document_questions", ["squad_easy", "squad", "squad_v2"]), columns)
    table["answerable"] = table["answers"].map(bool)
    return _split(table, "passage", (4, 3, 3), seed, data)


def load_word_problems(data: str | Path = "gsm8k", seed: int = 0) -> Splits:
    """Load rows of a `question` and the number that is its `solution`. Nothing is trained on them.

    Args:
        data: "bundled", "gsm8k" or a file.
        seed: The seed of the split and of the row order.
    """
    if data == "gsm8k":
        parts = [load_public("openai/gsm8k", split, "main").assign(split=split) for split in ("train", "test")]
        table = pd.concat(parts, ignore_index=True).rename(columns={"answer": "solution"})
        table["solution"] = table["solution"].map(_parse_solution)
    else:
        solution = Column([["answer"], ["solution"], ["result"]], may_be_numeric=True, convert=_parse_solution)
        columns = {"question": QUESTION, "solution": solution, "split": SPLIT_COLUMN}
        table = _load_questions(find_data_file(data, "word_problems", ["gsm8k"]), columns)
    return _split(table, "question", (0, 1, 1), seed, data)


def swap_passages(table: pd.DataFrame) -> pd.DataFrame:
    """Return the answerable questions, each with the next passage instead of its own, as after a retrieval miss.

    Args:
        table: A split from `load_document_questions`.
    """
    passages = table["passage"].unique()
    next_passage = dict(zip(passages, np.roll(passages, -1)))
    swapped = table[table["answerable"]].assign(passage=lambda rows: rows["passage"].map(next_passage))
    lacks_answer = [not contains_phrase(row.passage, row.answers) for row in swapped.itertuples()]
    swapped = swapped.loc[lacks_answer]
    return swapped.assign(answers=[[] for _ in swapped.index], answerable=False).reset_index(drop=True)


def _load_questions(path: str | Path, columns: dict[str, Column]) -> pd.DataFrame:
    """Load the columns, with `messages` and `system` where the file has them. An `input` is part of its question."""
    table = load_columns(path, CHAT_COLUMNS | columns)
    table = table.drop(columns=[name for name in CHAT_COLUMNS if not any(table[name])])
    if "input" in table:
        table["question"] = (table["question"] + "\n\n" + table.pop("input")).str.strip()
    table.index += 1  # error messages count a file's rows from 1
    table = expand_conversations(table)[table.columns]
    empty_rows = table.index[table["question"] == ""]
    if len(empty_rows):
        raise PromptlabError(f"Row {empty_rows[0]} of {path} has no question and no messages. Fill it in or delete it.")
    return table.reset_index(drop=True)


def _parse_solution(cell: object) -> float:
    number = parse_number(convert_to_text(cell).rpartition("####")[2])
    if number is None:
        raise ValueError("write one number and no words, like 1200.5")
    return number


def _load_squad(name: str, split: str) -> pd.DataFrame:
    rows = load_public(f"rajpurkar/{name}", split)
    rows = rows[rows["context"].str.split().str.len() <= MAX_PASSAGE_WORDS[name]]
    answers = rows["answers"].map(convert_to_texts)
    table = pd.DataFrame({"passage": rows["context"], "question": rows["question"], "answers": answers})
    return table.assign(answerable=answers.map(bool), article=rows["title"])


def _add_misplaced_questions(table: pd.DataFrame, from_same_article: bool, seed: int) -> pd.DataFrame:
    """Give each passage as many questions from another passage, whose answers it does not contain."""
    table = table.sample(frac=1, random_state=seed)
    if from_same_article:
        misplaced = [swap_passages(article) for _, article in table.groupby("article")]
    else:
        swapped = swap_passages(table)
        articles = dict(zip(table["passage"], table["article"]))
        misplaced = [swapped[swapped["article"] != swapped["passage"].map(articles)]]
    table = pd.concat([table, *misplaced], ignore_index=True)
    return _sample_per_passage(table, QUESTIONS_OF_EACH_KIND, QUESTIONS_OF_EACH_KIND, seed)


def _split(table: pd.DataFrame, by: str, weights: tuple[int, int, int], seed: int, source: str | Path) -> Splits:
    groups = table[by]
    if by == "question" and "messages" in table:  # "Why?" is another question after other turns
        groups = groups + table["messages"].map(lambda messages: str((messages or [])[:-1]))
    parts = split_table(table, draw_positions(groups, seed), weights, source)
    for name, part, weight in zip(Splits._fields, parts, weights):
        if weight and len(part) < 2:
            raise PromptlabError(f"The {name} split has {len(part)} rows and needs at least 2. Add more rows.")
    return Splits(*(_shuffle(part, by, seed) for part in parts))


def _shuffle(table: pd.DataFrame, by: str, seed: int) -> pd.DataFrame:
    """Shuffle, and keep rows with equal `by` values adjacent: questions on one passage share a prefix."""
    return table.iloc[draw_positions(table[by], seed).argsort(kind="stable")].reset_index(drop=True)


def _sample_per_passage(table: pd.DataFrame, answerable_count: int, unanswerable_count: int, seed: int) -> pd.DataFrame:
    """Sample equally from every passage that has enough questions, so that a passage does not predict the label."""
    table = table.sample(frac=1, random_state=seed)
    limits = np.where(table["answerable"], answerable_count, unanswerable_count)
    table = table[table.groupby(["passage", "answerable"]).cumcount() < limits]
    is_complete = table.groupby("passage")["question"].transform("size") == answerable_count + unanswerable_count
    return _shuffle(table[is_complete], "passage", seed)
