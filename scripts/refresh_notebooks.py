"""Run notebooks with their defaults, and copy them, outputs and all, back into notebooks/."""

import shutil
import sys
import time

import nbformat

from promptlab.core.paths import COURSE
from promptlab.course.notebooks import execute_notebook, find_notebooks

KEPT_METADATA = ("tags", "jupyter", "cellView")  # the last two collapse a cell in JupyterLab and on Colab

for notebook in find_notebooks(sys.argv[1:]):
    start_time = time.monotonic()
    directory = execute_notebook(notebook, {})
    executed = nbformat.read(directory / notebook.name, as_version=4)
    executed.metadata.pop("papermill", None)
    for cell in executed.cells:  # drop the timestamps
        cell.metadata = {name: cell.metadata[name] for name in KEPT_METADATA if cell.metadata.get(name)}
    nbformat.write(executed, notebook)
    if notebook.stem == "03_controlpe_sweep":
        shutil.copy(directory / "sweep.jsonl", COURSE / "docs" / "brevity.jsonl")  # for the slider and the README
    print(f"{notebook.stem}: {time.monotonic() - start_time:.0f} s", flush=True)
