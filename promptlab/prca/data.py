"""Questions with retrieved passages: SQuAD, HotpotQA, TopiOCQA, the bundled set, or the user's files."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from promptlab.core.errors import PromptlabError
from promptlab.data.columns import Column, convert_to_texts
from promptlab.data.parsing import Record
from promptlab.data.sources import find_data_file, load_columns, load_public
from promptlab.data.splitting import SPLIT_COLUMN, draw_positions, split_table
from promptlab.prca.documents import MARKDOWN_SUFFIXES, load_documents
from promptlab.prca.examples import validate_examples

Retriever = Callable[[list[str]], list[list[str]]]  # questions -> the passages of each
PASSAGE = Column([["passage", "context"], ["document", "text"]])


class Questions(NamedTuple):
    """Three shuffled lists of dicts, as `PRCA` takes them.

    Args:
        train: The training set.
        dev: The validation set.
        test: The test set.
    """

    train: list[Record]
    dev: list[Record]
    test: list[Record]

    def split_stages(self, n_extraction: int, n_reward: int) -> tuple[list[Record], list[Record]]:
        """Return disjoint training rows for the two stages: stage 2 learns little from rows that stage 1 has fitted.

        Args:
            n_extraction: The maximum number of rows for stage 1.
            n_reward: The maximum number of rows for stage 2, which gets at most two fifths of all.
        """
        reward_count = min(n_reward, math.ceil(len(self.train) * 2 / 5))
        return self.train[reward_count:][:n_extraction], self.train[:reward_count]


def load_questions(
    data: str | Path,
    k: int = 3,
    sizes: tuple[int, int, int] = (2000, 100, 300),
    documents: str | Path | None = None,
    retriever: Retriever | None = None,
) -> Questions:
    """Load questions and their answers, and retrieve passages for each.

    Args:
        data: "squad", "hotpotqa", "topiocqa", "bundled", or a file of questions, answers and perhaps passages.
            A file's `split` column is followed; without one, the questions on a passage stay in one split.
        k: The maximum number of passages that BM25 retrieves for each question.
        sizes: The maximum numbers of train, dev and test rows. With a 0, a file's rows go to the other splits.
        documents: More passages to search: a table, or a directory of Markdown and text files.
        retriever: A function to use instead of BM25.
    """
    if len(sizes) != 3 or not all(isinstance(size, Integral) and size >= 0 for size in sizes) or not any(sizes):
        raise PromptlabError(f"sizes must be three integers of at least 0, for train, dev and test, not {sizes!r}.")
    splits = _load_public_splits(str(data)) if data in PUBLIC_LOADERS else _load_splits(data, sizes)
    samples = [split.sample(frac=1, random_state=0).head(size) for split, size in zip(splits, sizes)]
    for name, sample, size in zip(Questions._fields, samples, sizes):
        if size and sample.empty:
            raise PromptlabError(
                f"{data} has no answered question for the {name} split. Give at least six, on different passages, "
                "or set that split's entry in sizes to 0."
            )
    if retriever is None:
        held_out = pd.concat(splits[1:]).sort_index()
        corpus = [text for table in (samples[0], held_out) for texts in table["sources"] for text in texts]
        if documents:
            corpus += _load_passages(Path(documents).expanduser())
        if not corpus:
            raise PromptlabError(f"{data} has no passage column. Add one, or give documents.")
        from promptlab.prca.retrieval import BM25  # it imports torch

        retriever = partial(BM25(corpus).search, k=k)
    return Questions(*(_retrieve_passages(sample, retriever) for sample in samples))


def _load_passages(path: Path) -> Sequence[str]:
    if path.is_dir() or path.suffix.lower() in MARKDOWN_SUFFIXES:
        return load_documents(path)
    return load_columns(path, {"passage": PASSAGE})["passage"].tolist()


def _retrieve_passages(table: pd.DataFrame, retriever: Retriever) -> list[Record]:
    if table.empty:
        return []
    rows = table.drop(columns=["group", "sources"]).assign(passages=None).to_dict("records")
    retrieved = retriever([example.question for example in validate_examples(rows)])
    return [row | {"passages": list(passages)} for row, passages in zip(rows, retrieved, strict=True)]


def _load_splits(data: str | Path, sizes: tuple[int, int, int]) -> list[pd.DataFrame]:
    columns = {
        "question": Column([["question", "query"]]),
        "answers": Column([["answers"], ["answer"]], may_be_numeric=True, convert=convert_to_texts),
        "passage": PASSAGE._replace(required=False),
        "split": SPLIT_COLUMN,
    }
    rows = load_columns(find_data_file(data, "document_questions", PUBLIC_LOADERS), columns)
    sources = [[passage] if passage else [] for passage in rows["passage"]]
    groups = rows["passage"].where(rows["passage"] != "", rows["question"])
    table = _build_table(rows["question"], rows["answers"], sources, groups)
    if len(table) < len(rows) and data != "bundled":
        count = len(rows) - len(table)
        warnings.warn(f"PRCA cannot use the rows of {data} that have no answer: {count} of {len(rows)}.", stacklevel=3)
    table["split"] = rows["split"].loc[table.index]
    weights = (3 * bool(sizes[0]), 1 * bool(sizes[1]), 2 * bool(sizes[2]))
    return split_table(table, draw_positions(table["group"], seed=0), weights, data)


def _load_public_splits(name: str) -> list[pd.DataFrame]:
    """Return the training split, a third of the validation split's groups as dev, and the rest as test."""
    load_split = PUBLIC_LOADERS[name]
    held_out = load_split("validation")
    groups = held_out["group"].drop_duplicates().sample(frac=1, random_state=0)
    is_dev = held_out["group"].isin(groups.head(math.ceil(len(groups) / 3)))
    return [load_split("train"), held_out[is_dev], held_out[~is_dev]]


