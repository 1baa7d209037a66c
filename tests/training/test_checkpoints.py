"""Checkpoints of real models, when the disk or the training run fails."""

from pathlib import Path

import pytest
import torch

import promptlab as pl
from promptlab.core import paths
from promptlab.training import checkpoints


@pytest.fixture(autouse=True)
def _save_every_step(monkeypatch):
    monkeypatch.setattr(checkpoints, "MIN_INTERVAL_SECONDS", 0)


def test_a_corrupt_checkpoint_is_ignored(tiny, reviews, monkeypatch, capsys):
    def fit():
        return pl.FineTuning(tiny("roberta"), steps=4, device="cpu").fit(*reviews)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.Checkpoint, "delete", lambda _: None)
        expected = fit().losses_
    (file,) = paths.USER_CACHE.rglob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + b"\1" * 4)
    assert fit().losses_ == expected
    assert "Resuming" not in capsys.readouterr().err
    assert not file.exists()


def test_a_full_disk_does_not_stop_training_and_is_reported_by_save(tiny, reviews, monkeypatch, tmp_path):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    earlier = pl.FineTuning(tiny("roberta"), steps=2).fit(*reviews)
    earlier.save(tmp_path / "saved")
    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    classifier = pl.FineTuning(tiny("roberta"), steps=2, seed=1).fit(*reviews)
    with pytest.raises(pl.PromptlabError, match="No space left"):
        classifier.save(tmp_path / "saved")
    assert pl.FineTuning.load(tmp_path / "saved").losses_ == earlier.losses_


def test_a_non_finite_loss_keeps_the_earlier_dial_and_saves_nothing(make_dial, tmp_path):
    dial = make_dial(cache=tmp_path)
    dial.model.model.norm.weight[0] = torch.nan
    earlier = dial.dials["a"]
    with pytest.raises(pl.PromptlabError, match="not finite"):
        dial.train("a", [{"question": "Why?", "answer": "So."}])
    assert dial.dials["a"] is earlier
    assert not list(tmp_path.rglob("*.safetensors"))
