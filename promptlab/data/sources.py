"""Where rows come from: the bundled files, the user's files, and public data sets on the hub or in a directory."""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import pandas as pd

from promptlab.core.errors import PromptlabError, build_name_error
from promptlab.core.paths import COURSE
from promptlab.core.progress import is_batch_notebook
from promptlab.data.columns import Column, get_required_names, select_columns
from promptlab.data.tables import input_files, read_rows

HUB_TIMEOUT_SECONDS = 20
RETRY_DELAYS_SECONDS = (2, 4, 8, 16)
MAX_RETRY_DELAY_SECONDS = 60


def get_data_origin() -> str:
    """Return "local" if public data sets come from PROMPTLAB_DATA, which may hold subsets, and otherwise "hub"."""
    return "local" if os.environ.get("PROMPTLAB_DATA") else "hub"


def load_bundled(name: str) -> pd.DataFrame:
    """Load a data set that ships with promptlab.

    Args:
        name: Its file's stem, such as "reviews".
    """
    return pd.DataFrame(read_rows(find_data_file("bundled", name, ())))


def find_data_file(data: str | Path, bundled_name: str, public_names: Iterable[str]) -> Path:
    """Return the file that a loader's `data` argument names.

    Args:
        data: "bundled", or a path.
        bundled_name: The stem of the loader's bundled file.
        public_names: The loader's public data sets, for the message.
    """
    path = COURSE / "data" / f"{bundled_name}.jsonl" if data == "bundled" else Path(data).expanduser()
    if not path.exists():
        raise build_name_error("data set or file", str(data), ["bundled", *public_names])
    return path


def load_columns(path: str | Path, columns: Mapping[str, Column]) -> pd.DataFrame:
    """Load a loader's columns from a file, and record the file as an input.

    Args:
        path: The file.
        columns: The specification of each output column.
    """
    table = select_columns(read_rows(path, get_required_names(columns)), columns, path)
    input_files.add(Path(path).expanduser().resolve())
    return table


def load_public(repository: str, split: str, config: str | None = None, file: str = "") -> pd.DataFrame:
    """Load one split of a public data set, from the directory PROMPTLAB_DATA if that is set, else from the hub.

    Args:
        repository: The data set's name on the hub.
        split: The split's name.
        config: The configuration's name, if it has several.
        file: The split's JSON Lines file on the hub, for a data set whose loading script no longer runs.
    """
    if get_data_origin() == "hub":
        return _load_with_retries(repository, split, config, file)
    path = Path(os.environ["PROMPTLAB_DATA"]).expanduser() / repository / (config or "") / f"{split}.jsonl"
    if not path.is_file():
        raise PromptlabError(
            f"PROMPTLAB_DATA is set, but {path} does not exist. Add that file, unset the variable to use the "
            "hub, or choose the data 'bundled'."
        )
    input_files.add(path.resolve())
    return pd.read_json(path, lines=True, dtype=False, encoding="utf-8")


def _load_with_retries(repository: str, split: str, config: str | None, file: str) -> pd.DataFrame:
    """Load from the hub. After a failure use the cached copy, or else retry if the hub is only busy or slow."""
    import huggingface_hub

    delays = list(RETRY_DELAYS_SECONDS)
    while True:
        try:
            huggingface_hub.dataset_info(repository, timeout=HUB_TIMEOUT_SECONDS)  # `datasets` would wait for minutes
            return _load_from_hub(repository, split, config, file, offline=False)
        except Exception as error:  # the HTTP client's errors share no base class with the hub's
            with contextlib.suppress(OSError, ValueError):
                return _load_from_hub(repository, split, config, file, offline=True)
            requested_delay = _get_retry_delay(error)
            if requested_delay is None or not delays:
                remedy = "Check the connection" if requested_delay is None else "It is busy or slow: try again later"
                raise PromptlabError(
                    f"Cannot get {repository} from the Hugging Face hub ({' '.join(str(error).split()):.200}). "
                    f"{remedy}, point PROMPTLAB_DATA at a directory with a copy, or choose the data 'bundled'."
                ) from error
        time.sleep(max(delays.pop(0), requested_delay))


def _get_retry_delay(error: BaseException | None) -> int | None:
    """Return the delay in seconds that the hub asks for, or None if the failure is not transient."""
    if error is None:
        return None
    response = getattr(error, "response", None)
    if response is not None and (response.status_code == 429 or response.status_code >= 500):
        retry_after = response.headers.get("Retry-After", "")
        return min(int(retry_after), MAX_RETRY_DELAY_SECONDS) if retry_after.isdigit() else 0
    return 0 if type(error).__name__ == "ReadTimeout" else _get_retry_delay(error.__cause__)


def _load_from_hub(repository: str, split: str, config: str | None, file: str, offline: bool) -> pd.DataFrame:
    import datasets
    import huggingface_hub

    with _configure_download(offline):
        if not file:
            return datasets.load_dataset(repository, config, split=split).to_pandas()
        path = huggingface_hub.hf_hub_download(repository, file, repo_type="dataset", local_files_only=offline)
    return pd.read_json(path, lines=True, dtype=False, encoding="utf-8")


@contextlib.contextmanager
def _configure_download(offline: bool) -> Iterator[None]:
    """Set, for the block only, what `load_dataset` has no parameter for: offline mode, and no bars in a batch run."""
    import datasets
    from huggingface_hub import utils

    with contextlib.ExitStack() as stack:
        stack.callback(setattr, datasets.config, "HF_HUB_OFFLINE", datasets.config.HF_HUB_OFFLINE)
        datasets.config.HF_HUB_OFFLINE |= offline
        for library in (datasets, utils):
            if is_batch_notebook() and not library.are_progress_bars_disabled():
                library.disable_progress_bars()
                stack.callback(library.enable_progress_bars)
        yield
