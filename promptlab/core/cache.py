"""Cache keys, and a cache of small results. A result is reused only if everything that decides it is the same."""

import contextlib
import dataclasses
import hashlib
import json
import sys
import uuid
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash

from promptlab.core import paths
from promptlab.core.errors import PromptlabError
from promptlab.core.files import create_directory
from promptlab.core.migrations import is_flat_record

RECORD_VERSION = 1


class UnidentifiableError(PromptlabError):
    """A value has no content that a cache key could cover, as with a function or an arbitrary object."""


def compute_digest(*parts: object) -> str:
    """Return 20 hexadecimal digits that identify the content of the parts, whatever the code's version.

    Args:
        *parts: Bytes, JSON values, dataclasses, sets, arrays, tensors, pandas objects, torch dtypes and devices,
            paths of files (for their content), or objects whose `cache_key` is not None.

    Raises:
        UnidentifiableError: For any other value.
    """
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else json.dumps(part, sort_keys=True, default=_identify).encode())
        digest.update(b"\0")
    return digest.hexdigest()[:20]


def compute_cache_key(*parts: object) -> str:
    """Return the key of a cached result: the digest of the parts, promptlab's source and the libraries' versions.

    Args:
        *parts: The data, the settings and the models that decide the result, as for `compute_digest`.
            A model wrapper contributes its revision, dtype and device type.
    """
    return compute_digest(CODE_DIGEST, *parts)


def find_cache_key(*parts: object) -> str | None:
    """Return `compute_cache_key(*parts)`, or None if a part cannot be identified and nothing may be reused.

    Args:
        *parts: As for `compute_cache_key`.
    """
    try:
        return compute_cache_key(*parts)
    except UnidentifiableError:
        return None


def _identify(value: Any) -> object:
    """Convert a value that JSON lacks to one that identifies it."""
    torch = sys.modules.get("torch")
    if _has_own_cache_key(value):
        return [getattr(value, "__qualname__", type(value).__qualname__), value.cache_key]
    if isinstance(value, bytes):
        return xxhash.xxh3_128_hexdigest(value)
    if isinstance(value, Path) and value.is_file():
        with value.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    if isinstance(value, set | frozenset):
        return sorted(map(compute_digest, value))
    if torch and isinstance(value, torch.dtype | torch.device):
        return str(value)
    if torch and isinstance(value, torch.Tensor):
        content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return [value.dtype, list(value.shape), xxhash.xxh3_128_hexdigest(content)]
    if hasattr(value, "columns") and hasattr(value, "to_numpy"):  # a DataFrame
        return list(value.items())
    if hasattr(value, "tolist"):  # a numpy value or a pandas Series
        return value.tolist()
    is_own_class = type(value).__module__.startswith("promptlab.")
    if dataclasses.is_dataclass(value) and is_own_class and not hasattr(value, "cache_key"):
        return [type(value).__qualname__, vars(value)]
    raise UnidentifiableError(f"A value of type {type(value).__name__} cannot be cached. Give it a cache_key.")


def _has_own_cache_key(value: Any) -> bool:
    """A key that is inherited from a user's class, or copied by `functools.wraps`, identifies other code."""
    key = getattr(value, "cache_key", None)
    if key is None or hasattr(value, "to_numpy") or key == getattr(getattr(value, "__wrapped__", 0), "cache_key", None):
        return False
    cls = value if isinstance(value, type) else type(value)
    is_computed = isinstance(getattr(cls, "cache_key", None), property)
    return is_computed or "cache_key" in vars(cls) or "cache_key" in vars(value)


CODE_DIGEST = compute_digest(sorted(paths.PACKAGE.rglob("*.py")), version("torch"), version("transformers"))


def read_records(*files: Path) -> dict[str, Any]:
    """Read what `append_record` wrote, by key. A truncated or altered line fails its checksum and is skipped.

    Args:
        *files: JSON Lines files. A missing one is empty.
    """
    records = {}
    lines = (line for file in files if file.exists() for line in file.read_bytes().splitlines())
    for line in lines:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            record = json.loads(line)
            if is_flat_record(record):
                records[record["key"]] = record
            elif record["check"] == compute_digest(record["format_version"], record["key"], record["value"]):
                records[record["key"]] = record["value"]
    return records


def append_record(file: Path, key: str, value: object) -> None:
    """Append one line, with a checksum, to a JSON Lines file.

    Args:
        file: The file, which is created if need be.
        key: The record's key.
        value: A JSON value.
    """
    record = {"format_version": RECORD_VERSION, "key": key, "value": value}
    line = json.dumps(record | {"check": compute_digest(RECORD_VERSION, key, value)}) + "\n"
    with create_directory(file.parent), file.open("a+b") as stream:
        stream.seek(max(0, stream.tell() - 1))
        is_truncated = stream.read(1) not in (b"", b"\n")  # the last writer was killed in mid-line
        stream.write(b"\n" * is_truncated + line.encode())


class ResultCache:
    """Small results by key, in `entries`. Each is appended to disk as soon as it exists.

    Args:
        directory: Where the results are kept, or None for memory only. Each instance writes its own file, so
            several processes can share a directory.
    """

    def __init__(self, directory: Path | None = None) -> None:
        self.file = directory / f"{uuid.uuid4().hex}.jsonl" if directory else None
        self.entries = read_records(*sorted(directory.glob("*.jsonl"))) if directory else {}

    def add(self, key: str, value: object) -> None:
        """Store a result.

        Args:
            key: A key from `compute_cache_key`.
            value: A JSON value.
        """
        self.entries[key] = value
        if self.file:
            append_record(self.file, key, value)


def get_unfinished_directory(key: str) -> Path:
    """Return the directory for the state of a call in progress, under a parent that only the user can read.

    Args:
        key: The call's cache key. The caller deletes the directory when the call succeeds.
    """
    parent = paths.USER_CACHE / "unfinished"
    with contextlib.suppress(OSError):  # a read-only home directory is reported when something is written
        parent.mkdir(parents=True, exist_ok=True)
        parent.chmod(0o700)
    return parent / key
