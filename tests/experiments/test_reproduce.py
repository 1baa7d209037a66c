import json
import shutil

import pytest
import torch

import promptlab as pl
from promptlab.cli import main
from promptlab.core.cache import read_records
from promptlab.experiments.reproduce import Study, Trial
from promptlab.experiments.studies.pcp import STUDIES


@pytest.fixture
def run_toy_study(monkeypatch, tmp_path):
    """run_toy_study(name, ...) runs the command, and returns its exit status and the seeds that it measured."""
    trials = [Trial("method", "task", {"seed": seed}) for seed in (1, 2, 3)]

    def run_command(name="toy", *flags, errors=(), profile="cpu"):
        measured = []

        def measure(settings):
            measured.append(settings["seed"])
            if settings["seed"] in errors:
                raise errors[settings["seed"]]
            return {"score": settings["seed"] / 10}

        for alias in ("toy", "twin"):
            monkeypatch.setitem(STUDIES, f"pcp-{alias}", Study(lambda _: trials, measure, lambda _: None))
        return main(["reproduce", f"pcp-{name}", "--profile", profile, "--out", str(tmp_path), *flags]), measured

    return run_command


def test_one_failure_loses_nothing_and_only_it_is_retried(run_toy_study, tmp_path, capsys):
    assert run_toy_study(errors={2: RuntimeError("no luck")}) == (1, [1, 2, 3])
    printed = capsys.readouterr()
    assert "seed 2: RuntimeError: no luck" in printed.err
    assert "20.0 (14.1) [2 of 3 seeds]" in printed.out
    assert "Resuming" not in printed.err
    assert run_toy_study() == (0, [2])
    assert capsys.readouterr().err.count("Resuming: 2 of 3 runs") == 1
    table = (tmp_path / "studies/pcp-toy.cpu.csv").read_text(encoding="utf-8")
    assert table == ",task\nmethod,20.0 (10.0)\n"


def test_study_resumes_after_a_truncated_line(run_toy_study, tmp_path, capsys):
    assert run_toy_study(errors={3: KeyboardInterrupt()})[0] == 130
    file = tmp_path / "studies/pcp-toy.jsonl"
    file.write_bytes(file.read_bytes()[:-20])
    capsys.readouterr()
    assert run_toy_study("toy", "--dry-run") == (0, [])
    assert [line[:5] for line in capsys.readouterr().out.splitlines()] == ["done ", "to do", "to do"]
    assert run_toy_study() == (0, [2, 3])
    assert run_toy_study() == (0, [])


def test_studies_share_their_common_runs(run_toy_study, tmp_path):
    run_toy_study()
    assert run_toy_study("twin") == (0, [])
    assert len(read_records(tmp_path / "studies/pcp-twin.jsonl")) == 3


def test_rows_of_each_profile_are_kept_with_their_environment(run_toy_study, tmp_path):
    run_toy_study()
    assert run_toy_study(profile="gpu") == (0, [1, 2, 3])
    assert run_toy_study() == (0, [])
    rows = list(read_records(tmp_path / "studies/pcp-toy.jsonl").values())
    assert [row["profile"] for row in rows] == ["cpu"] * 3 + ["gpu"] * 3
    assert all("float" in row["dtype"] and row["hardware"] for row in rows)
    assert all(row["versions"]["promptlab"] == pl.__version__ for row in rows)


@pytest.mark.parametrize(
    ("target", "value"),
    [
        ("promptlab.core.cache.CODE_DIGEST", "other code"),
        ("promptlab.core.devices.choose_autocast_dtype", lambda device: torch.float64),
        ("promptlab.core.devices.choose_device", lambda: torch.device("meta")),
    ],
)
def test_other_code_dtype_or_device_repeats_the_runs(run_toy_study, monkeypatch, target, value):
    monkeypatch.setattr("promptlab.core.devices.choose_autocast_dtype", lambda device: torch.float32)
    run_toy_study()
    monkeypatch.setattr(target, value)
    assert run_toy_study() == (0, [1, 2, 3])


def test_row_of_the_first_release_is_kept_but_not_reused(run_toy_study, tmp_path):
    file = tmp_path / "studies/pcp-toy.jsonl"
    file.parent.mkdir()
    file.write_text('{"format_version": 1, "key": "old", "score": 0.9, "settings": {"seed": 2}}\n', encoding="utf-8")
    assert run_toy_study() == (0, [1, 2, 3])
    assert read_records(file)["old"]["score"] == 0.9


def test_pcp_main_runs_on_a_tiny_model(tiny, tmp_path, patch_smoke_profile):
    patch_smoke_profile("pcp", model=tiny("roberta"), grid=[{"learning_rate": 0.0}, {"learning_rate": 1e-3}])
    assert main(["reproduce", "pcp-main", "--profile", "smoke", "--out", str(tmp_path)]) == 0
    rows = list(read_records(tmp_path / "studies/pcp-main.jsonl").values())
    assert [row["row"] for row in rows] == ["fine-tuning", "manual prompt", "PCP"]
    assert 0 < rows[1]["trained_parameters"] < rows[2]["trained_parameters"]


def test_flipped_labels_or_new_weights_repeat_the_run(tiny, tmp_path, monkeypatch, patch_smoke_profile):
    monkeypatch.setenv("PROMPTLAB_DATA", str(tmp_path))
    model = shutil.copytree(tiny("roberta"), tmp_path / "model")
    profile = patch_smoke_profile("pcp", model=str(model), n_test=None)
    trial = STUDIES["pcp-baselines"].list_trials(profile)[0]
    trial.settings["task"] = "sst2"
    monkeypatch.setitem(STUDIES, "pcp-one", STUDIES["pcp-baselines"]._replace(list_trials=lambda _: [trial]))
    (tmp_path / "stanfordnlp/sst2").mkdir(parents=True)

    def write_split(split, labels):
        lines = [json.dumps({"sentence": f"{split} {index} .", "label": label}) for index, label in enumerate(labels)]
        (tmp_path / f"stanfordnlp/sst2/{split}.jsonl").write_text("\n".join(lines), encoding="utf-8")

    def reproduce_scores():
        assert main(["reproduce", "pcp-one", "--profile", "smoke", "--out", str(tmp_path)]) == 0
        return [row["score"] for row in read_records(tmp_path / "studies/pcp-one.jsonl").values()]

    write_split("train", [0, 1] * 6)
    write_split("validation", [0, 0, 0, 0, 1])
    (score,) = reproduce_scores()
    assert reproduce_scores() == [score]
    write_split("validation", [1, 1, 1, 1, 0])
    assert reproduce_scores() == pytest.approx([score, 1 - score])
    weights = bytearray((model / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (model / "model.safetensors").write_bytes(weights)
    assert len(reproduce_scores()) == 3
