import csv
import json
import os
import subprocess
import sys

import openpyxl
import pandas as pd
import pytest

import promptlab as pl
from promptlab.data import tables

ROWS = [{"text": "“naïve”, 東京", "label": "NA"}, {"text": "b; c", "label": "007"}, {"text": "d", "label": "None"}]
BODY = '"“naïve”, 東京"{0}NA\n"b; c"{0}007\nd{0}None\n'
FORMS = {
    "clean.csv": "text,label\n" + BODY.format(","),
    "bom.CSV": "\ufeff Text , LABEL\r\n" + BODY.format(", ").replace("\n", "\r\n"),
    "semicolons.csv": "text;label\n" + BODY.format(";"),
    "hint.csv": "sep=;\ntext;label\n" + BODY.format(";"),
    "tabs.tsv": "text\tlabel\n" + BODY.format("\t"),
    "title.csv": "My reviews\n\ntext,label\n" + BODY.format(",") + "\n,\n",
    "padded title.csv": "My reviews,,\n,,\ntext,label,\n" + BODY.format(",").replace("\n", ",\n"),
    "adjacent title.csv": "My reviews\ntext,label\n" + BODY.format(","),
    "adjacent padded title.csv": "My reviews,\ntext,label\n" + BODY.format(","),
    "title with a comma.csv": "Reviews, March 2024\n\ntext,label\n" + BODY.format(","),
    "title that is a column name.csv": "Review\ntext,label\n" + BODY.format(","),
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"title": "x", "data": ROWS}),
    "columns.json": json.dumps(pd.DataFrame(ROWS).to_dict("list")),
    "lines.jsonl": "\ufeff" + "\n\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS),
}


def write_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


@pytest.mark.parametrize("columns", [(), ["Text"]])
@pytest.mark.parametrize("name", FORMS)
def test_every_ordinary_form_gives_the_clean_rows(tmp_path, name, columns):
    assert pl.read_table(write_file(tmp_path, name, FORMS[name]), columns).to_list() == ROWS


def test_parquet_and_xlsx(tmp_path):
    pd.DataFrame(ROWS).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame(ROWS).to_excel(tmp_path / "a.xlsx", index=False, startrow=2, startcol=1)
    assert [pl.read_table(tmp_path / name).to_list() for name in ("a.parquet", "a.xlsx")] == [ROWS, ROWS]


def test_a_typed_list_keeps_its_commas_and_quotes(tmp_path):
    lines = ["Red, green, or blue?", "Hello, who is it?", '"Hi" in French?', "Plain"]
    path = write_file(tmp_path, "a.csv", "\n".join(["question", *lines]))
    assert list(pl.read_table(path, ["question"])["question"]) == lines
    assert list(pl.read_table(path)["question"]) == lines


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "text,label\né,1\n".encode("cp1252"), "UTF-8"),
        ("a.csv", "text,label\na,1\nb, with a comma,2\nc,3\n", "line 3"),
        ("a.csv", 'text,label\n"open,1\nb,2\n', "quotation"),
        ("a.csv", "text,Text\na,b\n", "two columns"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "", "no rows"),
        ("a.csv", "review,label\na,1\n", "review, label"),
        ("a.jsonl", '{"text": "a"}\n{"text": }\n', "line 2"),
        ("a.json", '["a", "b"]', "record 1"),
        ("a.xlsx", "not a workbook", "Cannot read"),
        ("a.csv", "text,label\na,1\ntext,label\nb,2\n", "line 3 repeats the header"),
        ("a.csv", "text;x,y\na;b,c\n", "several separators"),
        ("a.tsv", 'text\tlabel\n"a\t1\nb"\t2\n', "ending on line 3 may be text"),
        ("a.tsv", 'text\na\n"Best of all\nb\nTV 27"\nc\n', "ending on line 5 may be text"),
        ("a.txt", 'text\na\n"Best of all\nb\nTV 27"\nc\n', "ending on line 5 may be text"),
        ("a.tsv", 'text\tlabel\tnote\n"Best\tx\tn\nb\ty\nTV 27"\ty\tn\n', "ending on line 4 may be text"),
        ("a.tsv", 'text\tnote\tlabel\n"Best\tTV 27"\tx\n', "ending on line 2 may be text"),
        ("a.tsv", 'id\ttext\n1\t"Fix:\n \tx = 1\n \treturn x"\n', "ending on line 4 may be text"),
        ("a.json", pd.DataFrame(ROWS).to_json(), "orient"),
        ("a.json", pd.DataFrame(ROWS).head(2).to_json(orient="split"), "orient"),
        ("a.jsonl", '{"text": "a"}\n{"text": ["b"]}\n', "mixes lists"),
        ("a.docx", "x", "save it as"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, cause):
    with pytest.raises(pl.PromptlabError, match=cause):
        pl.read_table(write_file(tmp_path, name, content), ["text"])


