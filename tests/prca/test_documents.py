import pickle

import pytest

import promptlab as pl
from promptlab.prca.segmentation import segment_passages

MANUAL = "# Manual\n\n## Install\n\nRun this:\n\n```sh\nmake\n  make install\n```\n\n## Use\n\nStart it.\nStop it.\n"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_directory_is_split_by_section_and_passages_know_their_source(tmp_path, encoding, newline):
    for name in ["a/Manual.MD", ".git/notes.md", "a/image.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(MANUAL, encoding, newline=newline)
    (tmp_path / "b.txt").write_text("\nCafé opens at nine.", encoding, newline=newline)
    passages = pickle.loads(pickle.dumps(pl.load_documents(tmp_path)))
    assert passages == [MANUAL[: MANUAL.index("\n\n## Use")], "## Use\n\nStart it.\nStop it.", "Café opens at nine."]
    assert [(item.source, item.line) for item in passages] == [("a/Manual.MD", 1), ("a/Manual.MD", 12), ("b.txt", 2)]
    assert pl.BM25(passages).search(["When does the café open?"])[0][0].source == "b.txt"
    assert pl.load_documents(tmp_path / "b.txt") == passages[2:]


def test_each_part_of_a_long_table_has_the_heading_and_the_header(tmp_path):
    rows = [f"| Plan {i} | {i} |" for i in range(100)]
    (tmp_path / "prices.md").write_text("\n".join(["# Prices", "| Plan | Price |", "|---|---|", *rows]), "utf-8")
    passages = pl.load_documents(tmp_path, max_characters=300)
    assert len(passages) > 4
    assert all(len(passage) < 400 and passage.startswith("# Prices\n") for passage in passages)
    assert list(segment_passages(passages)) == ["# Prices", *(f"| Plan | Price | {row}" for row in rows)]
    assert passages[1].splitlines()[3] == rows[passages[1].line - 4]


def test_front_matter_is_no_heading_and_no_passage_is_blank(tmp_path):
    (tmp_path / "a.md").write_text("---\ntitle: Owls\n---\n\nOwls hunt.\n\nRain fell.", "utf-8")
    (tmp_path / "b.txt").write_text("\n\t\x0c", "utf-8")
    passages = pl.load_documents(tmp_path, max_characters=12)
    assert [(item, item.line) for item in passages] == [("title: Owls", 2), ("Owls hunt.", 5), ("Rain fell.", 7)]


def test_errors_name_the_file_and_the_cause(tmp_path, monkeypatch):
    with pytest.raises(pl.PromptlabError, match="no file or directory"):
        pl.load_documents(tmp_path / "absent")
    with pytest.raises(pl.PromptlabError, match="no text in a file that ends in .md"):
        pl.load_documents(tmp_path)
    (tmp_path / "old.txt").write_bytes("Café".encode("latin-1"))
    with pytest.raises(pl.PromptlabError, match="old.txt as UTF-8"):
        pl.load_documents(tmp_path)
    monkeypatch.setattr("promptlab.prca.documents.MAX_FILE_BYTES", 2)
    with pytest.raises(pl.PromptlabError, match="old.txt is over"):
        pl.load_documents(tmp_path)
