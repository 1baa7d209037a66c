"""One notebook's run: its profile, its output directory, and the results.json that records how it was made."""

import dataclasses
import io
import json
import platform
import time
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from promptlab.core import devices
from promptlab.core.cache import ResultCache, compute_digest
from promptlab.core.errors import PromptlabError, check_number
from promptlab.core.files import write_file, write_json
from promptlab.course.notebooks import find_notebooks
from promptlab.data.tables import is_input_file, write_table
from promptlab.experiments.profiles import get_profile
from promptlab.models.loading import loaded_revisions

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RESULTS_VERSION = 2
# By number, the methods whose profile settings a notebook of the course uses.
NOTEBOOK_METHODS = {
    **dict.fromkeys(["00", "01", "02", "03", "04", "05", "06"], ["controlpe"]),
    **dict.fromkeys(["07", "08"], ["pcp"]),
    "09": ["tuning"],
    "10": ["udg"],
    **dict.fromkeys(["11", "12"], ["prca"]),
    "13": ["pcp", "tuning", "udg"],
}


class Run:
    """The context of one notebook. Its outputs go in `directory`, and `cache` is shared with the other notebooks.

    Args:
        name: The notebook's name.
        profile: The name of the profile, whose settings become the attribute `profile`.
        data: The notebook's `data` parameter, for results.json.
        seed: The notebook's seed.
        out: The parent of `directory` and `cache`.
        **parameters: The notebook's other parameters, for results.json.
    """

    def __init__(self, name: str, profile: str, data: str, seed: int, out: str | Path, **parameters: object) -> None:
        if isinstance(seed, bool) or not isinstance(seed, int) or not 0 <= seed < 2**32:
            raise PromptlabError(f"seed must be an integer from 0 to {2**32 - 1}, not {seed!r}.")
        self.profile = get_profile(profile)
        self.directory = Path(out).expanduser() / name
        self.cache = Path(out).expanduser() / "cache"
        self.metrics: dict[str, Any] = {}
        self._fingerprints: dict[str, str] = {}
        self._output_paths: set[Path] = set()
        self._output_digests = ResultCache(self.directory / ".outputs")
        self._hardware = devices.describe_device(devices.choose_device())
        self._start_time = time.monotonic()
        settings = dataclasses.asdict(self.profile)
        is_in_course = name in [notebook.stem for notebook in find_notebooks()]
        if is_in_course and name[:2] in NOTEBOOK_METHODS:  # any other notebook may use every method
            settings = {key: settings[key] for key in ["name", *NOTEBOOK_METHODS[name[:2]]]}
        self._inputs = {"notebook": name, "profile": settings, "data": data, "seed": seed, "settings": parameters}
        print(f"Profile {self.profile.name}, on the device {devices.choose_device().type}.")
        if self.profile.name == "smoke":
            print("This profile only proves that the code runs. Its metrics mean nothing.")

    def record_data(self, **tables: pd.DataFrame) -> None:
        """Record the fingerprints of the data, and print its row counts.

        Args:
            **tables: The splits, by name.
        """
        self._fingerprints |= {name: compute_digest(table.to_json()) for name, table in tables.items()}
        print("Rows:", ", ".join(f"{len(table)} {name}" for name, table in tables.items()))

    def record_metrics(self, **metrics: object) -> None:
        """Record results for results.json.

        Args:
            **metrics: Numbers, intervals or small tables, by name.
        """
        self.metrics |= _convert_to_json(metrics)

    def get_output_path(self, name: str) -> Path:
        """Return the path of an output in `directory`. The name is numbered if that file is an input, or was edited.

        Args:
            name: The file's name.
        """
        path = self.directory / name
        number = 1
        while is_input_file(path) or (path.exists() and compute_digest(path) not in self._output_digests.entries):
            number += 1
            path = (self.directory / name).with_stem(f"{Path(name).stem}-{number}")
        if number > 1:
            print(f"{name} is an input or was edited, so the output goes to {path.name}.")
        self._output_paths.add(path)
        return path

    def save_table(self, name: str, table: pd.DataFrame) -> None:
        """Save a table as JSON Lines, which keeps lists and line breaks.

        Args:
            name: The file's name without its suffix.
            table: The table.
        """
        write_table(self.get_output_path(f"{name}.jsonl"), table)
        self._record_outputs()

    def save_figure(self, name: str, figure: "Figure") -> None:
        """Save a figure as PNG.

        Args:
            name: The file's name without its suffix.
            figure: The figure.
        """
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=130)
        write_file(self.directory / f"{name}.png", image.getvalue())

    def finish(self, summary: str) -> None:
        """Write results.json.

        Args:
            summary: The result in a sentence. It is printed, and `promptlab run` repeats it.
        """
        versions = {name: version(name) for name in ("promptlab", "torch", "transformers", "peft")}
        results = {
            "format_version": RESULTS_VERSION,
            **_convert_to_json(self._inputs),
            "summary": summary,
            "figures": self.metrics,
            "models": loaded_revisions,
            "data_fingerprints": self._fingerprints,
            "versions": {"python": platform.python_version(), **versions},
            "hardware": self._hardware,
            "seconds": round(time.monotonic() - self._start_time, 1),
        }
        write_json(self.directory / "results.json", results)
        self._record_outputs()
        print(summary)

    def _record_outputs(self) -> None:
        """Note the content of the files just written. A later run replaces a file only while it has that content."""
        for path in filter(Path.exists, self._output_paths):
            self._output_digests.add(compute_digest(path), path.name)
        self._output_paths.clear()


def parse_numbers(name: str, value: object) -> list[float]:
    """Return a notebook's list parameter as sorted, distinct numbers.

    Args:
        name: The parameter's name, for the error message.
        value: A number, a list, or a list as a string, which is how papermill's -p delivers it.
    """
    try:
        if isinstance(value, str):
            value = [float(item) for item in value.strip(" []()").split(",")]
        numbers = value if isinstance(value, list | tuple) else [value]
        if not numbers:
            raise ValueError
    except ValueError:
        raise PromptlabError(f'{name} must be a list of numbers. Pass it as -p {name} "[0, 0.5, 1]".') from None
    return sorted({check_number(f"Each of {name}", number) for number in numbers})


def _convert_to_json(value: object) -> Any:
    """Convert a value to JSON's own types, with NaN as null."""
    if isinstance(value, pd.DataFrame):
        return json.loads(value.reset_index().to_json(orient="records"))
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {str(key): _convert_to_json(item) for key, item in value.items()}
    return json.loads(pd.Series([value], dtype=object).to_json(orient="values", default_handler=str))[0]