def test_a_file_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 10)
    with pytest.raises(pl.PromptlabError, match="is over"):
        pl.read_table(write_file(tmp_path, "a.csv", FORMS["clean.csv"]))


def test_the_systems_encoding_does_not_matter(tmp_path):
    paths = [write_file(tmp_path, name, FORMS[name]) for name in ("clean.csv", "bom.CSV")]
    code = "import sys, json, promptlab.data.tables as t; print(json.dumps([t.read_rows(p) for p in sys.argv[1:]]))"
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert json.loads(subprocess.check_output([sys.executable, "-c", code, *paths], env=ascii_locale)) == [ROWS, ROWS]


@pytest.mark.parametrize(("name", "body"), [("a.csv", "text,label\nso good,1"), ("a.json", '[{"text": "so good"}]')])
def test_a_table_pasted_from_a_chat(tmp_path, name, body):
    (tmp_path / name).write_text(f"```{name[2:]}\n{body}\n```\n", encoding="utf-8")
    assert list(pl.read_table(tmp_path / name)["text"]) == ["so good"]


@pytest.mark.parametrize(
    "content",
    [
        "Export\nname;score\na;1\n",
        "comment\n\nname,score\na,1\n",
        "Export\nMarch\n\nname,score\na,1\n",
        "Export, March\n\nname,score\na,1\n",
    ],
)
def test_a_possible_title_above_unusual_column_names_needs_columns(tmp_path, content):
    path = write_file(tmp_path, "a.csv", content)
    with pytest.raises(pl.PromptlabError, match="If that is a title"):
        pl.read_table(path)
    assert pl.read_table(path, ["name", "score"]).to_list() == [{"name": "a", "score": "1"}]


@pytest.mark.parametrize("top_rows", [[["Title", ""], ["text", "label"]], [["Title", ""], ["", ""], ["name", "age"]]])
def test_a_title_in_xlsx_is_skipped(tmp_path, top_rows):
    pd.DataFrame([*top_rows, ["a", "x"]]).to_excel(tmp_path / "a.xlsx", header=False, index=False)
    assert pl.read_table(tmp_path / "a.xlsx").to_list() == [dict(zip(top_rows[-1], "ax"))]


@pytest.mark.parametrize(
    ("content", "row_count"),
    [
        ("text\n\nred,green\nblue,pink\na,b\n", 3),
        ("comment\nGreat, review\nBad, really\n", 2),
        ("name,type\na,post\n\nb,review\nc,post\n", 3),
        ("name,type\r\r\na,review\r\r\nb,post\r\r\n", 2),
    ],
)
def test_a_data_row_is_not_taken_for_the_header(tmp_path, content, row_count):
    table = pl.read_table(write_file(tmp_path, "a.csv", content))
    assert (table.column_names, len(table)) == (content.splitlines()[0].split(","), row_count)


def test_a_title_above_one_column_is_skipped(tmp_path):
    assert tables.read_rows(write_file(tmp_path, "b.csv", "Export\n\ntext\na, b\n"), ["text"]) == [{"text": "a, b"}]


@pytest.mark.parametrize("columns", [(), ["text"]])
def test_a_one_column_file_whose_texts_all_hold_a_comma(tmp_path, columns):
    texts = ["Good, very good", "Bad, very bad", "Fine, really"]
    assert list(pl.read_table(write_file(tmp_path, "a.csv", "\n".join(["text", *texts])), columns)["text"]) == texts


@pytest.mark.parametrize(
    "texts", [["a", '"Best of all', "b", "c", 'It is 27"'], ["a", '"Jaws" is great', "b", "c", "d"]]
)
@pytest.mark.parametrize("separator", "\t|")
@pytest.mark.parametrize("title", ["", "My reviews\n"])
def test_quotation_marks_in_an_unquoted_file_are_text(tmp_path, texts, separator, title):
    content = f"{title}text{separator}label\n" + "".join(f"{text}{separator}x\n" for text in texts)
    assert list(pl.read_table(write_file(tmp_path, "a.tsv", content))["text"]) == texts


def test_a_short_row_does_not_merge_the_other_rows_of_an_unquoted_tsv(tmp_path):
    path = write_file(tmp_path, "a.tsv", 'text\tnote\na\n"Best\tn\nb\tn\nTV 27"\tn\nc\tn\n')
    assert list(pl.read_table(path)["text"]) == ["a", '"Best', "b", 'TV 27"', "c"]