def _load_squad(split: str) -> pd.DataFrame:
    rows = load_public("rajpurkar/squad", split)
    sources = [[context] for context in rows["context"]]
    return _build_table(rows["question"], rows["answers"].map(convert_to_texts), sources, rows["title"])


def _load_hotpotqa(split: str) -> pd.DataFrame:
    rows = load_public("hotpotqa/hotpot_qa", split, "distractor")
    sources = []
    supporting = []
    for context, facts in zip(rows["context"], rows["supporting_facts"]):
        paragraphs = dict(zip(context["title"], map(list, context["sentences"])))
        sources.append(["".join(sentences) for sentences in paragraphs.values() if sentences])
        # A slice, because a few sentence indices are out of range.
        evidence = [paragraphs[title][index : index + 1] for title, index in zip(facts["title"], facts["sent_id"])]
        supporting.append([sentences[0].strip() for sentences in evidence if sentences])
    answers = [[answer] for answer in rows["answer"]]
    return _build_table(rows["question"], answers, sources, rows["id"]).assign(supporting=supporting)


def _load_topiocqa(split: str) -> pd.DataFrame:
    """Written from a description of the files, and not tested on them."""
    split = split.replace("validation", "valid")
    rows = load_public("McGill-NLP/TopiOCQA", split, file=f"data/topiocqa_{split}.jsonl")
    rows = rows[rows["Answer"] != "UNANSWERABLE"]
    answers = []
    for answer, additional in zip(rows["Answer"], rows["Additional_answers"]):
        others = [item["Answer"] for item in additional] if isinstance(additional, list) else []
        answers.append([answer, *(other for other in others if other != "UNANSWERABLE")])
    sources = [[passage["text"]] for passage in rows["Gold_passage"]]
    first_questions = [[*history, question][0] for history, question in zip(rows["Context"], rows["Question"])]
    return _build_table(rows["Question"], answers, sources, first_questions).assign(history=rows["Context"])


def _build_table(
    questions: pd.Series, answers: Iterable[list[str]], sources: list[list[str]], groups: Iterable[str]
) -> pd.DataFrame:
    """Return the answered rows. `sources` are the passages that a row adds to the corpus; a `group` is never split."""
    table = pd.DataFrame({"question": questions, "answers": answers, "sources": sources, "group": groups})
    return table[table["answers"].map(bool)].copy()


PUBLIC_LOADERS = {"squad": _load_squad, "hotpotqa": _load_hotpotqa, "topiocqa": _load_topiocqa}
