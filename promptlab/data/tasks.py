"""Few-shot classification tasks: the public ones, the bundled reviews, or the user's file."""

from collections.abc import Hashable, Iterable
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import regex

from promptlab.core.cache import compute_digest
from promptlab.core.errors import PromptlabError, build_name_error, check_counts
from promptlab.data.columns import Column, get_required_names, select_columns
from promptlab.data.parsing import normalize_name
from promptlab.data.sources import find_data_file, load_columns, load_public
from promptlab.data.splitting import SPLIT_COLUMN, get_stratified_positions, split_table
from promptlab.data.tables import input_files, read_rows
from promptlab.data.validation import Label, find_classes
from promptlab.evaluation.metrics import split_words


class Source(NamedTuple):
    """A public task's location and schema.

    Args:
        repository: The data set's name on the hub.
        config: Its configuration, if it has several.
        test: The split to report on. GLUE's test labels are not public.
        columns: The text column, or the two of a pair.
        labels: The class name for each value of the label column, or None if its values are the names.
        label_column: The label column.
    """

    repository: str
    config: str | None
    test: str
    columns: tuple[str, ...]
    labels: dict[Label, str] | None
    label_column: str = "label"


POLARITY: dict[Label, str] = {0: "negative", 1: "positive"}
INFERENCE: dict[Label, str] = {0: "entailment", 1: "neutral", 2: "contradiction"}
QUESTION_TYPES: dict[Label, str] = {
    "DESC": "description",
    "ENTY": "entity",
    "ABBR": "abbreviation",
    "HUM": "human",
    "LOC": "location",
    "NUM": "number",
}
GLUE = "nyu-mll/glue"
TASKS = {
    "sst2": Source("stanfordnlp/sst2", None, "validation", ("sentence",), POLARITY),
    "mr": Source("cornell-movie-review-data/rotten_tomatoes", None, "test", ("text",), POLARITY),
    "cr": Source("SetFit/CR", None, "test", ("text",), POLARITY),
    "mpqa": Source("jxm/mpqa", None, "test", ("sentence",), POLARITY),
    "subj": Source("SetFit/subj", None, "test", ("text",), {0: "objective", 1: "subjective"}),
    "trec": Source("SetFit/TREC-QC", None, "test", ("text",), QUESTION_TYPES, "label_coarse_original"),
    "mnli": Source(GLUE, "mnli", "validation_matched", ("premise", "hypothesis"), INFERENCE),
    "snli": Source("stanfordnlp/snli", None, "validation", ("premise", "hypothesis"), INFERENCE),
    "qnli": Source(GLUE, "qnli", "validation", ("question", "sentence"), {0: "entailment", 1: "not entailment"}),
    "mrpc": Source(GLUE, "mrpc", "validation", ("sentence1", "sentence2"), {0: "different", 1: "paraphrase"}),
    "banking77": Source("mteb/banking77", None, "test", ("text",), None, "label_text"),
}
MAX_FULL_DATA_DEV = 64  # rows of each class when k is None; at most a fifth of the rarest class
TEXT_NAMES = [["text"], ["sentence", "review", "text a", "text_a", "sentence1", "premise"], ["question"]]
SECOND_TEXT_NAMES = [["text b", "text_b", "sentence2", "hypothesis"], ["question"]]
LABEL_NAMES = [["label"], ["class", "category", "sentiment"]]
EMOJI = regex.compile(r"\p{Extended_Pictographic}|\p{Regional_Indicator}|[:;]-?[()]")


class Task(NamedTuple):
    """Three tables with the columns `text` (for pairs, a tuple of two) and `label`.

    Args:
        name: The task's short name, or its file.
        train: The training set.
        dev: The validation set.
        test: The test set.
    """

    name: str
    train: pd.DataFrame
    dev: pd.DataFrame
    test: pd.DataFrame

    @property
    def metric(self) -> str:
        """The name of the metric that `score` computes."""
        return "F1" if self.name == "mrpc" else "accuracy"

    @property
    def fingerprint(self) -> str:
        """A digest of the rows of all three splits."""
        return compute_digest(*(split.to_json() for split in (self.train, self.dev, self.test)))

    def head(self, n: int) -> "Task":
        """Return the task with the first training rows of each class, in the classes' proportions.

        Args:
            n: The number of training rows. A class that would have none gets one more.
        """
        by_class = self.train.groupby("label")["label"]
        position_in_class = (by_class.cumcount() + 0.5) / by_class.transform("size")
        is_kept = (position_in_class.rank(method="first") <= n) | ~self.train["label"].duplicated()
        return self._replace(train=self.train[is_kept].reset_index(drop=True))

    def score(self, predicted: Iterable[Label]) -> float:
        """Return the task's usual metric, from 0 to 1.

        Args:
            predicted: A label for each test row.
        """
        from sklearn import metrics

        if self.metric == "F1":
            return float(metrics.f1_score(self.test["label"], predicted, pos_label="paraphrase"))
        return float(metrics.accuracy_score(self.test["label"], predicted))


