import json

import pandas as pd
import pytest

import promptlab as pl
from promptlab.data.tasks import TASKS, read_texts_to_label
from promptlab.pcp.published import PROMPTS


@pytest.mark.parametrize("name", PROMPTS)
def test_public_tasks_in_the_hubs_schemas(name, tmp_path, monkeypatch):
    source = TASKS[name]
    directory = tmp_path / source.repository / (source.config or "")
    directory.mkdir(parents=True)
    labels = [*source.labels, -1]
    for split, numbers in (("train", range(300)), (source.test, range(280, 330))):
        rows = [
            {source.label_column: labels[i % len(labels)]}
            | {column: f"{column} {i // (len(source.columns) - n)} . " for n, column in enumerate(source.columns)}
            for i in numbers
        ]
        (directory / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    monkeypatch.setenv("PROMPTLAB_DATA", str(tmp_path))

    task = pl.load_task(name, k=8)
    other = pl.load_task(name, k=4, seed=21)
    for part in (task.train, task.dev):
        assert part["label"].value_counts().to_dict() == dict.fromkeys(PROMPTS[name].label_words, 8)
    assert pd.concat([task.train, task.dev])["text"].explode().is_unique
    assert not set(task.test["text"]) & {*task.train["text"], *task.dev["text"]}
    assert task.test.equals(other.test)
    assert task.test["label"].notna().all()
    assert task.score(task.test["label"]) == 1


@pytest.fixture
def banking77(tmp_path, monkeypatch):
    """Six intents in the hub's schema, sorted by label as the published files are."""
    intents = ["Refund_not_showing_up", "age_limit", "atm_support", "card_arrival", "change_pin", "pin_blocked"]
    (tmp_path / "mteb/banking77").mkdir(parents=True)
    for split in ("train", "test"):
        rows = [{"text": f"{split} {name} {i}", "label": 0, "label_text": name} for name in intents for i in range(8)]
        pl.write_table(tmp_path / f"mteb/banking77/{split}.jsonl", pd.DataFrame(rows))
    monkeypatch.setenv("PROMPTLAB_DATA", str(tmp_path))
    return intents


def test_banking77_has_the_intent_names_as_labels(banking77):
    task = pl.load_task("banking77", k=2)
    assert task.train["label"].value_counts().to_dict() == dict.fromkeys(banking77, 2)
    assert len(task.test) == 48


def test_class_count_selects_the_same_classes_for_every_seed(banking77):
    first, second = (pl.load_task("banking77", 2, seed, classes=3) for seed in (0, 1))
    selected = set(first.train["label"])
    assert len(selected) == 3
    assert all(set(split["label"]) == selected for split in (*first[1:], *second[1:]))
    assert first.test.equals(second.test)
    assert selected < set(pl.load_task("banking77", 2, classes=4).train["label"])


def test_class_names_are_selected_before_n_test_applies(banking77):
    task = pl.load_task("banking77", 2, n_test=12, classes=["change_pin", "age_limit"])
    assert set(task.train["label"]) == set(task.test["label"]) == {"age_limit", "change_pin"}
    assert len(task.test) == 12


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        *[(value, "an integer from 2 to 6") for value in (1, 7, 2.5, "age_limit")],
        (["age_limit"], "at least two classes"),
        (["age_limit", "change_pen"], "Did you mean 'change_pin'"),
    ],
)
def test_invalid_classes_are_refused(banking77, classes, message):
    with pytest.raises(pl.PromptlabError, match=message):
        pl.load_task("banking77", 2, classes=classes)


def test_seeds_sample_size_and_full_data():
    first, again, other = (pl.load_task("bundled", seed=seed) for seed in (13, 13, 21))
    assert first.fingerprint == again.fingerprint != other.fingerprint
    assert pl.load_task("bundled", n_test=10).test.equals(first.test.head(10))
    full = pl.load_task("bundled", k=None)
    assert pd.concat([full.train, full.dev, full.test])["text"].nunique() == sum(map(len, full[1:])) == 480


