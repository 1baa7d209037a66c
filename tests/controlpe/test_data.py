import json

import pandas as pd
import pytest

import promptlab as pl
from promptlab.controlpe.data import load_document_questions, load_instructions, load_word_problems
from promptlab.data.sources import load_bundled
from promptlab.evaluation.metrics import compute_fact_recall


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else "\n".join(map(json.dumps, text)), encoding="utf-8")
    return path


def test_the_bundled_sets_are_consistent():
    instructions = pd.concat(load_instructions())
    assert instructions["question"].nunique() == len(instructions) >= 400
    assert not any(
        compute_fact_recall(q, facts) > 0 for q, facts in zip(instructions["question"], instructions["facts"])
    )
    documents = load_document_questions("bundled")
    assert sum(part["passage"].nunique() for part in documents) == pd.concat(documents)["passage"].nunique()
    assert all(row.answers[0] in row.passage for row in pd.concat(documents).itertuples() if row.answerable)
    assert all(eval(row.working) == row.answer for row in load_bundled("word_problems").itertuples())


def test_a_file_is_split_by_seed_with_no_question_in_two_splits(tmp_path):
    path = write_file(
        tmp_path / "a.csv", "Mine\nInstruction;Input;Facts\n" + "".join(f'Q{i % 20};x;"a; b|c"\n' for i in range(40))
    )
    first, again, other = (load_instructions(path, seed) for seed in (0, 0, 1))
    assert [part["question"].nunique() for part in first] == [10, 5, 5]
    assert first.test.equals(again.test)
    assert not first.test.equals(other.test)
    assert first.train["facts"][0] == ["a", "b|c"]
    assert first.train["question"][0].endswith("\n\nx")


def test_an_empty_answer_marks_an_unanswerable_question(tmp_path):
    path = write_file(
        tmp_path / "a.csv", "context,question,answer\n" + "".join(f"P{i},Who?,Ann\nP{i},Why?,\n" for i in range(5))
    )
    table = pd.concat(load_document_questions(path))
    assert {(row.question, row.answerable) for row in table.itertuples()} == {("Who?", True), ("Why?", False)}


@pytest.mark.parametrize(
    ("answers", "expected"), [([1907, 2.5, None], {"1907", "2.5"}), (["2.0", "Ann", None], {"2.0", "Ann"})]
)
def test_integers_that_pandas_cast_to_float_are_restored(tmp_path, answers, expected):
    rows = pd.DataFrame({"passage": [f"P{i}" for i in range(12)], "question": "When?", "answer": answers * 4})
    rows.to_csv(tmp_path / "a.csv", index=False)
    assert set(pd.concat(load_document_questions(tmp_path / "a.csv"))["answers"].sum()) == expected


def test_solutions_in_common_notations(tmp_path):
    written = ["1,200", "$5.00", "-3", "2 + 2\n#### 4", 7]
    path = write_file(tmp_path / "a.jsonl", [{"question": f"Q{i}", "answer": a} for i, a in enumerate(written)])
    assert sorted(pd.concat(load_word_problems(path))["solution"]) == [-3, 4, 5, 7, 1200]


@pytest.mark.parametrize(
    ("load", "text", "message"),
    [
        (load_instructions, "title,body\na,b\n", "It has: title, body"),
        (load_instructions, "question,facts\na,b\n,c\n", "Row 2 .* empty question"),
        (load_instructions, "question\na\nb\n", "Add more rows"),
        (load_instructions, "question,split\na,train\nb,tset\n", "Row 2 has the split 'tset'"),
        (load_word_problems, "question;answer\na;1,5\n", "Row 1 .* '1,5'"),
        (load_word_problems, "question,answer\na,1\nb,#DIV/0!\n", "Row 2 .* '#DIV/0!'"),
        (load_word_problems, "question,answer\na,2 million\n", "Row 1 .* '2 million'"),
        (load_instructions, "question,instruction\nQ1,Sing\n", "both the columns 'question' and 'instruction'"),
        (load_instructions, "question,text\nQ1,Sing\n", "both the columns 'question' and 'text'"),
        (load_document_questions, "passage,question,answers\nP,Q,{'text': ['Ann']}\n", "Row 1 .* not valid JSON"),
    ],
)
def test_a_bad_file_names_the_row_or_the_columns(tmp_path, load, text, message):
    with pytest.raises(pl.PromptlabError, match=message):
        load(write_file(tmp_path / "a.csv", text))


