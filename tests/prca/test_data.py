import json

import pandas as pd
import pytest

import promptlab as pl
from promptlab.evaluation.metrics import contains_phrase
from promptlab.prca.examples import validate_examples


def test_the_bundled_splits_share_no_question_and_retrieval_mostly_finds_the_answer():
    splits = pl.load_questions("bundled")
    rows = [row for split in splits for row in split]
    assert len({row["question"] for row in rows}) == len(rows) > 100
    assert sum(contains_phrase(" ".join(row["passages"]), row["answers"]) for row in rows) > 0.8 * len(rows)


def test_questions_with_separate_documents_or_a_custom_retriever(tmp_path):
    (tmp_path / "q.csv").write_text("Question,Answer\n" + "".join(f"Who is {i}?,p{i}\n" for i in range(9)), "utf-8")
    (tmp_path / "d.csv").write_text("Text\n" + "".join(f"Number {i} is p{i}.\n" for i in range(9)), "utf-8")
    row = pl.load_questions(tmp_path / "q.csv", k=1, documents=tmp_path / "d.csv").test[0]
    assert row["answers"][0] in row["passages"][0]
    assert pl.load_questions(tmp_path / "q.csv", retriever=lambda qs: [["mine"]] * len(qs)).dev[0]["passages"] == [
        "mine"
    ]


def test_a_conversations_history_goes_before_its_question(tmp_path, monkeypatch):
    turns = [
        {
            "Question": "Where?",
            "Answer": "UNANSWERABLE" if i == 3 else "Rome",
            "Context": [f"Who is {i}?", "Ada"],
            "Additional_answers": [{"Answer": "Italy"}],
            "Gold_passage": {"id": "x", "title": "Ada", "text": f"Ada {i} lived in Rome."},
        }
        for i in range(4)
    ]
    (tmp_path / "McGill-NLP/TopiOCQA").mkdir(parents=True)
    for split in ("train", "valid"):
        (tmp_path / f"McGill-NLP/TopiOCQA/{split}.jsonl").write_text("\n".join(map(json.dumps, turns)), "utf-8")
    monkeypatch.setenv("PROMPTLAB_DATA", str(tmp_path))
    train = sorted(validate_examples(pl.load_questions("topiocqa", k=1).train))
    assert (len(train), train[1][:3]) == (3, ("Who is 1? Ada Where?", ["Ada 1 lived in Rome."], ["Rome", "Italy"]))


def write_questions(tmp_path, **columns):
    numbers = range(20)
    table = pd.DataFrame({"question": [f"Who is {i}?" for i in numbers], "passage": [f"P {i}" for i in numbers]})
    table.assign(**{"answer": "Ann"} | columns).to_csv(tmp_path / "q.csv", index=False)
    return tmp_path / "q.csv"


def get_numbers(rows):
    return sorted(int(row["question"][7:-1]) for row in rows)


def test_a_split_column_is_followed(tmp_path):
    splits = pl.load_questions(write_questions(tmp_path, split=["test"] * 6 + ["dev"] * 4 + ["train"] * 10))
    assert list(map(get_numbers, splits)) == [list(range(10, 20)), list(range(6, 10)), list(range(6))]
    train, dev, test = pl.load_questions(write_questions(tmp_path, split=["test"] * 6 + ["train"] * 14))
    assert get_numbers(test) == list(range(6))
    assert get_numbers(train + dev) == list(range(6, 20))


def test_a_size_of_zero_leaves_its_rows_to_the_other_splits(tmp_path):
    path = write_questions(tmp_path)
    assert list(map(len, pl.load_questions(path, sizes=(0, 0, 20)))) == [0, 0, 20]
    assert list(map(len, pl.load_questions(path, sizes=(20, 0, 20)))) == [12, 0, 8]
    assert list(map(len, pl.load_questions(path))) == [10, 3, 7]
    with pytest.raises(pl.PromptlabError, match="sizes must be three integers"):
        pl.load_questions(path, sizes=(5, -1, 5))


def test_documents_may_be_a_directory(tmp_path):
    (tmp_path / "manual").mkdir()
    (tmp_path / "manual" / "people.md").write_text("# People\n\nWho is Ann? She is the baker.", "utf-8")
    (row,) = pl.load_questions(write_questions(tmp_path), k=1, sizes=(0, 0, 1), documents=tmp_path / "manual").test
    assert row["passages"][0].source == "people.md"


def test_unanswered_questions_are_counted(tmp_path):
    with pytest.warns(UserWarning, match="no answer: 2 of 20"):
        splits = pl.load_questions(write_questions(tmp_path, answer=["", ""] + ["Ann"] * 18))
    assert sum(map(len, splits)) == 18


def test_a_table_in_which_only_some_rows_have_an_optional_value():
    row = {"question": "Where?", "passages": ["Rome."], "answers": ["Rome"]}
    table = pd.DataFrame([row | {"history": ["Who?", "Ada"], "target": "Rome."}, row])
    examples = validate_examples(table)
    assert [(example.question, example.target) for example in examples] == [
        ("Who? Ada Where?", "Rome."),
        ("Where?", ""),
    ]
