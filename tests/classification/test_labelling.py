import json

import numpy as np
import pytest

import promptlab as pl
from promptlab.data.tasks import read_texts_to_label
from promptlab.data.validation import validate_texts


class ByLength:
    classes_ = np.array([0, 1])

    def predict_proba(self, texts):
        return np.array([[0.25, 0.75] if len("".join(row)) > 4 else [1.0, 0.0] for row in texts.to_numpy()])


def test_the_rows_and_columns_stay_as_typed(tmp_path):
    path = tmp_path / "new.csv"
    path.write_text("Export\nID;My Comment;Predicted\n007;NA;x\n008;;y\n009;=1+1 is 2;z\n", encoding="utf-8")
    table = pl.label_file(ByLength(), path, "my comment")
    assert list(table) == ["ID", "My Comment", "Predicted", "predicted 2", "probability"]
    pl.write_table(path, table)
    assert path.read_text(encoding="utf-8").splitlines()[1:] == [
        "007,NA,x,0,1.0",
        "008,,y,,",
        "009,'=1+1 is 2,z,1,0.75",
    ]
    with pytest.raises(pl.PromptlabError, match="It has: id, my comment"):
        pl.label_file(ByLength(), path)


def test_pairs_in_json_whose_keys_change_case(tmp_path):
    rows = [{"Q": "ab", "A": "cd", "n": 1}, {"q": "abc", "a": "def", "n": None}]
    (tmp_path / "new.json").write_text(json.dumps(rows), encoding="utf-8")
    table = pl.label_file(ByLength(), tmp_path / "new.json", "Q + A")
    assert table[["Q", "n", "predicted"]].to_numpy().tolist() == [["ab", 1, 0], ["abc", None, 1]]


def test_a_task_takes_other_column_names(tmp_path):
    rows = "".join(f"ignored,Note {i},{'xy'[i % 2]}\n" for i in range(12))
    (tmp_path / "a.csv").write_text("text,Call  Notes,Outcome\n" + rows, encoding="utf-8")
    task = pl.load_task(tmp_path / "a.csv", k=2, text_column="call notes", label_column="OUTCOME")
    assert task.train["text"].str.startswith("Note").all()
    assert len(pl.load_task(tmp_path / "a.csv", k=None, text_column="call notes", label_column="outcome").dev) == 2


def test_a_column_with_no_name_is_kept_only_when_labelling(tmp_path):
    (tmp_path / "a.csv").write_text(",text\n17,ab\n18,abcdef\n", encoding="utf-8")
    assert pl.label_file(ByLength(), tmp_path / "a.csv").to_numpy().tolist() == [
        ["17", "ab", 0, 1],
        ["18", "abcdef", 1, 0.75],
    ]
    assert pl.read_table(tmp_path / "a.csv").column_names == ["text"]


@pytest.mark.parametrize(("header", "segment_count"), [("question,sentence", 2), ("question,id", 1), ("text,id", 1)])
def test_a_question_beside_another_text_makes_a_pair_in_training_and_in_labelling(tmp_path, header, segment_count):
    path = tmp_path / "mine.csv"
    path.write_text(f"{header},label\n" + "".join(f"q{i},s{i},{i % 2}\n" for i in range(24)), encoding="utf-8")
    texts = set(validate_texts(read_texts_to_label(path)[1]))
    assert {len(row) for row in texts} == {segment_count}
    assert set(validate_texts(pl.load_task(path, k=4).train["text"])) < texts