def load_task(
    name: str | Path,
    k: int | None = 16,
    seed: int = 13,
    n_test: int | None = None,
    *,
    text_column: str = "",
    label_column: str = "",
    classes: int | Iterable[str] | None = None,
) -> Task:
    """Load a classification task. Its test rows are the same for every `k` and `seed`.

    Args:
        name: A key of TASKS, "bundled", or a file. A file's `split` column is followed; without one, a third of
            each class is the test set, and equal texts stay in one split.
        k: The number of training rows of each class, and of dev rows. None uses every row.
        seed: The seed of the sample of training and dev rows.
        n_test: The maximum number of test rows.
        text_column: The file's text column, if it has no usual name. "first + second" names a pair.
        label_column: The file's label column, if it has no usual name.
        classes: The names of the classes to keep, or their number. A number gives the same random classes for every
            `seed`, and a larger one adds to them. None keeps all.
    """
    check_counts(k=1 if k is None else k, n_test=1 if n_test is None else n_test)
    is_public = name in TASKS
    pool, dev, test = _load_public_splits(str(name)) if is_public else _load_splits(name, text_column, label_column)
    labels = _select_classes(find_classes([*pool["label"], *dev["label"], *test["label"]]), classes)
    pool, dev, test = (split[split["label"].isin(labels)] for split in (pool, dev, test))
    pool = pool.sample(frac=1, random_state=seed)
    if dev.empty:
        dev_count = k or max(1, min(MAX_FULL_DATA_DEV, pool["label"].value_counts().min() // 5))
        dev = _sample_per_class(pool, labels, dev_count, name)
        dev_keys = {key for keys in dev["keys"] for key in keys}
        is_disjoint = pool["keys"].map(dev_keys.isdisjoint)
        if k is None and not is_public:  # duplicates follow their dev row, so that no row of a file is dropped
            dev = pd.concat([dev, pool[~is_disjoint].drop(dev.index)])
        pool = pool[is_disjoint]
    elif k:
        dev = dev.sample(frac=1, random_state=seed).groupby("label").head(k)
    sample = _sample_per_class(pool, labels, k or 1, name)  # with k=None, only checks that no class is missing
    train = sample if k else pool
    test = test.sample(frac=1, random_state=0).head(n_test or len(test))
    return Task(str(name), *(split[["text", "label"]].reset_index(drop=True) for split in (train, dev, test)))


def read_texts_to_label(path: str | Path, text_column: str = "") -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a file's table as it was typed, and the text or the pair of each row that has one.

    The file is recorded as an input, so `write_table` may only add columns to it.

    Args:
        path: The file.
        text_column: As for `load_task`.
    """
    columns = {name: column._replace(may_be_empty=True) for name, column in _get_text_columns(text_column).items()}
    rows = read_rows(path, get_required_names(columns), as_typed=True)
    segments = _get_segments(select_columns(rows, columns, path))
    input_files.add(Path(path).expanduser().resolve())
    return pd.DataFrame(rows, dtype=object), segments[(segments != "").all(axis=1)]


def _select_classes(all_classes: list[Label], classes: int | Iterable[str] | None) -> list[Label]:
    if classes is None:
        return all_classes
    if isinstance(classes, Integral) and 2 <= int(classes) <= len(all_classes):
        return sorted(pd.Series(all_classes).sample(frac=1, random_state=0).head(classes))
    if isinstance(classes, str) or not isinstance(classes, Iterable):
        raise PromptlabError(
            f"classes must be a list of class names or an integer from 2 to {len(all_classes)}, not {classes!r}."
        )
    names = [str(name) for name in classes]  # a file's labels are strings, even if they are numbers
    for name in names:
        if name not in all_classes:
            raise build_name_error("class", name, map(str, all_classes))
    return find_classes(names)


def _get_text_columns(text_column: str) -> dict[str, Column]:
    if not text_column:
        second = Column(SECOND_TEXT_NAMES, required=False, non_index_names=SECOND_TEXT_NAMES[0])
        return {"text": Column(TEXT_NAMES), "second": second}
    names = map(normalize_name, text_column.split(" + ", 1))
    return {key: Column([[name]], may_be_numeric=True) for key, name in zip(("text", "second"), names)}


def _get_segments(table: pd.DataFrame) -> pd.DataFrame:
    is_pair = "second" in table and (table["second"] != "").any()
    return table[["text", "second"] if is_pair else ["text"]]


def _load_splits(name: str | Path, text_column: str, label_column: str) -> list[pd.DataFrame]:
    """Return a file's splits. Two rows are duplicates only if all of their segments are equal."""
    label = Column([[normalize_name(label_column)]] if label_column else LABEL_NAMES, may_be_numeric=True)
    columns = _get_text_columns(text_column) | {"label": label, "split": SPLIT_COLUMN}
    rows = load_columns(find_data_file(name, "reviews", TASKS), columns)
    segments = _get_segments(rows)
    is_incomplete = (segments == "").any(axis=1)
    if is_incomplete.any():
        raise PromptlabError(
            f"Row {is_incomplete.idxmax() + 1} of {name} has one text, and other rows have a pair. Fill it in, or "
            "name a single column with text_column."
        )
    table = _build_table(segments, rows["label"]).assign(split=rows["split"]).sample(frac=1, random_state=0)
    positions = get_stratified_positions(table["keys"], table["label"])
    table["keys"] = [(keys,) for keys in table["keys"]]
    return split_table(table, positions, (2, 0, 1), name)


def _load_public_splits(name: str) -> list[pd.DataFrame]:
    """Return a public task's splits: the training rows that are not among the test rows, no dev rows, and those."""
    source = TASKS[name]
    tables = []
    for split in ("train", source.test):
        rows = load_public(source.repository, split, source.config)
        segments = rows[list(source.columns)].map(str.strip)
        labels = rows[source.label_column]
        table = _build_table(segments, labels.map(source.labels) if source.labels else labels)
        tables.append(table[table["label"].notna() & (segments != "").all(axis=1)])  # SNLI has unlabelled rows
    pool, test = tables
    if name == "sst2":  # most of its training rows are phrases, and the test rows are sentences
        pool = pool[pool["text"].str.contains(r" [.!?]$")]
    return [pool[~pool["keys"].isin(set(test["keys"]))], pool.head(0), test]


def _build_table(segments: pd.DataFrame, labels: pd.Series) -> pd.DataFrame:
    """Return the columns `text`, `label` and `keys`. Rows that share a key must not be in both train and dev."""
    examples = list(segments.itertuples(index=False, name=None))
    texts = segments.iloc[:, 0] if segments.shape[1] == 1 else examples
    keys = [tuple(map(_normalize_text, example)) for example in examples]
    return pd.DataFrame({"text": texts, "label": labels, "keys": keys})


def _normalize_text(text: str) -> str:
    """Return a key that is equal for texts that differ only in case, spaces or punctuation."""
    return " ".join(split_words(text) + EMOJI.findall(text)) or text


def _sample_per_class(pool: pd.DataFrame, classes: list[Label], count: int, name: str | Path) -> pd.DataFrame:
    """Return the first `count` rows of each class that share no key."""
    remaining = dict.fromkeys(classes, count)
    used_keys: set[Hashable] = set()
    indices = []
    for index, label, keys in zip(pool.index, pool["label"], pool["keys"]):
        if remaining[label] and used_keys.isdisjoint(keys):
            used_keys.update(keys)
            remaining[label] -= 1
            indices.append(index)
    for label in classes:
        if remaining[label]:
            raise PromptlabError(
                f"{name} has too few different texts labelled {label!r} for the training, dev and test sets. "
                "Lower k, add rows, or correct the label."
            )
    return pool.loc[indices]
