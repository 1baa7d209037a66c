import re
import subprocess
import sys

import nbformat
import pytest

import promptlab as pl
from promptlab.cli import main
from promptlab.course.notebooks import find_notebooks


@pytest.fixture
def notebook(tmp_path):
    cells = ['out = "runs"\nprompt = "a = b"\nlambdas = [0, 1]', "print(repr(prompt), repr(lambdas))", "1 / lambdas[1]"]
    content = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in cells])
    content.cells[0].metadata.tags = ["parameters"]
    content.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(content, tmp_path / "demo.ipynb")
    return str(tmp_path / "demo.ipynb")


def test_parameters_arrive_typed_and_the_copies_are_named(notebook, tmp_path, capsys):
    prompt = '12 "x" \\n {y}\n<script>'
    assert main(["run", notebook, "--out", str(tmp_path), "-p", "lambdas", "[0, 0.5]", "-p", "prompt", prompt]) == 0
    printed = capsys.readouterr().out
    copy = tmp_path / "demo/demo.ipynb"
    assert str(copy) in printed
    assert str(copy.with_suffix(".html")) in printed
    assert nbformat.read(copy, 4).cells[2].outputs[0].text == f"{prompt!r} [0, 0.5]\n"
    assert "&lt;script&gt;" in copy.with_suffix(".html").read_text(encoding="utf-8")


def test_a_failure_gives_the_notebook_the_cell_and_the_cause(notebook, tmp_path, capfd):
    assert main(["run", notebook, "--out", str(tmp_path), "-p", "lambdas", "[1, 0]"]) == 1
    # Now and then libzmq prints a failed assertion of its own while the kernel shuts down, and an old
    # ipykernel's debugger a note as it starts.
    lines = [line for line in capfd.readouterr().err.splitlines() if not re.search(r"signaler.cpp|^0\.\d+s - ", line)]
    assert lines[:3] == ["demo failed in cell [4]:", "    1 / lambdas[1]", "ZeroDivisionError: division by zero"]
    assert len(lines) == 4


@pytest.mark.parametrize(("name", "value", "message"), [("lamdas", "1", "'lambdas'?"), ("lambdas", "a b", "[0, 1]")])
def test_a_bad_parameter_stops_before_anything_runs(notebook, tmp_path, capsys, name, value, message):
    assert main(["run", notebook, "--out", str(tmp_path / "out"), "-p", name, value]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_notebooks_are_found_by_number_or_chapter():
    assert [path.name[:2] for path in find_notebooks(["3", "01", "sweep"])] == ["03", "01"]
    assert [path.name[:2] for path in find_notebooks(["controlpe"])] == ["01", "02", "03", "04", "05", "06"]
    with pytest.raises(pl.PromptlabError, match="Unknown notebook"):
        find_notebooks(["99"])


def find_imported_modules(arguments):
    """Run the command in a new process, and return the modules that it imported."""
    code = "import sys, promptlab.cli\ntry: sys.exit(promptlab.cli.main())\nfinally: print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code, *arguments], text=True).splitlines()[-1].split())


def test_help_imports_nothing_heavy():
    modules = find_imported_modules(["--help"])
    assert "promptlab.cli" in modules
    assert not modules & {"torch", "matplotlib", "pandas", "papermill"}


def test_run_imports_neither_torch_nor_matplotlib_in_the_parent(notebook, tmp_path):
    modules = find_imported_modules(["run", notebook, "--out", str(tmp_path)])
    assert "papermill" in modules
    assert not modules & {"torch", "matplotlib"}


def test_braces_in_the_output_directory_are_plain_characters(notebook, tmp_path):
    assert main(["run", notebook, "--out", str(tmp_path / "{prompt} {")]) == 0
    assert (tmp_path / "{prompt} {" / "demo" / "demo.ipynb").exists()
