"""The notebooks' first cell, in an environment that has a torch of its own and no promptlab."""

import subprocess
import sys
import venv
import zipfile

import nbformat
import pytest

from promptlab.course.notebooks import find_notebooks

pytestmark = pytest.mark.slow

CELL = nbformat.read(find_notebooks()[0], 4).cells[1].source
COLAB = """
import sys, types
sys.modules["google.colab"] = types.ModuleType("google.colab")
sys.modules["google.colab.files"] = types.SimpleNamespace(upload=lambda: {"promptlab-1-py3-none-any.whl": b""})
"""


def write_wheel(directory, name, version, requirements=""):
    path = directory / f"{name}-{version}-py3-none-any.whl"
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", f"version = {version}")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requirements}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def test_it_installs_once_from_an_upload_and_never_replaces_torch(tmp_path):
    """The wheels are stand-ins, so that nothing is downloaded."""
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env/bin/python"
    settings = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path), "PIP_CONFIG_FILE": "/dev/null"}

    def run_cell(before="", **variables):
        code = f"{before}\n{CELL}\nimport promptlab, torch\nprint(promptlab.version, torch.version)"
        return subprocess.run(
            [python, "-c", code], cwd=tmp_path, env=settings | variables, capture_output=True, text=True
        )

    subprocess.run([python, "-m", "pip", "install", write_wheel(tmp_path, "torch", 1)], env=settings, check=True)
    write_wheel(tmp_path, "torch", 2)
    write_wheel(tmp_path, "promptlab", 1, "Requires-Dist: torch\n")
    incompatible = write_wheel(tmp_path, "promptlab", 2, "Requires-Dist: torch>=2\n")
    (tmp_path / "promptlab").mkdir()  # a clone beside the notebook is not an installation

    assert "Set SOURCE above" in run_cell().stderr
    assert "conflict" in run_cell(PROMPTLAB_SOURCE=str(incompatible)).stderr
    assert run_cell(COLAB).stdout.splitlines()[-1] == "1 1"
    assert run_cell(PROMPTLAB_SOURCE="absent.whl").stdout == "1 1\n"


def test_it_does_nothing_where_promptlab_is_installed():
    assert subprocess.check_output([sys.executable, "-c", CELL], env={"PROMPTLAB_SOURCE": "absent.whl"}) == b""
