import itertools
import os
import signal
import subprocess
import sys

import pytest

from promptlab.core.files import recover_directory, write_directory

NAMES = ["adapter_config.json", "adapter_model.safetensors", "labels.json", "promptlab.json"]

# Sends itself SIGKILL just before its n-th file system operation. It does not import torch, so it starts quickly.
WRITER = """
import os, signal, sys
from pathlib import Path
from promptlab.core.files import write_directory

directory, remaining, names = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]

def count_operation(event, arguments):
    global remaining
    if event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir") and str(directory) in str(arguments[0]):
        remaining -= 1
        if remaining == 0:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(count_operation)
with write_directory(directory) as staging:
    for name in names:
        (staging / name).write_bytes(b"new")
"""


def write_files(directory, content):
    with write_directory(directory) as staging:
        for name in NAMES:
            (staging / name).write_bytes(content)


def read_contents(directory):
    return {(directory / name).read_bytes() if (directory / name).exists() else None for name in NAMES}


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_sigkill_at_any_operation_leaves_the_old_files_or_the_new(tmp_path):
    outcomes = []
    for operation_index in itertools.count(1):
        directory = tmp_path / str(operation_index)
        write_files(directory, b"old")
        process = subprocess.run([sys.executable, "-c", WRITER, directory, str(operation_index), *NAMES])
        if process.returncode == 0:
            break
        assert process.returncode == -signal.SIGKILL
        if (directory / "adapter_config.json").exists():  # peft does not call recover_directory
            assert len(read_contents(directory) - {None}) == 1
            assert (directory / "adapter_model.safetensors").exists()
        recover_directory(directory)
        (content,) = read_contents(directory)
        outcomes.append(content)
        write_files(directory, b"next")
        assert read_contents(directory) == {b"next"}
    assert set(outcomes) == {b"old", b"new"}
    assert outcomes == sorted(outcomes, reverse=True)  # there is one commit point


def test_an_exception_in_the_block_changes_nothing(tmp_path):
    write_files(tmp_path, b"old")
    with pytest.raises(KeyboardInterrupt), write_directory(tmp_path) as staging:
        (staging / NAMES[0]).write_bytes(b"new")
        raise KeyboardInterrupt
    assert read_contents(tmp_path) == {b"old"}
    assert not staging.exists()
