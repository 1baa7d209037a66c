import dataclasses
import json
import shutil

import nbformat
import pytest

from promptlab.cli import main
from promptlab.core.cache import read_records
from promptlab.course import grid
from promptlab.experiments.profiles import PROFILES
from promptlab.models.loading import get_revision


def write_notebook(path, parameters, code):
    cells = [nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]}), nbformat.v4.new_code_cell(code)]
    kernel = {"kernelspec": {"name": "python3", "language": "python", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), path)


@pytest.mark.slow
def test_notebook_runs_over_a_grid_on_two_workers(tmp_path, capsys):
    code = (
        "import json, pathlib\nassert (seed, word) != (2, 'b')\n"
        "pathlib.Path(out, 'toy/results.json').write_text(json.dumps({'summary': word * seed}))"
    )
    write_notebook(tmp_path / "toy.ipynb", 'seed = 0\nword = "x"\nout = "runs"', code)
    command = ["reproduce", str(tmp_path / "toy.ipynb"), "--out", str(tmp_path), "--profile", "cpu", "--jobs", "2"]
    assert main([*command, "--grid", "seed", "[1, 2]", "--grid", "word", "['a', 'b']"]) == 1
    assert "1 of 4 runs failed" in capsys.readouterr().err
    rows = read_records(tmp_path / "studies/toy.jsonl").values()
    assert sorted(row["summary"] for row in rows) == ["a", "aa", "b"]


@pytest.mark.parametrize("change", ["documents", "to_label", "public set", "profile", "code", "model"])
def test_run_is_repeated_when_any_input_changes(change, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PROMPTLAB_DATA", str(tmp_path))
    shutil.copytree(tiny("t5"), tmp_path / "model")
    (tmp_path / "tatsu-lab/alpaca").mkdir(parents=True)
    files = {"documents": "documents.txt", "to_label": "new.csv", "public set": "tatsu-lab/alpaca/train.jsonl"}
    for name in files.values():
        (tmp_path / name).write_text('{"text": "old"}\n', encoding="utf-8")
    parameters = f'data = "alpaca"\nto_label = "new.csv"\ndocuments = ""\nprompt = "~{"x" * 300}"\nout = "runs"'
    write_notebook(tmp_path / "toy.ipynb", parameters, "pass")
    executions = []

    def fake_execute_notebook(notebook, parameters):
        executions.append(parameters)
        results = {"summary": "done", "models": {str(tmp_path / "model"): get_revision(str(tmp_path / "model"))}}
        (tmp_path / "results.json").write_text(json.dumps(results), encoding="utf-8")
        return tmp_path

    def count_executions():
        assert main(["reproduce", "toy.ipynb", "--profile", "cpu", "--grid", "documents", "['documents.txt']"]) == 0
        return len(executions)

    monkeypatch.setattr(grid, "execute_notebook", fake_execute_notebook)
    assert [count_executions(), count_executions()] == [1, 1]
    if change in files:
        (tmp_path / files[change]).write_text('{"text": "new"}\n', encoding="utf-8")
    elif change == "profile":
        monkeypatch.setitem(PROFILES, "cpu", dataclasses.replace(PROFILES["cpu"], pcp=PROFILES["gpu"].pcp))
    elif change == "code":
        write_notebook(tmp_path / "toy.ipynb", parameters, "1")
    else:
        shutil.copy(f"{tiny('bart')}/model.safetensors", tmp_path / "model")
    assert [count_executions(), count_executions()] == [2, 2]


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("03", ["sede", "[1]"], "Did you mean 'seed'"),
        ("03", ["seed", "1"], "a list"),
        ("03", ["out", "['a']"], "--out"),
        ("controlpe", ["seed", "[1]"], "several notebooks"),
        ("pcp-main", ["seed", "[1]"], "pcp-main is a study"),
    ],
)
def test_invalid_grid_is_refused(name, values, message, capsys):
    assert main(["reproduce", name, "--profile", "cpu", "--grid", *values]) == 1
    assert message in capsys.readouterr().err