def test_pairs_in_a_file_and_too_few_of_them(tmp_path):
    path = tmp_path / "mine.csv"
    rows = "".join(f"A{i};B{i};{'NA' if i % 2 else '007'}\n" for i in range(24))
    path.write_text("Premise;Hypothesis;Label\n" + rows, encoding="utf-8")
    task = pl.load_task(path, k=4)
    assert set(task.train["label"]) == {"NA", "007"}
    assert all(a[1:] == b[1:] for a, b in task.train["text"])
    with pytest.raises(pl.PromptlabError, match="too few different texts labelled '007'"):
        pl.load_task(path, k=5)
    with pytest.raises(pl.PromptlabError, match="Did you mean 'sst2'"):
        pl.load_task("sst-2")


def test_an_accent_typed_in_two_ways_is_one_label(tmp_path):
    labels = ["thé", "the\u0301", "café"] * 9
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"t{i},{x}\n" for i, x in enumerate(labels)), "utf-8")
    assert set(pl.load_task(tmp_path / "a.csv", k=2).train["label"]) == {"thé", "café"}


def test_the_first_rows_of_a_task_keep_every_class(tmp_path):
    labels = ["usual"] * 500 + ["rare"] * 6
    pd.DataFrame({"text": [f"Row {i}" for i in range(506)], "label": labels}).to_csv(tmp_path / "rows.csv", index=False)
    task = pl.load_task(tmp_path / "rows.csv", None)
    assert task.head(4).train["label"].tolist() == ["usual"] * 4 + ["rare"]
    pd.testing.assert_frame_equal(task.head(len(task.train)).train, task.train)


@pytest.mark.parametrize("seed", range(3))
def test_the_first_rows_of_a_task_keep_the_class_proportions(tmp_path, seed):
    """Dev takes a rare class's rows from far down the pool, so the training rows open with the usual class alone."""
    labels = ["usual"] * 2700 + ["rare"] * 300
    pd.DataFrame({"text": [f"Row {i}" for i in range(3000)], "label": labels}).to_csv(tmp_path / "a.csv", index=False)
    task = pl.load_task(tmp_path / "a.csv", None, seed)
    fraction = (task.train["label"] == "rare").mean()
    for n in (50, 300, 1000):
        head = task.head(n).train
        assert (len(head), (head["label"] == "rare").sum()) == (n, pytest.approx(n * fraction, abs=1))


def write_rows(tmp_path, **columns):
    pd.DataFrame(columns).to_csv(tmp_path / "rows.csv", index=False)
    return tmp_path / "rows.csv"


def test_the_bundled_rows_are_those_of_the_first_release():
    assert pl.load_task("bundled").fingerprint == "b2b167f5445c2e9ee409"


@pytest.mark.parametrize("k", [None, 4])
@pytest.mark.parametrize("dev_mark", ["train", "Validation"])
def test_a_split_column_is_followed(tmp_path, k, dev_mark):
    marks = ["test"] * 30 + [dev_mark] * 20 + ["train"] * 50
    texts = [f"{mark} {index}" for index, mark in enumerate(marks)]
    task = pl.load_task(write_rows(tmp_path, text=texts, label=["a", "b"] * 50, split=marks), k)
    assert sorted(task.test["text"]) == sorted(texts[:30])
    assert task.train["text"].str.startswith("train").all()
    assert task.dev["text"].str.startswith(dev_mark).all()
    assert len(task.train) + len(task.dev) == (16 if k else 70)


@pytest.mark.parametrize(
    ("marks", "message"),
    [(["train"] * 8, "marks no row as test"), (["train", "test", ""] + ["test"] * 5, "Row 3 has the split ''")],
)
def test_an_incomplete_split_column_is_refused(tmp_path, marks, message):
    with pytest.raises(pl.PromptlabError, match=message):
        pl.load_task(write_rows(tmp_path, text=list("abcdefgh"), label=["x", "y"] * 4, split=marks), 1)


@pytest.mark.parametrize("k", [None, 1])
def test_a_class_with_no_training_row_is_refused(tmp_path, k):
    marks = ["train", "dev", "dev", "test"]
    with pytest.raises(pl.PromptlabError, match="too few different texts labelled 'y'"):
        pl.load_task(write_rows(tmp_path, text=list("abcd"), label=list("xxyy"), split=marks), k)


