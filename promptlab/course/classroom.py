"""Copies of the notebooks for a class, and a fork's URL and Colab badges in them."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

from promptlab.core.errors import PromptlabError
from promptlab.core.files import write_json
from promptlab.core.paths import COURSE
from promptlab.course.notebooks import find_assignments, find_notebooks

SOLUTION = re.compile(r"<details><summary>Solution</summary>.*?</details>\s*", re.DOTALL)
SOLUTION_CODE = re.compile(r"```python\n(.*?)```", re.DOTALL)
GITHUB_URL = re.compile(r"(?:(?:git\+)?https://github\.com/|git@github\.com:)([\w.-]+/[\w.-]+?)(?:\.git)?/?")
COLAB = "https://colab.research.google.com"
BADGE = f"[![Open in Colab]({COLAB}/assets/colab-badge.svg)]"

Solutions = Literal["folded", "removed", "inserted"]


def copy_notebooks(directory: Path, solutions: Solutions = "folded") -> Iterator[tuple[Path, bool]]:
    """Copy the course's notebooks and assignments, and yield each copy's path and whether it was written.

    Args:
        directory: The destination. A notebook that is already there may hold someone's work, and is kept.
        solutions: "folded" leaves them as they are, "removed" deletes them, and "inserted" replaces each stub.
    """
    for notebook in [*find_notebooks(), *find_assignments()]:
        copy = directory / notebook.relative_to(COURSE / "notebooks")
        if copy.exists():
            yield copy, False
            continue
        content = json.loads(notebook.read_bytes())
        if solutions == "removed":
            content["cells"] = _remove_solutions(content["cells"])
        elif solutions == "inserted":
            _insert_solutions(content["cells"])
        write_json(copy, content)
        yield copy, True


def _remove_solutions(cells: list[dict[str, Any]]) -> list[dict[str, Any]]:
    for cell in cells:
        if cell["cell_type"] == "markdown":
            cell["source"] = SOLUTION.sub("", "".join(cell["source"]))
    return [cell for cell in cells if cell["source"]]


def parse_exercise(exercise_source: str, solution_source: str) -> tuple[str, str]:
    """Return the code of an exercise's solution, and that of its check.

    Args:
        exercise_source: The exercise's cell: its stub, two blank lines and its check.
        solution_source: The next cell, whose first Python block is the solution.
    """
    return SOLUTION_CODE.findall(solution_source)[0], exercise_source.partition("\n\n\n")[2]


def _insert_solutions(cells: list[dict[str, Any]]) -> None:
    for cell, next_cell in itertools.pairwise(cells):
        if "exercise" in cell["metadata"].get("tags", []):
            solution, check = parse_exercise("".join(cell["source"]), "".join(next_cell["source"]))
            cell.update(source=f"{solution}\n\n{check}", outputs=[])


def stamp_notebooks(directory: Path, url: str, branch: str = "main") -> list[Path]:
    """Make each notebook install promptlab from a GitHub repository, give it a Colab badge, and return their paths.

    Args:
        directory: The notebooks' directory.
        url: The repository's URL.
        branch: The branch to install and to link to.
    """
    match = GITHUB_URL.fullmatch(url.strip())
    if not match or not re.fullmatch(r"[\w./-]+", branch):
        raise PromptlabError("Give the repository as https://github.com/OWNER/NAME, and a plain branch name.")
    notebooks = [*sorted(directory.glob("[0-9]*.ipynb")), *sorted(directory.glob("assignments/*.ipynb"))]
    if not notebooks:
        raise PromptlabError(f"{directory} has no notebooks. Run this in a clone, or give --folder.")
    source_line = f'SOURCE = "git+https://github.com/{match[1]}@{branch}"'
    relative_directory = Path(directory.name) if directory.is_absolute() else directory
    for notebook in notebooks:
        content = json.loads(notebook.read_bytes())
        path = quote((relative_directory / notebook.relative_to(directory)).as_posix())
        badge = f"{BADGE}({COLAB}/github/{match[1]}/blob/{branch}/{path})"
        for index, cell in enumerate(content["cells"]):
            text = "".join(cell["source"])
            if index == 0:
                title, *paragraphs = (part for part in text.split("\n\n") if not part.startswith(BADGE))
                cell["source"] = "\n\n".join([title, badge, *paragraphs]).splitlines(keepends=True)
            elif "setup" in cell["metadata"].get("tags", []):
                cell["source"] = re.sub(r'(?m)^SOURCE = "[^"]*"', source_line, text).splitlines(keepends=True)
        write_json(notebook, content)
    return notebooks
