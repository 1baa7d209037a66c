"""Property test: a random table of texts, written in an ordinary way, is read back equal or is refused."""

import csv
import random
from functools import partial

import openpyxl
import pandas as pd
import pytest

import promptlab as pl
from promptlab.data.tables import read_rows

TABLE_COUNT = 200
NAMES = ["text", "label", "question", "id", "My Notes", "type"]
WORDS = [
    "text",
    "label",
    "review",
    "NA",
    "None",
    "007",
    "1.0",
    "1e3",
    "True",
    "naïve",
    "東京",
    "😀",
    "a",
    "[1]",
    "sep=",
]
PUNCTUATION = [",", ", ", ";", "|", "\t", '"', '""', "'", " ", "\n", "\n\n", "\\", "\xa0", "\u2028", "#", "```"]


def create_table(rng):
    """Return a table with no empty row, since those are skipped."""
    fragments = WORDS + rng.sample(PUNCTUATION, rng.randint(0, 6)) * 3
    names = rng.sample(NAMES, rng.randint(1, 4))
    row_count = rng.randint(1, 7)
    rows = []
    while len(rows) < row_count:
        cells = ["".join(rng.choices(fragments, k=rng.choice([0, 1, 1, 2, 3, 6]))) for _ in names]
        if "".join(cells).strip():
            rows.append(cells)
    return pd.DataFrame(rows, columns=names, dtype=object)


def write_with_csv_module(table, path, **options):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, **options).writerows([list(table), *table.to_numpy()])


def write_with_openpyxl(table, path):
    workbook = openpyxl.Workbook()
    for row in [list(table), *table.to_numpy().tolist()]:
        workbook.active.append(row)
    workbook.save(path)


def write_unquoted(table, path, separator):
    lines = map(separator.join, [list(table), *table.to_numpy()])
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


WRITERS = {
    "pandas.csv": partial(pd.DataFrame.to_csv, index=False),
    "pandas-index.csv": pd.DataFrame.to_csv,
    "pandas-semicolon.csv": partial(pd.DataFrame.to_csv, index=False, sep=";", encoding="utf-8-sig"),
    "pandas.tsv": partial(pd.DataFrame.to_csv, index=False, sep="\t"),
    "pandas.jsonl": partial(pd.DataFrame.to_json, orient="records", lines=True, force_ascii=False),
    "pandas.json": partial(pd.DataFrame.to_json, orient="records"),
    "pandas.parquet": pd.DataFrame.to_parquet,
    "pandas.xlsx": partial(pd.DataFrame.to_excel, index=False),
    "module.csv": write_with_csv_module,
    "module-quoted.csv": partial(write_with_csv_module, quoting=csv.QUOTE_ALL),
    "module-bar.csv": partial(write_with_csv_module, delimiter="|"),
    "module.tsv": partial(write_with_csv_module, dialect="excel-tab"),
    "openpyxl.xlsx": write_with_openpyxl,
    "promptlab.csv": lambda table, path: pl.write_table(path, table),
    "promptlab.jsonl": lambda table, path: pl.write_table(path, table),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_table_is_read_back_equal_or_refused(tmp_path, name):
    table_count = TABLE_COUNT // 5 if name.endswith("xlsx") else TABLE_COUNT
    refusal_count = 0
    for seed in range(table_count):
        rng = random.Random(f"{name} {seed}")
        table = create_table(rng)
        WRITERS[name](table, tmp_path / name)
        expected_columns = rng.choice([(), [rng.choice(list(table))], ["text", "label", "review"]])
        try:
            rows = read_rows(tmp_path / name, expected_columns)
        except pl.PromptlabError:
            # A multi-line cell in a one-column TSV cannot be told from an unquoted list, so it is always refused.
            is_ambiguous = name.endswith("tsv") and table.shape[1] == 1 and table.iloc[:, 0].str.contains("\n").any()
            refusal_count += not is_ambiguous
            continue
        assert rows == table.rename(columns=str.lower).to_dict("records"), f"seed {seed}"
    assert refusal_count <= table_count // 20


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.txt", "|")])
def test_an_unquoted_table_is_read_back_equal_or_refused(tmp_path, name, separator):
    """No text both starts and ends with a quotation mark: that is how CSV writes a quoted cell."""
    forms = ["{}", "{}", "{}", "{} {}", '"{}', '{} 27"', '"{}" {}', '{} "{}"']
    refusal_count = 0
    for seed in range(TABLE_COUNT * 2):
        rng = random.Random(f"{name} {seed}")
        names = rng.sample(NAMES, rng.randint(1, 4))
        rows = [[rng.choice(forms).format(*rng.sample(WORDS, 2)) for _ in names] for _ in range(rng.randint(1, 7))]
        for row in rows:
            if len(names) > 2 and rng.random() < 0.2:
                row[-1] = ""
        table = pd.DataFrame(rows, columns=names, dtype=object)
        write_unquoted(table, tmp_path / name, separator)
        if seed % 2:  # omit empty last cells
            (tmp_path / name).write_bytes((tmp_path / name).read_bytes().replace(f"{separator}\n".encode(), b"\n"))
        try:
            assert read_rows(tmp_path / name) == table.rename(columns=str.lower).to_dict("records"), f"seed {seed}"
        except pl.PromptlabError:
            refusal_count += 1
    assert refusal_count <= TABLE_COUNT * 2 // 3
