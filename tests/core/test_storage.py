import errno
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from promptlab import PromptlabError
from promptlab.core import storage
from promptlab.core.storage import MANIFEST, load_cached_object, load_object, save_object


def save_number(directory, number, kind="thing"):
    save_object(directory, kind, {"number": number}, {"weight": torch.tensor([number])})


def load_number(directory):
    """Return the saved number, after checking that the manifest and the weights come from one save."""
    info, tensors = load_object(directory, "thing")
    assert tensors["weight"].tolist() == [info["number"]]
    return info["number"]


def test_saving_again_replaces_the_object_and_keeps_other_files(tmp_path):
    for name in ("notes.txt", "weights-mine.safetensors"):
        (tmp_path / name).write_bytes(b"mine")
    save_number(tmp_path, 1)
    save_number(tmp_path, 2)
    assert load_number(tmp_path) == 2
    suffixes = sorted(path.suffix for path in tmp_path.glob("[!.]*"))
    assert suffixes == [".json", ".safetensors", ".safetensors", ".txt"]
    assert (tmp_path / "weights-mine.safetensors").read_bytes() == b"mine"


def test_saving_into_another_kinds_directory_is_refused(tmp_path):
    save_number(tmp_path, 1)
    with pytest.raises(PromptlabError, match="already holds a saved thing"):
        save_number(tmp_path, 2, kind="other")
    assert load_number(tmp_path) == 1


def test_concurrent_saves_leave_one_whole_object(tmp_path):
    barrier = threading.Barrier(2, timeout=30)

    def save_with_other_thread(number):
        barrier.wait()
        save_number(tmp_path, number)

    with ThreadPoolExecutor(2) as pool:
        for first in range(0, 80, 2):
            list(pool.map(save_with_other_thread, [first, first + 1]))
            assert load_number(tmp_path) in (first, first + 1)
            assert len(list(tmp_path.glob("*.safetensors"))) == 1


def test_a_large_object_is_saved_in_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MAX_SHARD_BYTES", 100)
    tensors = {f"weight{index}": torch.full((size,), float(index)) for index, size in enumerate([10, 10, 10, 99, 1])}
    save_object(tmp_path, "thing", {}, tensors)
    assert len(list(tmp_path.glob("*.safetensors"))) == 4
    torch.testing.assert_close(load_object(tmp_path, "thing").tensors, tensors)
    save_number(tmp_path, 1)
    assert len(list(tmp_path.glob("*.safetensors"))) == 1


@pytest.mark.parametrize("successful_write_count", [0, 1])
def test_a_full_disk_is_explained_and_keeps_the_earlier_save(tmp_path, monkeypatch, successful_write_count):
    save_number(tmp_path, 1)
    write_bytes = Path.write_bytes
    remaining_writes = iter(range(successful_write_count))

    def write_until_full(path, content):
        if next(remaining_writes, None) is None:
            write_bytes(path, content[:5])
            raise OSError(errno.ENOSPC, "No space left on device")
        write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    with pytest.raises(PromptlabError, match="No space left"):
        save_number(tmp_path, 2)
    assert load_number(tmp_path) == 1


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
def test_corruption_is_an_error_for_a_saved_object_and_a_miss_for_a_cached_one(tmp_path, pattern):
    save_object(tmp_path, "thing", {}, {"weight": torch.ones(9)})
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(path.read_bytes()[:-2] + b"!!")
    with pytest.raises(PromptlabError, match="damaged"):
        load_object(tmp_path, "thing")
    assert load_cached_object(tmp_path, "thing") is None


def test_loading_another_kind_or_a_newer_format_is_refused(tmp_path):
    save_object(tmp_path, "thing", {}, {})
    with pytest.raises(PromptlabError, match="holds a thing"):
        load_object(tmp_path, "other")
    (tmp_path / MANIFEST).write_text(json.dumps({"format_version": 99}), encoding="utf-8")
    with pytest.raises(PromptlabError, match="newer"):
        load_object(tmp_path, "thing")


def test_an_object_can_be_loaded_while_it_is_saved_again(tmp_path):
    def save_repeatedly():
        for value in range(100):
            save_object(tmp_path, "kind", {"value": value}, {"weight": torch.tensor(value)})

    save_object(tmp_path, "kind", {"value": 0}, {"weight": torch.tensor(0)})
    writer = threading.Thread(target=save_repeatedly)
    writer.start()
    while writer.is_alive():
        info, tensors = load_object(tmp_path, "kind")
        assert info["value"] == tensors["weight"]