@pytest.mark.parametrize("text", ["Fix this:\n\tx = 1\n\treturn x", "One\nTwo\nThree", "so\xa0good"])
@pytest.mark.parametrize(("name", "columns"), [("a.tsv", ["id", "instruction"]), ("a.csv", ["instruction"])])
def test_a_cell_written_by_pandas_is_read_back_equal(tmp_path, text, name, columns):
    table = pd.DataFrame({"id": ["1", "2"], "instruction": [text, "Sing"]})[columns]
    table.to_csv(tmp_path / name, sep="\t", index=False)
    assert pl.read_table(tmp_path / name).to_list() == table.to_dict("records")


@pytest.mark.parametrize("body", ["a\nb,text\nc\n", 'a\n"\n\ntext"\nc\n'])
def test_an_expected_name_in_a_one_column_file_does_not_make_a_header(tmp_path, body):
    rows = tables.read_rows(write_file(tmp_path, "a.csv", "comment\n" + body), ["text"])
    assert [list(row) for row in rows] == [["comment"]] * 3


def test_one_json_line_is_one_record(tmp_path):
    record = {"question": "Who?", "answers": [{"text": "Ann"}]}
    assert tables.read_rows(write_file(tmp_path, "a.jsonl", json.dumps(record))) == [record]


def test_a_long_cell_is_read_and_the_csv_module_keeps_its_limit(tmp_path):
    limit = csv.field_size_limit()
    assert tables.read_rows(write_file(tmp_path, "a.csv", "text\n" + "a" * (limit + 1))) == [
        {"text": "a" * (limit + 1)}
    ]
    assert csv.field_size_limit() == limit


def test_xlsx_cells_are_read_as_they_are_shown(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["code", "rate", "count"])
    workbook.active.append([7, 0.07, 7])
    workbook.active["A2"].number_format = "000"
    workbook.active["B2"].number_format = "0%"
    workbook.save(tmp_path / "a.xlsx")
    assert tables.read_rows(tmp_path / "a.xlsx") == [{"code": "007", "rate": "7%", "count": "7"}]
    workbook.active["C2"] = "=1+1"
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(pl.PromptlabError, match="C2 is a formula with no saved value"):
        tables.read_rows(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("number_format", "is_padded"),
    [("000-00-0000", True), ('"ID-"000', True), ("000;-000", True), ("#,##0.00", False), ("0.00E+00", False)],
)
def test_xlsx_zero_padding_that_is_not_rendered_is_refused(tmp_path, number_format, is_padded):
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["A2"] = "code", 7
    workbook.active["A2"].number_format = number_format
    workbook.save(tmp_path / "a.xlsx")
    if is_padded:
        with pytest.raises(pl.PromptlabError, match="A2 is zero-padded"):
            tables.read_rows(tmp_path / "a.xlsx")
    else:
        assert tables.read_rows(tmp_path / "a.xlsx") == [{"code": "7"}]


def test_write_table_keeps_values(tmp_path):
    table = pd.DataFrame({"p": [3.2e-12, 0.1 + 0.2, None], "n": pd.array([7, None, 8]), "list": [["a"], [], ["é"]]})
    pl.write_table(tmp_path / "a.jsonl", table)
    assert tables.read_rows(tmp_path / "a.jsonl") == [
        {"p": 3.2e-12, "n": 7, "list": ["a"]},
        {"p": 0.1 + 0.2, "n": None, "list": []},
        {"p": None, "n": 8, "list": ["é"]},
    ]
    pl.write_table(tmp_path / "a.csv", table)
    assert tables.read_rows(tmp_path / "a.csv")[0] == {"p": "3.2e-12", "n": "7", "list": '["a"]'}


def test_write_table_escapes_formulas_in_csv(tmp_path):
    pl.write_table(tmp_path / "a.csv", pd.DataFrame({"text": ["=1+1", "-5", "@me"]}))
    assert [row["text"] for row in tables.read_rows(tmp_path / "a.csv")] == ["'=1+1", "-5", "'@me"]


def test_write_table_does_not_replace_loaded_data(tmp_path, monkeypatch):
    table = pd.DataFrame({"text": [f"Text {index}" for index in range(12)], "label": ["a", "b"] * 6})
    path = tmp_path / "labelled.csv"
    pl.write_table(path, table.head(2))
    pl.read_table(path)
    pl.write_table(path, table)  # read_table is not a loader
    pl.load_task(path, k=2)
    assert tables.is_input_file(path)
    pl.write_table(path, table)  # the same content
    monkeypatch.chdir(tmp_path)
    with pytest.raises(pl.PromptlabError, match="was loaded as data"):
        pl.write_table("labelled.csv", table.head(2))
    assert len(tables.read_rows(path)) == 12
    pl.write_table(path, table.head(2), overwrite=True)
    assert len(tables.read_rows(path)) == 2
