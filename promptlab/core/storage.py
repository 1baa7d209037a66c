"""Saved objects: a JSON manifest and safetensors files, written as one transaction."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from safetensors import torch as safetensors
from torch import Tensor

from promptlab.core.cache import compute_digest
from promptlab.core.errors import PromptlabError
from promptlab.core.files import LOCK, recover_directory, write_directory, write_json
from promptlab.core.migrations import FORMAT_VERSION, migrate_object

MANIFEST = "promptlab.json"
MAX_SHARD_BYTES = 2**28  # saving copies one shard at a time to the host's memory


class SavedObject(NamedTuple):
    """What `save_object` wrote, in the current format.

    Args:
        info: The settings and other JSON values.
        tensors: The weights by name, on the CPU.
    """

    info: dict[str, Any]
    tensors: dict[str, Tensor]


def save_object(
    directory: str | Path,
    kind: str,
    info: Mapping[str, object],
    tensors: Mapping[str, Tensor],
    write_extra_files: Callable[[Path], None] | None = None,
) -> None:
    """Save an object. It replaces an earlier one of the same kind, and refuses to replace any other.

    Args:
        directory: The destination.
        kind: The object's class name.
        info: Its settings and other JSON values.
        tensors: Its weights by name.
        write_extra_files: Called with the staging directory, to add files to the same transaction.
    """
    directory = Path(directory).expanduser()
    with write_directory(directory, f"weights-{'[0-9a-f]' * 20}.safetensors") as staging:
        saved_kind = read_kind(directory)
        if saved_kind not in (None, kind):
            raise PromptlabError(f"{directory} already holds a saved {saved_kind}. Save the {kind} to a new directory.")
        names = []
        for shard in _split_into_shards(tensors):
            content = safetensors.save({name: tensor.detach().cpu().contiguous() for name, tensor in shard.items()})
            names.append(f"weights-{compute_digest(content)}.safetensors")
            (staging / names[-1]).write_bytes(content)
        write_json(staging / MANIFEST, {"format_version": FORMAT_VERSION, "kind": kind, "weights": names, "info": info})
        if write_extra_files:
            write_extra_files(staging)


def read_kind(directory: Path) -> str | None:
    """Return the kind of the object that a directory holds, or None if it holds no readable manifest.

    Args:
        directory: Any directory.
    """
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads((directory / MANIFEST).read_bytes())["kind"]
    return None


def load_object(directory: str | Path, kind: str) -> SavedObject:
    """Load an object that this or an earlier release saved.

    Args:
        directory: What was given to `save_object`.
        kind: The expected class name.
    """
    directory = Path(directory).expanduser()
    recover_directory(directory)
    with contextlib.suppress(PromptlabError):
        return _read_object(directory, kind)
    # Another process may be replacing the object. Reading takes no lock at first, as the directory may be read-only.
    is_lockable = (directory / LOCK).exists() and os.access(directory, os.W_OK)
    with FileLock(directory / LOCK) if is_lockable else contextlib.nullcontext():
        return _read_object(directory, kind)


def _read_object(directory: Path, kind: str) -> SavedObject:
    if not (directory / MANIFEST).is_file():
        raise PromptlabError(f"{directory} has no {MANIFEST}. Give a directory that `save` wrote.")
    try:
        manifest = json.loads((directory / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise PromptlabError(f"{directory} was saved by a newer promptlab. Upgrade to open it.")
        if manifest["kind"] != kind:
            raise PromptlabError(f"{directory} holds a {manifest['kind']}, not a {kind}.")
        return SavedObject(*migrate_object(manifest, lambda name: _read_shard(directory / name)))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise PromptlabError(f"{directory} is damaged ({error}). Restore it from a copy or save it again.") from error


def load_cached_object(directory: Path | None, kind: str) -> SavedObject | None:
    """Load a cached object, or return None if it is missing or damaged and must be computed again.

    Args:
        directory: The cache entry, or None if there is no cache.
        kind: The expected class name.
    """
    with contextlib.suppress(PromptlabError):
        return load_object(directory, kind) if directory else None
    return None


def _read_shard(file: Path) -> dict[str, Tensor]:
    content = file.read_bytes()
    if compute_digest(content) not in file.name:
        raise ValueError("the weights do not match their checksum")
    return safetensors.load(content)


def _split_into_shards(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    byte_count = 0
    for name, tensor in tensors.items():
        if shard and byte_count + tensor.nbytes > MAX_SHARD_BYTES:
            yield shard
            shard = {}
            byte_count = 0
        shard[name] = tensor
        byte_count += tensor.nbytes
    yield shard
