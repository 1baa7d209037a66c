"""Workers, results files, tables, and the random models' lengths."""

import json
import os
import time
from functools import partial

import numpy as np
import pytest
import torch
import transformers

from benchmarks import harness, peers, real_shapes, roofline, timing, workers
from benchmarks.random_model import make_tokenizer
from benchmarks.results import ResultsFile, merge_results
from benchmarks.table import format_all_rows, format_table
from promptlab.data.sources import load_bundled

HEADER = {"command": "c", "model": "m", "dtype": "torch.bfloat16", "hardware": "GPU", "versions": {}}


def create_row(contender, **values):
    return {"work": "generate", "rows": 8, "contender": contender, "peer": contender != "promptlab", **values}


@pytest.mark.slow
def test_a_call_in_a_kernel_runs_in_another_process_and_its_errors_come_back():
    assert workers.run_in_kernel(os.getpid) != os.getpid()
    with pytest.raises(workers.WorkerError, match="ZeroDivisionError"):
        workers.run_in_kernel(divmod, 1, 0)


@pytest.mark.slow
def test_an_exception_a_crash_and_a_timeout_each_become_a_row(tmp_path):
    preparations = {
        "exception": partial(divmod, 1, 0),
        "crash": partial(os._exit, 3),
        "timeout": partial(time.sleep, 600),
        "last": partial(partial, partial, dict),  # its run returns a function that returns an empty summary
    }
    workload = harness.Workload("work", 1, [harness.Contender(*item) for item in preparations.items()])
    options = harness.Options("one", "model", None, "float32", tmp_path)
    results = ResultsFile(tmp_path / "results.json", "command", "model", "float32")
    with workers.WorkerPool() as pool:
        for contender in workload.contenders:
            runner = harness.Runner(pool, 1 if contender.name == "timeout" else 120, profile=False)
            runner.measure(harness.Entry("name", options, workload, contender, results))
    rows = json.loads(results.path.read_bytes())["rows"]
    assert [row.get("error", "").partition(":")[0] for row in rows] == [
        "ZeroDivisionError",
        "The process exited with code 3",
        "Exceeded the timeout",
        "",
    ]


def test_only_matrix_multiplications_count_in_the_matmul_fraction():
    matrix = torch.ones(64, 64)
    assert timing.measure_matmul_fraction(lambda: partial(time.sleep, 0.01)) == 0
    assert timing.measure_matmul_fraction(lambda: partial(torch.add, matrix, matrix)) == 0
    assert 0 < timing.measure_matmul_fraction(lambda: partial(torch.matmul, matrix, matrix)) <= 1


def test_rows_merge_only_between_comparable_runs():
    earlier = HEADER | {
        "rows": [create_row("promptlab", seconds=2), create_row("compiled", seconds=60, warm_seconds=4)]
    }
    later = HEADER | {"rows": [create_row("compiled", warm_seconds=3)]}
    assert merge_results(earlier, later)["rows"] == [
        earlier["rows"][0],
        create_row("compiled", seconds=60, warm_seconds=3),
    ]
    assert merge_results(earlier | {"hardware": "another GPU"}, later) == later
    larger = HEADER | {"rows": [create_row("compiled", rows=16, warm_seconds=3)]}
    assert merge_results(earlier, larger) == larger


def test_the_gpu_table_compares_our_cold_time_with_cold_and_warm_peers(tmp_path):
    rows = [
        create_row("promptlab", seconds=2, warm_seconds=1, peak_mb=1000, flops=10, bytes=50),
        create_row("eager", seconds=12, peak_mb=2000),
        create_row("compiled", seconds=60, warm_seconds=5, peak_mb=3000),
        create_row("broken", error="Exceeded the timeout"),
    ]
    results = HEADER | {"limits": {"flops": 100, "bytes": 100}, "rows": rows}
    (tmp_path / "udg-gpu.json").write_text(json.dumps(results), encoding="utf-8")
    assert format_table(tmp_path, ["gpu"]).splitlines()[2] == (
        "| UDG: generate | 8 | 2, 1 | eager: 12 | 6.00× | compiled: 5 | 2.50× | 25%, 50% of bandwidth | 1.0, 3.0 |"
    )
    assert "Exceeded the timeout" in format_all_rows(tmp_path, ["gpu"])


def test_generations_cost_counts_a_common_prefix_once(tiny):
    # Two layers of width 32: query and output 32 × 32, key and value 32 × 16, and three MLP matrices 32 × 64.
    body = 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 64)
    head = 400 * 32
    cost = roofline.estimate_generation(tiny("llama"), "bfloat16", [[1, 2, 3], [1, 2, 4, 5]], [2, 4])
    assert cost["flops"] == 2 * (body * 5 + (body + head) * 6)
    assert cost["bytes"] == 2 * ((body + head) * 4 + 2 * 2 * 16 * (2 * 3 + 2 + 4 * 4 + 8))


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampling", [{}, {"do_sample": True, "temperature": 0.8, "top_k": 40}], ids=["greedy", "sampled"]
)
@pytest.mark.parametrize(("model_type", "settings"), [("llama", {}), ("t5", real_shapes.GATED)], ids=["llama", "t5"])
def test_a_stand_ins_outputs_end_at_varied_lengths(tmp_path, model_type, settings, sampling):
    tokenizer = make_tokenizer(4000)
    shape = real_shapes.Shape(model_type, "", 4000, 128, 256, 4, 2, settings)
    real_shapes.build_model(shape, tokenizer).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    reference = peers.ReferenceModel(tmp_path)
    prompts = tokenizer(list(load_bundled("reviews")["text"][:48]))["input_ids"]  # not the calibration's prompts
    transformers.set_seed(0)
    config = peers.build_generation_config(reference, 128, **sampling)
    lengths = list(map(len, peers.generate_in_batches(reference, prompts, config, 48)))
    assert real_shapes.MEAN_LENGTH / 2 < np.mean(lengths) < real_shapes.MEAN_LENGTH * 2
    assert len(set(lengths)) > 16
