"""Atomic writes of files and of directories."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from promptlab.core.errors import PromptlabError

# The files that a reader opens first. They are removed before a directory changes, and put back last.
ENTRY_FILES = ("promptlab.json", "adapter_config.json", "config.json", "classifier.json")
LOCK, STAGING, COMMITTED = ".promptlab-lock", ".promptlab-staging", ".promptlab-committed"


@contextlib.contextmanager
def create_directory(directory: Path) -> Iterator[None]:
    """Create a directory, and report an OSError inside the block, such as a full disk, as a PromptlabError.

    Args:
        directory: The directory that the block writes to.
    """
    try:
        directory.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise PromptlabError(
            f"Cannot write to {directory}: {error.strerror or error}. Free some space or choose another directory."
        ) from error


def write_file(path: Path, content: str | bytes) -> None:
    """Write a file atomically: a reader sees the old file or the new one, never a part.

    Args:
        path: The destination.
        content: Bytes, or text to encode as UTF-8.
    """
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    with create_directory(path.parent):
        try:
            temporary.write_bytes(content.encode("utf-8") if isinstance(content, str) else content)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    """Write a JSON file atomically.

    Args:
        path: The destination.
        value: A JSON value, which may hold numpy values, pandas Series and paths.
    """
    write_file(path, json.dumps(value, indent=1, ensure_ascii=False, default=_convert_to_json) + "\n")


def _convert_to_json(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)


@contextlib.contextmanager
def write_directory(directory: Path, obsolete_pattern: str | None = None) -> Iterator[Path]:
    """Write several files as one transaction. The block writes them to the staging directory that is yielded.

    Until the block ends, `directory` is unchanged, and other writers wait; so the block can check what it would
    replace. One rename then commits the files, and they are moved into place. If the process is killed during that
    move, no reader can open a mix of old and new files, and `recover_directory` completes it.

    Args:
        directory: The destination. Its other files are left alone.
        obsolete_pattern: A glob for files of an earlier write. Those that are not written again are deleted.
    """
    staging = directory / STAGING
    with create_directory(directory), FileLock(directory / LOCK):
        _move_committed_files(directory)
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
            names = {file.name for file in staging.iterdir()}
            staging.rename(directory / COMMITTED)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        _move_committed_files(directory)
        for file in directory.glob(obsolete_pattern) if obsolete_pattern else ():
            if file.name not in names:
                file.unlink()


def recover_directory(directory: Path) -> None:
    """Complete a `write_directory` that was killed after its commit. Call it before reading the directory.

    Args:
        directory: The directory to be read.
    """
    if (directory / COMMITTED).exists():
        with create_directory(directory), FileLock(directory / LOCK):
            _move_committed_files(directory)


def _move_committed_files(directory: Path) -> None:
    committed = directory / COMMITTED
    if not committed.exists():
        return
    files = sorted(committed.iterdir(), key=lambda file: file.name in ENTRY_FILES)
    for file in files:
        if file.name in ENTRY_FILES:
            (directory / file.name).unlink(missing_ok=True)
    for file in files:
        file.replace(directory / file.name)
    committed.rmdir()
