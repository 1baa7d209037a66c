"""The measurements of one contender, which run inside its worker process."""

import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.profiler import ProfilerActivity

MIN_SECONDS = 2.0  # on a CPU, a shorter run is repeated, and the median is reported
REPEAT_COUNT = 3
MATMUL_OPERATORS = re.compile(r"^aten::(mm|addmm_?|bmm|baddbmm|_scaled_dot.*)$|^mkldnn::")  # fused attention too

Row = dict[str, Any]
Summarize = Callable[[], Row]  # describes the output, after the clock has stopped
Run = Callable[[], Summarize]  # the timed work
Prepare = Callable[[], Run]  # loads what the work needs

_compiled_runs: list[tuple[Run, Row]] = []  # kept in the worker from `compile_run` to `measure_compiled_run`


def get_peak_mb() -> int:
    """Return the peak size of the CUDA tensors, or on a CPU the peak resident size of the process."""
    if torch.cuda.is_available():
        return round(torch.cuda.max_memory_allocated() / 1e6)
    import resource

    unit_bytes = 1 if psutil.MACOS else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes / 1e6)


def initialize_device() -> None:
    """Create the CUDA context. The peers also avoid cuDNN's attention, which builds a plan for each new shape."""
    if torch.cuda.is_available():
        torch.backends.cuda.enable_cudnn_sdp(False)
        torch.ones(8, 8, device="cuda").matrix_power(2).sum().item()


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    """Return the seconds until the device has finished the call, and its result."""
    start = time.perf_counter()
    result = function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def time_first_run(prepare: Prepare) -> tuple[Run, Row]:
    initialize_device()
    loading_seconds, run = time_call(prepare)
    seconds, summarize = time_call(run)
    row = {"seconds": round(seconds, 3), "loading": round(loading_seconds, 2), "peak_mb": get_peak_mb()}
    return run, row | summarize()


def time_warm_run(run: Run) -> Row:
    """Time a later call. If it compiles again, the row says so: that time is not a warm one."""
    statistics_of_dynamo = torch._dynamo.utils.counters["stats"]
    graph_count = statistics_of_dynamo["unique_graphs"]
    row: Row = {"warm_seconds": round(time_call(run)[0], 3)}
    if statistics_of_dynamo["unique_graphs"]:
        row["compiled_graphs"] = graph_count
        row["recompiled_graphs"] = statistics_of_dynamo["unique_graphs"] - graph_count
    return row


def measure_median(prepare: Prepare) -> Row:
    rows = [time_first_run(prepare)[1]]
    while rows[0]["seconds"] < MIN_SECONDS and len(rows) < REPEAT_COUNT:
        rows.append(time_first_run(prepare)[1])
    return rows[0] | {key: statistics.median(row[key] for row in rows) for key in ("seconds", "loading")}


def measure_cold(prepare: Prepare) -> Row:
    return time_first_run(prepare)[1]


def measure_cold_and_warm(prepare: Prepare, empty_directory: Path) -> Row:
    """`seconds` is the first call, with compilation (from an empty cache) or graph capture."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(empty_directory)
    run, row = time_first_run(prepare)
    return row | time_warm_run(run)


def compile_run(prepare: Prepare) -> None:
    """Make the first call while other workers make theirs. Its time is therefore discarded."""
    import torch._inductor.config

    torch._inductor.config.compile_threads = 4
    run, row = time_first_run(prepare)
    del row["seconds"], row["loading"]
    _compiled_runs.append((run, row))
    torch.cuda.empty_cache()


def measure_compiled_run() -> Row:
    run, row = _compiled_runs.pop()
    return row | time_warm_run(run)


def measure_matmul_fraction(prepare: Prepare) -> float:
    """Return the fraction of a CPU run that is spent in matrix multiplication. The profiler's overhead lowers it."""
    run = prepare()
    with torch.profiler.profile(activities=[ProfilerActivity.CPU]) as profile:
        seconds, _ = time_call(run)
    events = profile.profiler.kineto_results.events()  # raw events: torch takes minutes to build its table
    spans = sorted((event.start_ns(), event.end_ns()) for event in events if MATMUL_OPERATORS.search(event.name()))
    total_ns = 0
    covered_until = 0
    for start, end in spans:  # nested operators count once
        total_ns += max(0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return total_ns / 1e9 / seconds
