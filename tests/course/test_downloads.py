import shutil

import nbformat
import pytest
import torch

from promptlab.cli import main
from promptlab.course import downloads, load_pretrained
from promptlab.course.notebooks import find_notebooks, read_parameters
from promptlab.experiments.profiles import PROFILES


@pytest.mark.parametrize("path", find_notebooks(), ids=lambda path: path.stem)
def test_download_knows_each_notebooks_default_data(path):
    assert read_parameters(path)["data"] in {"bundled", *downloads.PUBLIC_SETS}


@pytest.mark.parametrize("path", find_notebooks(), ids=lambda path: path.stem)
def test_download_knows_each_notebooks_models(path):
    code = "".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")
    cpu = PROFILES["cpu"]
    models_by_expression = {
        "(size.chat_model": cpu.controlpe.chat_model,
        "controlpe.chat_model": cpu.controlpe.chat_model,
        ".reasoning_model": cpu.controlpe.reasoning_model,
        "profile.pcp": cpu.pcp.model,
        "profile.tuning": cpu.tuning.models[0],
        "profile.udg": cpu.udg.generator,
        "sizes.pcp.model": cpu.pcp.model,
        "sizes.pcp.embedder": cpu.pcp.embedder,
        "sizes.tuning.models": cpu.tuning.models[0],
        "sizes.udg.generator": cpu.udg.generator,
        "size.span_corrupted": cpu.tuning.span_corrupted,
        "size.classifier": cpu.udg.classifier,
        "size.adapter": cpu.prca.adapter,
        "RANKER": downloads.RANKER,
        "EMBEDDER": downloads.EMBEDDER,
        **{f"readers[{index}]": name for index, name in enumerate(cpu.prca.readers)},
    }
    expected = {model for expression, model in models_by_expression.items() if expression in code}
    assert set(downloads.get_notebook_models(path, cpu)) == expected


def test_one_failed_download_does_not_stop_the_others(monkeypatch, tmp_path, capsys):
    def fake_download(name, **_):
        if "360M" in name:
            raise OSError
        (tmp_path / "model.safetensors").write_bytes(bytes(2_000_000))
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", fake_download)
    monkeypatch.setattr(downloads, "load_public_splits", lambda _: [])
    assert main(["download", "05", "01", "--profile", "cpu"]) == 1
    printed = capsys.readouterr()
    assert "2 MB  HuggingFaceTB/SmolLM2-135M" in printed.out and "SmolLM2-360M" in printed.err


def test_model_without_safetensors_on_its_main_branch_loads_offline_after_download(tiny, monkeypatch, tmp_path):
    name = str(shutil.copytree(tiny("t5"), tmp_path / "older"))
    (tmp_path / "main").mkdir()
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path / "main")
    monkeypatch.setattr("promptlab.models.loading.get_revision", lambda _: "fixed")
    assert downloads.download_model(name) > 0
    (tmp_path / "older" / "model.safetensors").unlink()
    offline, online = (load_pretrained(None, source, "cpu")[0] for source in (name, tiny("t5")))
    torch.testing.assert_close(offline.state_dict(), online.state_dict())
