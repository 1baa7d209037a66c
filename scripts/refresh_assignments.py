"""Run the assignments' solutions at the cpu profile, and write each summary into its starter as the expected result.

python scripts/refresh_assignments.py [a1 ...]
"""

import json
import re
import sys
import tempfile
import time
from pathlib import Path

import nbformat

from promptlab.course.classroom import copy_notebooks
from promptlab.course.notebooks import execute_notebook, find_assignments

EXPECTED_RESULT = re.compile(r"(?m)^> .*")

with tempfile.TemporaryDirectory() as copies:
    solved = {path.name: path for path, _ in copy_notebooks(Path(copies), "inserted")}
    for path in find_assignments():
        if not path.name.startswith(tuple(sys.argv[1:]) or ""):
            continue
        start_time = time.monotonic()
        directory = execute_notebook(solved[path.name], {"profile": "cpu"})
        summary = json.loads((directory / "results.json").read_bytes())["summary"]
        starter = nbformat.read(path, as_version=4)
        starter.cells[-1].source = EXPECTED_RESULT.sub(f"> {summary}", starter.cells[-1].source)
        nbformat.write(starter, path)
        print(f"{path.stem}: {time.monotonic() - start_time:.0f} s. {summary}", flush=True)
