"""Finding the notebooks and executing them with papermill."""

import ast
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from promptlab.core.errors import PromptlabError, build_name_error
from promptlab.core.files import create_directory, write_file
from promptlab.core.paths import COURSE


def find_notebooks(names: Sequence[str] = ()) -> list[Path]:
    """Return the paths of notebooks.

    Args:
        names: Numbers ("03"), words of a notebook's name ("controlpe") or paths. Empty means the whole course.
    """
    course = sorted((COURSE / "notebooks").glob("[0-9]*.ipynb"))
    notebooks: list[Path] = []
    for name in names:
        if name.endswith(".ipynb") and Path(name).is_file():
            notebooks.append(Path(name))
            continue
        word = name.lower().removesuffix(".ipynb").zfill(2)
        matches = [path for path in course if f"_{word}_" in f"_{path.stem}_"]
        if not matches:
            raise build_name_error("notebook", name, [path.stem for path in course])
        notebooks += matches
    return list(dict.fromkeys(notebooks)) or course


def find_assignments() -> list[Path]:
    """Return the paths of the assignments' starter notebooks."""
    return sorted((COURSE / "notebooks" / "assignments").glob("*.ipynb"))


def read_parameters(notebook: Path) -> dict[str, Any]:
    """Return a notebook's parameters with their defaults. papermill's own inspection skips a line with two "=".

    Args:
        notebook: The notebook's path.
    """
    try:
        cells = json.loads(notebook.read_bytes())["cells"]
        sources = ("".join(cell["source"]) for cell in cells if "parameters" in cell["metadata"].get("tags", []))
        assignments = [node for node in ast.parse("\n".join(sources)).body if isinstance(node, ast.Assign)]
        return {ast.unparse(node.targets[0]): ast.literal_eval(node.value) for node in assignments}
    except (ValueError, KeyError, SyntaxError) as error:
        raise PromptlabError(f"{notebook} must be a notebook whose parameters are literals ({error}).") from error


def assign_parameters(notebooks: Sequence[Path], arguments: Mapping[str, str]) -> dict[Path, dict[str, Any]]:
    """Return the parsed parameters for each notebook. A parameter that no notebook has is an error.

    Args:
        notebooks: The notebooks' paths.
        arguments: The values from the command line, by parameter name.
    """
    defaults = {notebook: read_parameters(notebook) for notebook in notebooks}
    known_names = dict.fromkeys(name for parameters in defaults.values() for name in parameters)
    for name in arguments:
        if name not in known_names:
            raise build_name_error("parameter", name, known_names)
    return {
        notebook: {name: _parse_value(name, text, own[name]) for name, text in arguments.items() if name in own}
        for notebook, own in defaults.items()
    }


def _parse_value(name: str, text: str, default: object) -> object:
    if isinstance(default, str):
        return text
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise PromptlabError(f"The parameter {name} takes a value like {default!r}, not {text!r}.") from None


def execute_notebook(notebook: Path, parameters: Mapping[str, Any]) -> Path:
    """Execute a notebook, and return the directory that holds its executed copy, an HTML copy and its results.

    Args:
        notebook: The notebook's path.
        parameters: The values that replace its defaults.
    """
    import nbconvert

    out = {"out": "runs", **read_parameters(notebook), **parameters}["out"]
    directory = Path(out).expanduser() / notebook.stem
    copy = directory / notebook.name
    if copy.resolve() == notebook.resolve():
        raise PromptlabError(f"The run would overwrite {notebook} itself. Choose another --out.")
    # A second run of this notebook waits, or their files would mix.
    with create_directory(directory), FileLock(directory / ".lock"):
        (directory / "results.json").unlink(missing_ok=True)
        copy.with_suffix(".html").unlink(missing_ok=True)
        _run_papermill(notebook, copy, parameters)
        # A private logger, since the exporter warns about every figure that has no alternative text.
        exporter = nbconvert.HTMLExporter(log=logging.Logger(__name__, logging.ERROR))
        write_file(copy.with_suffix(".html"), exporter.from_filename(str(copy))[0])
    return directory


def _run_papermill(notebook: Path, copy: Path, parameters: Mapping[str, Any]) -> None:
    import papermill
    from nbclient.exceptions import DeadKernelError

    # papermill treats both paths as format strings.
    paths = [str(path).replace("{", "{{").replace("}", "}}") for path in (notebook, copy)]
    try:
        papermill.execute_notebook(
            *paths,
            parameters=dict(parameters),
            progress_bar=False,
            # Shutting down interrupts the kernel, which it may log as an error.
            extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
        )
    except papermill.PapermillExecutionError as error:
        source = "\n".join(f"    {line}" for line in error.source.splitlines()[:3])
        raise PromptlabError(
            f"{notebook.stem} failed in cell [{error.exec_count}]:\n{source}\n"
            f"{error.ename}: {error.evalue.strip()[:800]}\nThe traceback is in {copy}"
        ) from None
    except DeadKernelError:
        raise PromptlabError(
            f"{notebook.stem} stopped because its kernel died, most often for lack of memory. Try a smaller "
            f"--profile. {copy} shows how far it got."
        ) from None
