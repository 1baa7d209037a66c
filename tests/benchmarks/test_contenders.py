"""The benchmarks run, and their peers do the same work. Nothing here judges a time."""

import json
import shutil
from importlib.util import find_spec

import pytest
import torch

from benchmarks import (
    classifier_speed,
    controlpe_speed,
    generation_speed,
    harness,
    llama_cpp,
    prca_speed,
    prompt_speed,
    timing,
    udg_speed,
    workers,
)
from benchmarks.table import format_table
from promptlab.experiments.profiles import get_profile
from promptlab.prca import RewardSettings

pytestmark = pytest.mark.slow
each_size = pytest.mark.parametrize("size", ["one", "gpu"])


class InlineWorker:
    """Runs calls in the test's process, where the sizes are patched."""

    result = None

    def submit(self, function, *arguments):
        self.result = function(*arguments)

    def get_result(self, timeout=None):
        return self.result

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


@pytest.fixture
def run_benchmark(tiny, tmp_path, monkeypatch):
    """Return the rows. At the `gpu` size, the compiled peers are traced but get no generated kernels."""
    monkeypatch.setattr(workers, "Worker", InlineWorker)
    monkeypatch.setattr(timing, "REPEAT_COUNT", 1)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    torch.compiler.reset()

    def run(module, kind, size, counts):
        name = module.__name__.removeprefix("benchmarks.").removesuffix("_speed")
        monkeypatch.setitem(module.SIZES, size, counts)
        argv = [
            "--sizes",
            size,
            "--model",
            tiny(kind) if kind else module.CPU_MODEL,
            "--data",
            "bundled",
            "--dtype",
            "float32",
        ]
        argv += ["--out", str(tmp_path), "--no-profile", "--compile-backend", "eager"]
        assert harness.run_benchmarks([name], argv=argv) == 0
        rows = json.loads((tmp_path / f"{name}-{size}.json").read_bytes())["rows"]
        assert format_table(tmp_path, [size]).count("\n") == 1 + sum(not row["peer"] for row in rows)
        compiled = [row for row in rows if "compiled" in row["contender"]]
        assert bool(compiled) == (size == "gpu")
        assert all(row["compiled_graphs"] and not row["recompiled_graphs"] for row in compiled)
        return rows

    return run


@pytest.fixture
def _train_dials_briefly(monkeypatch):
    monkeypatch.setattr(controlpe_speed, "DIAL_SETTINGS", get_profile("smoke").controlpe)


@pytest.mark.usefixtures("_train_dials_briefly")
@pytest.mark.parametrize(("size", "work"), [("one", "grid"), ("gpu", "distill"), ("gpu", "sweep")])
def test_controlpes_peers_generate_the_same_answers(run_benchmark, monkeypatch, size, work):
    monkeypatch.setitem(controlpe_speed.MAX_NEW_TOKENS, work, 6)
    assert {row["same"] for row in run_benchmark(controlpe_speed, "long llama", size, {work: 3})} == {1}


@pytest.mark.skipif(not find_spec("trl"), reason="needs the bench extra")
@pytest.mark.usefixtures("_train_dials_briefly")
def test_trl_reaches_a_similar_loss(run_benchmark):
    losses = [row["loss"] for row in run_benchmark(controlpe_speed, "long llama", "gpu", {"train": 48})]
    assert losses == pytest.approx([losses[0]] * 4, rel=0.03)


@each_size
def test_the_classifiers_peer_predicts_as_the_manual_prompt_does(run_benchmark, size):
    rows = run_benchmark(classifier_speed, "roberta", size, classifier_speed.Size("bundled", 8, 1, 8))
    assert {row["same"] for row in rows if row["work"] == "predict" and row["peer"]} == {1}


@each_size
def test_udgs_peers_generate_as_many_texts(run_benchmark, monkeypatch, size):
    monkeypatch.setattr(udg_speed, "SIZES", {})
    monkeypatch.setattr(udg_speed, "MAX_NEW_TOKENS", 6)
    assert {row["texts"] for row in run_benchmark(udg_speed, "long llama", size, 4)} == {4}


@each_size
def test_prompt_tunings_peers_reach_the_same_loss(run_benchmark, monkeypatch, size):
    monkeypatch.setattr(prompt_speed, "PRETRAINING_STEPS", 1)
    rows = run_benchmark(prompt_speed, "t5", size, (3, 4))
    assert {row["work"] for row in rows if row["peer"]} == {"train", "predict", "ensemble"}
    losses = [row["last loss"] for row in rows if row["work"] == "train"]
    assert losses == pytest.approx([losses[0]] * len(losses), abs=0.011)


@each_size
def test_prcas_peers_generate_the_same_contexts(run_benchmark, monkeypatch, size):
    monkeypatch.setattr(prca_speed, "PRETRAINING_EXAMPLES", 4)
    monkeypatch.setattr(prca_speed, "SETTINGS", RewardSettings("ppo", batch_size=2, max_tokens=8))
    rows = run_benchmark(prca_speed, "t5", size, (3, 2))
    assert {row["same"] for row in rows if row["work"] == "compress"} == {1}
    assert len({row["mean length"] for row in rows if row["work"] == "PPO"}) == 1


@pytest.mark.skipif(not shutil.which(llama_cpp.PROGRAM) or not find_spec("gguf"), reason="needs llama.cpp and gguf")
def test_llama_cpp_generates_the_same_texts(run_benchmark, monkeypatch):
    monkeypatch.setattr(generation_speed, "MAX_NEW_TOKENS", 6)
    rows = run_benchmark(generation_speed, None, "one", 3)  # the server refuses a random model's invalid UTF-8
    assert [row["same"] for row in rows] == [1] * 4
