import importlib

import pandas as pd
import pytest

from promptlab.core.cache import append_record, read_records
from promptlab.experiments import recorded
from promptlab.experiments.profiles import PROFILES
from promptlab.experiments.reproduce import find_study

SCORES = {("a", "x"): [90, 92, 94], ("a", "y"): [70, 70, 70], ("b", "x"): [88, 89, 90], ("b", "y"): [60, 61]}
RUNS = pd.DataFrame(
    [(*cell, seed, score) for cell, scores in SCORES.items() for seed, score in enumerate(scores)],
    columns=["row", "column", "seed", "score"],
)


def test_table_gives_its_seed_counts():
    assert recorded.tabulate_scores(RUNS).loc["b"].tolist() == ["89.0 (1.0)", "60.5 (0.7)", "2 to 3"]


@pytest.mark.parametrize("file", sorted(recorded.STUDIES_DIRECTORY.glob("*.jsonl")), ids=lambda file: file.stem)
def test_every_committed_row_is_loaded_and_is_a_trial_of_its_study(file):
    is_benchmark = "-" not in file.stem
    study = importlib.import_module(f"benchmarks.{file.stem}_study").STUDY if is_benchmark else find_study(file.stem)
    runs = recorded.load_study(file.stem)
    assert len(runs) == len(file.read_bytes().splitlines())
    for profile in runs["profile"].unique():
        runs = recorded.load_study(file.stem, profile=profile)
        trials = {(trial.row, trial.column, trial.settings["seed"]) for trial in study.list_trials(PROFILES[profile])}
        assert set(zip(runs["row"], runs["column"], runs["seed"])) <= trials


@pytest.mark.parametrize("name", ["pcp-main", "tuning-size", "prca-main"])
def test_rows_of_two_profiles_are_shown_side_by_side(name, tmp_path, monkeypatch):
    cpu_runs = recorded.load_study(name, profile="cpu")
    cpu_rows = read_records(recorded.STUDIES_DIRECTORY / f"{name}.jsonl")
    monkeypatch.setattr(recorded, "STUDIES_DIRECTORY", tmp_path)
    for key, row in cpu_rows.items():
        if row["command"].endswith("cpu"):
            append_record(tmp_path / f"{name}.jsonl", key, row)
    trials = find_study(name).list_trials(PROFILES["gpu"])
    for index, trial in enumerate(trials):
        row = {"command": f"promptlab reproduce {name} --profile gpu", "score": 0.5, "hardware": "Tesla T4"}
        append_record(tmp_path / f"{name}.jsonl", str(index), row | trial._asdict())

    runs = recorded.load_study(name)
    assert runs["score"].tolist() == [*cpu_runs["score"], *[50] * len(trials)]
    assert set(recorded.tabulate_scores(runs).index) == {*cpu_runs["row"], *(f"{trial.row} (gpu)" for trial in trials)}
    cpu_caption, gpu_caption = recorded.describe_study(name).splitlines()
    assert f"--profile cpu`, not run here: {len(cpu_runs)} of" in cpu_caption
    assert "T4" not in cpu_caption
    assert f"--profile gpu`, not run here: {len(trials)} of its {len(trials)} runs" in gpu_caption


def test_answers_of_two_profiles_are_shown_side_by_side(tmp_path, monkeypatch):
    cpu_answers = recorded.load_answers("controlpe-gsm8k")
    rows = read_records(recorded.STUDIES_DIRECTORY / "controlpe-gsm8k.jsonl")
    monkeypatch.setattr(recorded, "STUDIES_DIRECTORY", tmp_path)
    for key, row in rows.items():
        append_record(tmp_path / "controlpe-gsm8k.jsonl", key, row)
        append_record(tmp_path / "controlpe-gsm8k.jsonl", f"{key}-gpu", row | {"command": "any --profile gpu"})

    answers = recorded.load_answers("controlpe-gsm8k")
    assert answers["run"].tolist() == [*cpu_answers["run"], *(cpu_answers["run"] + " (gpu)")]
    assert recorded.load_answers("controlpe-gsm8k", "gpu")["run"].tolist() == cpu_answers["run"].tolist()


def test_paired_difference_averages_the_seeds_first():
    each = [[1.0, 0.5, 0.0], [0.0, 0.5, 1.0], [0.25, 0.25, 0.25]]
    runs = pd.DataFrame({"row": ["a", "a", "b"], "column": "x", "seed": [1, 2, 1], "each": each})
    runs["settings"] = [{"contexts": None}, {"contexts": None}, {"contexts": "truncation"}]
    assert recorded.compare_examples(runs, "a", "b", "x") == pytest.approx((0.25, 0.25, 0.25))
    assert f"{recorded.compare_examples(runs, 'a', 'absent', 'x')}" == "no data"
    table = recorded.tabulate_differences(runs, [("a", "b"), ("a", "absent")])
    assert table["x"].to_dict() == {"a minus b": "+25.0% (+25.0% to +25.0%)", "a minus absent": ""}


def test_two_trained_rows_are_paired_on_the_seeds_that_both_have():
    each = [[0.0, 0.0], [0.5, 0.25], [0.75, 0.5]]
    runs = pd.DataFrame({"row": ["stage 1", "stage 1", "stage 2"], "column": "x", "seed": [1, 2, 2], "each": each})
    runs["settings"] = [{"contexts": None}] * 3
    assert recorded.compare_examples(runs, "stage 2", "stage 1", "x") == pytest.approx((0.25, 0.25, 0.25))