def test_public_sets_in_the_hubs_schemas(tmp_path, monkeypatch):
    monkeypatch.setenv("PROMPTLAB_DATA", str(tmp_path))
    write_file(
        tmp_path / "tatsu-lab/alpaca/train.jsonl", [{"instruction": f"I{i}", "input": ""} for i in range(10_600)]
    )
    assert [part["question"].iloc[0] for part in load_instructions("alpaca")] == ["I0", "I9500", "I10000"]
    for split in ("train", "validation"):
        rows = [
            {"title": "T", "context": f"{split}{i // 9}", "question": f"Q{i}", "answers": {"text": ["a"] * (i % 3)}}
            for i in range(90)
        ]
        write_file(tmp_path / f"rajpurkar/squad_v2/{split}.jsonl", rows)
    squad = load_document_questions("squad_v2")
    assert [part["answerable"].mean() for part in squad] == [0.5, 0.8, 0.8]
    assert not set(squad.calibration["passage"]) & set(squad.test["passage"])
    for split, n in (("train", 1), ("test", 2)):
        write_file(
            tmp_path / f"openai/gsm8k/main/{split}.jsonl", [{"question": q, "answer": f"9\n#### {n}"} for q in "ab"]
        )
    assert [part["solution"].tolist() for part in load_word_problems("gsm8k")] == [[], [1, 1], [2, 2]]


@pytest.mark.parametrize(("name", "is_same_article"), [("squad", True), ("squad_easy", False)])
def test_squad_passages_get_questions_that_they_cannot_answer(name, is_same_article, tmp_path, monkeypatch):
    monkeypatch.setenv("PROMPTLAB_DATA", str(tmp_path))
    for split in ("train", "validation"):
        rows = [
            {"title": f"T{p % 3}", "context": f"{split} p{p} shared", "question": f"{p} {answer} {q}"}
            | {"answers": {"text": [answer]}}
            for p in range(30)
            for q, answer in enumerate([f"p{p}"] * 4 + ["shared"])
        ]
        write_file(tmp_path / f"rajpurkar/squad/{split}.jsonl", rows)
    splits = load_document_questions(name)
    for column in ("passage", "question"):
        assert not set(splits.calibration[column]) & set(splits.test[column])
    for table in splits:
        assert set(table.groupby(["passage", "answerable"]).size()) == {4}
        assert table["answerable"].mean() == 0.5
        for row in table[~table["answerable"]].itertuples():
            source, answer, _ = row.question.split()
            assert answer not in row.passage.split() and row.answers == []
            assert (int(source) % 3 == int(row.passage.split()[1][1:]) % 3) == is_same_article


def write_answers(tmp_path, answers):
    rows = [{"passage": f"P{index}", "question": "Q?", "answer": answer} for index, answer in enumerate(answers)]
    return write_file(tmp_path / "a.jsonl", rows)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (1907, ["1907"]),
        (1907.0, ["1907"]),
        (2**60 + 1, [str(2**60 + 1)]),
        (0, ["0"]),
        ([{"text": "Ann", "answer_start": 0}], ["Ann"]),
        ({"text": ["Ann", "Bo"], "answer_start": [0, 4]}, ["Ann", "Bo"]),
        ('{"text": ["Ann"]}', ["Ann"]),
        (["a; b", 7], ["a; b", "7"]),
        ("Ann; Bo", ["Ann", "Bo"]),
    ],
)
def test_answers_keep_their_values_beside_a_null(tmp_path, cell, expected):
    table = pd.concat(load_document_questions(write_answers(tmp_path, [None] + [cell] * 9)))
    assert sorted(table["answers"]) == [[]] + [expected] * 9


def test_a_list_or_an_object_never_becomes_its_repr(tmp_path):
    with pytest.raises(pl.PromptlabError, match='Row 2 .* no "text" key'):
        load_document_questions(write_answers(tmp_path, ["Ann", [{"value": "Ann"}]]))
    path = write_file(tmp_path / "b.jsonl", [{"prompt": [{"role": "user", "content": "Hi"}]}])
    with pytest.raises(pl.PromptlabError, match="Row 1 .* prompt .* a list, where one text is expected"):
        load_instructions(path)


def test_a_column_of_numbers_is_not_the_questions(tmp_path):
    path = write_file(tmp_path / "a.csv", "question,instruction\n" + "".join(f"{i},Say {i}\n" for i in range(8)))
    assert sorted(pd.concat(load_instructions(path))["question"]) == [f"Say {i}" for i in range(8)]


def test_a_system_column_is_kept(tmp_path):
    path = write_file(tmp_path / "a.csv", "system,prompt\n" + "".join(f"Be brief,Say {i}\n" for i in range(8)))
    assert set(pd.concat(load_instructions(path))["system"]) == {"Be brief"}
    assert list(load_instructions().train) == ["question", "facts"]


@pytest.mark.parametrize("load", [load_instructions, load_document_questions, load_word_problems])
def test_calibration_rows_come_from_train_if_none_is_marked(tmp_path, load):
    marks = ["train"] * 14 + ["test"] * 6
    rows = [{"passage": f"P{i}", "question": f"{mark} {i}", "answer": i, "split": mark} for i, mark in enumerate(marks)]
    splits = load(write_file(tmp_path / "a.jsonl", rows))
    assert sorted(splits.test["question"]) == [row["question"] for row in rows[14:]]
    assert len(splits.train) + len(splits.calibration) == 14
