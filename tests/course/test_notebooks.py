"""Every notebook runs by itself at the smoke profile, and the committed copies are clean."""

import ast
import importlib
import json
import re

import nbformat
import pytest
from jupyter_client.manager import run_kernel

from promptlab.course.classroom import parse_exercise
from promptlab.course.notebooks import execute_notebook, find_assignments, find_notebooks, read_parameters
from tests.course.wrong_answers import WRONG_ANSWERS

each_notebook = pytest.mark.parametrize("path", find_notebooks(), ids=lambda path: path.stem)
NOTEBOOKS_AND_ASSIGNMENTS = [*find_notebooks(), *find_assignments()]
each_notebook_and_assignment = pytest.mark.parametrize("path", NOTEBOOKS_AND_ASSIGNMENTS, ids=lambda path: path.stem)


def find_tagged_cells(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", [])]


def assert_clean_outputs(notebook):
    nbformat.validate(notebook)
    assert "widgets" not in notebook.metadata
    for output in (output for cell in notebook.cells for output in cell.get("outputs", [])):
        assert output.output_type != "error"
        assert output.get("name") != "stderr", output.text
        assert not any("widget" in kind for kind in output.get("data", {}))


@each_notebook_and_assignment
def test_notebook_runs_alone_with_exercises_unsolved_solved_and_wrong(path, tmp_path):
    notebook = nbformat.read(path, 4)
    exercises = find_tagged_cells(notebook, "exercise")
    for exercise in exercises:
        solution_cell = notebook.cells[notebook.cells.index(exercise) + 1].source
        solution, checks = parse_exercise(exercise.source, solution_cell)
        if checks.startswith("report_"):  # an assignment's experiment, which writes results.json
            notebook.cells.append(nbformat.v4.new_code_cell(solution + checks))
            continue
        for text, replacement in WRONG_ANSWERS[re.search(r"def (\w+)", solution)[1]]:
            assert text in solution
            source = solution.replace(text, replacement) + checks
            notebook.cells.append(nbformat.v4.new_code_cell(source, metadata={"tags": ["wrong"]}))
        notebook.cells.append(nbformat.v4.new_code_cell(solution + checks, metadata={"tags": ["solved"]}))
    nbformat.write(notebook, tmp_path / path.name)

    directory = execute_notebook(tmp_path / path.name, {"profile": "smoke", "data": "bundled", "out": str(tmp_path)})

    executed = nbformat.read(directory / path.name, 4)
    assert_clean_outputs(executed)
    assert json.loads((directory / "results.json").read_bytes())["figures"]
    checked_count = len(exercises) - (path in find_assignments())  # an assignment's experiment has no check
    for tag, expected, count in [("exercise", "Not done yet.", len(exercises)), ("solved", "Correct.", checked_count)]:
        # The kernel may send one printed line in two messages.
        cells = find_tagged_cells(executed, tag)
        outputs = [set("".join(output.text for output in cell.outputs).splitlines()) for cell in cells]
        assert outputs == [{expected}] * count
    for cell in find_tagged_cells(executed, "wrong"):
        assert cell.outputs[0].text.startswith("Not yet"), cell.source


@each_notebook
def test_committed_copy_is_one_clean_cpu_run(path):
    notebook = nbformat.read(path, 4)
    assert_clean_outputs(notebook)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert (len(find_tagged_cells(notebook, "parameters")), find_tagged_cells(notebook, "injected-parameters")) == (
        1,
        [],
    )
    assert {"profile", "data", "seed", "out"} <= set(read_parameters(path))
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert "Profile cpu" in json.dumps([cell.outputs for cell in code])


@each_notebook_and_assignment
def test_notebook_imports_only_exports_of_packages(path):
    packages = {"promptlab", *(f"promptlab.{name}" for name in ("course", "controlpe", "pcp", "tuning", "udg", "prca"))}
    aliases = {"pl": "promptlab", "prca": "promptlab.prca"}
    source = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            assert {alias.name for alias in node.names if alias.name.startswith("promptlab")} <= packages
        if isinstance(node, ast.ImportFrom) and node.module.startswith("promptlab"):
            assert node.module in packages
            names = {alias.name for alias in node.names if f"{node.module}.{alias.name}" not in packages}
            assert names <= set(importlib.import_module(node.module).__all__)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in aliases:
            assert node.attr in importlib.import_module(aliases[ast.unparse(node.value)]).__all__


@pytest.mark.parametrize("path", find_assignments(), ids=lambda path: path.stem)
def test_assignment_has_no_outputs_an_expected_result_and_a_rubric_of_100_points(path):
    cells = nbformat.read(path, 4).cells
    assert not any(cell.get("outputs") for cell in cells)
    assert re.search(r"## Expected result\n.*\n> [^\n]*\d", cells[-1].source, re.DOTALL)
    assert sum(map(int, re.findall(r"\n\|[^|]+\| (\d+) \|", cells[-1].source))) == 100


def test_every_notebook_opens_with_the_same_setup_cell():
    notebooks = [nbformat.read(path, 4) for path in NOTEBOOKS_AND_ASSIGNMENTS]
    assert len({notebook.cells[1].source for notebook in notebooks}) == 1
    assert all(find_tagged_cells(notebook, "setup") == [notebook.cells[1]] for notebook in notebooks)


def test_fusion_notebook_defaults_match_the_earlier_notebooks():
    short, refuse, fusion = map(read_parameters, find_notebooks(["02", "04", "06"]))
    assert fusion["short_prompt"] == short["prompt"]
    assert (fusion["refuse_prompt"], fusion["template"]) == (refuse["prompt"], refuse["template"])
    assert all(fusion[name] == refuse[name] for name in ("data", "refusal", "teacher", "max_new_tokens"))


def test_fusion_notebook_trains_the_refusal_dial_as_its_own_notebook_does():
    refuse, fusion = (nbformat.read(path, 4).cells for path in find_notebooks(["04", "06"]))
    (training,) = (cell.source for cell in refuse if 'dial.train("refuse"' in cell.source)
    assert any(cell.source.endswith(training) for cell in fusion)


@each_notebook_and_assignment
def test_titled_cells_are_collapsed_in_jupyterlab_on_colab_and_on_the_site(path):
    notebook = nbformat.read(path, 4)
    titled = [cell for cell in notebook.cells if cell.source.startswith("# @title")]
    assert notebook.cells[1] in titled
    assert find_tagged_cells(notebook, "hide-input") == titled
    assert all(cell.metadata.jupyter.source_hidden and cell.metadata.cellView == "form" for cell in titled)


def test_live_notebook_is_detected_by_allow_stdin():
    code = "from promptlab.core.progress import is_live_notebook; print(is_live_notebook())"
    printed = []
    with run_kernel() as client:
        for allow_stdin in (True, False):
            client.execute_interactive(
                code,
                allow_stdin=allow_stdin,
                timeout=60,
                output_hook=lambda m: printed.append(m["content"].get("text", "")),
            )
    assert "".join(printed).split() == ["True", "False"]