def test_every_answer_to_a_repeated_question_is_in_a_split(tmp_path):
    pairs = [(f"Answer {index}", f"Question {index % 200}") for index in range(3000)]
    answers, questions = zip(*pairs)
    task = pl.load_task(write_rows(tmp_path, text=answers, question=questions, label=["a", "b", "b"] * 1000), None)
    assert sorted(pd.concat(task[1:])["text"]) == sorted(pairs)
    assert len(task.dev) == 128


def test_duplicates_are_kept_and_stay_in_one_split(tmp_path):
    texts = [form.format(index) for index in range(60) for form in ("Film {}", "film {}!", "Film {}")]
    task = pl.load_task(write_rows(tmp_path, text=texts, label=["a"] * 90 + ["b"] * 90), None)
    assert sorted(pd.concat(task[1:])["text"]) == sorted(texts)
    assert sum(split["text"].str.extract(r"(\d+)")[0].nunique() for split in task[1:]) == 60


def test_texts_that_differ_only_by_emoji_are_different(tmp_path):
    texts = [f"The food {chr(0x1F600 + index)}" for index in range(24)]
    task = pl.load_task(write_rows(tmp_path, text=texts, label=["a", "b"] * 12), k=4)
    assert sorted(pd.concat(task[1:])["text"]) == texts


def test_a_column_of_numbers_is_not_a_text(tmp_path):
    texts = [f"Text {index}" for index in range(12)]
    path = write_rows(tmp_path, question=range(12), text=texts, label=["a", "b"] * 6)
    assert sorted(pd.concat(pl.load_task(path, None)[1:])["text"]) == sorted(texts)
    assert read_texts_to_label(path)[1].to_numpy().tolist() == [[text] for text in texts]
    path = write_rows(tmp_path, question=range(12), instruction=texts, label=["a", "b"] * 6)
    with pytest.raises(pl.PromptlabError, match="It has: question, instruction.*'question' holds only numbers"):
        pl.load_task(path)


def test_a_pair_with_a_missing_text_is_refused(tmp_path):
    with pytest.raises(pl.PromptlabError, match="Row 2 .* has one text"):
        pl.load_task(write_rows(tmp_path, text_a=["a", "b"], text_b=["c", ""], label=["x", "y"]))


def test_a_row_that_looks_like_a_header_is_labelled_with_the_others(tmp_path):
    texts = ["Good", "Bad", "Fine", "Dull", "Great"]
    types = ["post", "post", "review", "post", "post"]
    path = write_rows(tmp_path, id=range(1, 6), text=texts, type=types, format=["html", "html", "text", "pdf", "pdf"])
    assert read_texts_to_label(path)[1]["text"].tolist() == texts
    with pytest.raises(pl.PromptlabError, match="It has: id, comment, type"):
        read_texts_to_label(write_rows(tmp_path, id=range(1, 6), comment=texts, type=types))


def test_a_loader_normalizes_spaces_and_accents(tmp_path):
    table, texts = read_texts_to_label(write_rows(tmp_path, Text=[" so\xa0good\r\ncafe\u0301 "]))
    assert table["Text"].tolist() == [" so\xa0good\r\ncafe\u0301 "]
    assert texts["text"].tolist() == ["so good\ncafé"]


def test_a_numeric_second_text_is_refused_unless_text_column_names_it(tmp_path):
    path = write_rows(tmp_path, text_a=list("abcdefghijkl"), text_b=range(12), label=["x", "y"] * 6)
    with pytest.raises(pl.PromptlabError, match="'text_b' holds only numbers"):
        pl.load_task(path, 2)
    assert ("a", "0") in set(pd.concat(pl.load_task(path, None, text_column="text_a + text_b")[1:])["text"])


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_file_to_label_may_only_gain_columns(tmp_path, name):
    path = tmp_path / name
    pl.write_table(path, pd.DataFrame({"Text": ["a", "", "c"], "id": [1, 2, None]}))
    table = read_texts_to_label(path)[0].assign(predicted=["x", None, "y"])
    pl.write_table(path, table)
    for lossy in (table.head(2), table.drop(columns="id"), table.assign(predicted="z")):
        with pytest.raises(pl.PromptlabError, match="was loaded as data"):
            pl.write_table(path, lossy)
    assert pl.read_table(path)["predicted"][2] == "y"
