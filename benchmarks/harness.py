"""The command line that the benchmarks share: it selects contenders, times one at a time, and records each row."""

import argparse
import contextlib
import fnmatch
import importlib
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import roofline, timing
from benchmarks.results import CPU_SIZES, ResultsFile
from benchmarks.timing import Prepare, Row
from benchmarks.workers import Worker, WorkerError, WorkerPool, run_in_kernel
from promptlab.core import devices

BENCHMARKS = ["controlpe", "classifier", "prompt", "udg", "prca", "generation"]
GPU_SIZES = ["gpu", "equality"]  # both use the `gpu` profile's models; "equality" compares a few float32 outputs
TARGET_GAIN = 2  # on a CPU, a contender below it is profiled


@dataclass(frozen=True)
class Options:
    """The settings of one benchmark at one size."""

    size: str
    model: str
    data: str | None
    dtype: str
    input_directory: Path  # for the adapters and prompts that both sides start from
    compile_mode: str = "reduce-overhead"
    compile_backend: str = "inductor"


class Contender(NamedTuple):
    name: str
    prepare: Prepare  # it is pickled, so a module's function or a partial of one
    is_peer: bool = True
    compiled: bool = False  # with torch.compile


class Workload(NamedTuple):
    name: str
    row_count: int
    contenders: list[Contender]  # promptlab's first


class Entry(NamedTuple):
    """One contender at one workload."""

    benchmark: str
    options: Options
    workload: Workload
    contender: Contender
    results: ResultsFile

    @property
    def label(self) -> str:
        return f"{self.benchmark}/{self.workload.name}/{self.contender.name}"


def list_entries(benchmark: str, size: str, arguments: argparse.Namespace) -> Iterator[Entry]:
    module = importlib.import_module(f"benchmarks.{benchmark}_speed")
    if size not in module.SIZES:
        return
    device = devices.choose_device()
    default_dtype = devices.choose_autocast_dtype if benchmark == "classifier" else devices.choose_dtype
    dtype = arguments.dtype or ("float32" if size == "equality" else str(default_dtype(device)).removeprefix("torch."))
    model = arguments.model or (module.GPU_MODEL if size in GPU_SIZES else module.CPU_MODEL)
    data = arguments.data or module.DATA
    directory = arguments.input_directory / f"{benchmark}-{'cpu' if size in CPU_SIZES else size}"
    options = Options(size, model, data, dtype, directory, arguments.compile_mode, arguments.compile_backend)
    settings = {"sizes": size, "data": data, "dtype": dtype}
    command = f"python -m {module.__name__}" + "".join(f" --{key} {value}" for key, value in settings.items() if value)
    results = ResultsFile(arguments.out / f"{benchmark}-{size}.json", command, model, dtype)
    for workload in module.list_workloads(options):
        first_peer = next((contender for contender in workload.contenders if contender.is_peer), None)
        for contender in workload.contenders:
            if size != "equality" or contender in (workload.contenders[0], first_peer):
                yield Entry(benchmark, options, workload, contender, results)


def may_be_selected(patterns: Sequence[str], benchmark: str) -> bool:
    """Listing a benchmark's contenders loads its data, which is skipped if every pattern names another benchmark."""
    prefixes = [pattern.partition("/")[0] for pattern in patterns]
    return any(prefix == benchmark or prefix not in BENCHMARKS for prefix in prefixes)


def is_selected(entry: Entry, arguments: argparse.Namespace) -> bool:
    contender = entry.contender
    kind = "compiled" if contender.compiled else "eager" if contender.is_peer else "ours"
    is_included = any(fnmatch.fnmatch(entry.label, pattern) for pattern in arguments.only)
    is_excluded = any(fnmatch.fnmatch(entry.label, pattern) for pattern in arguments.skip)
    return kind in arguments.kinds and is_included and not is_excluded


def write_inputs(benchmark: str, options: Options) -> None:
    importlib.import_module(f"benchmarks.{benchmark}_speed").write_inputs(options)


class Runner:
    """Times the entries one at a time. A failure or a timeout becomes a row with an `error`."""

    def __init__(self, pool: WorkerPool, timeout: float, profile: bool) -> None:
        self.pool = pool
        self.timeout = timeout
        self.profile = profile
        self.first_outputs: dict[tuple[Path, str], list] = {}
        self.failure_count = 0

    def wait_for_all(self, workers: Sequence[Worker]) -> list[str | None]:
        """Return each worker's error, or None. The timeout applies to all together."""
        deadline = time.monotonic() + self.timeout
        errors: list[str | None] = []
        for worker in workers:
            try:
                worker.get_result(max(0, deadline - time.monotonic()))
                errors.append(None)
            except WorkerError as error:
                errors.append(str(error))
                worker.__exit__()
        return errors

    def prepare_inputs(self, entries: Sequence[Entry]) -> None:
        """Write each benchmark's inputs, untimed. If that fails, the contenders that need them fail in turn."""
        pending = {entry.options.input_directory: entry for entry in entries}
        self.pool.remaining_count += len(pending)
        group_size = len(pending) if torch.cuda.is_available() else 1
        for start in range(0, len(pending), group_size):
            group = list(pending.values())[start : start + group_size]
            with contextlib.ExitStack() as stack:
                workers = [stack.enter_context(self.pool.take_worker()) for _ in group]
                for worker, entry in zip(workers, group):
                    worker.submit(write_inputs, entry.benchmark, entry.options)
                for entry, error in zip(group, self.wait_for_all(workers)):
                    if error:
                        print(f"Cannot write the inputs of {entry.benchmark}: {error}", flush=True)

    def record_limits(self, entries: Sequence[Entry]) -> None:
        for dtype in {entry.options.dtype for entry in entries if entry.options.size == "gpu"}:
            limits = self.pool.run(roofline.measure_limits, dtype, timeout=self.timeout)
            for entry in entries:
                if entry.options.dtype == dtype:
                    entry.results.header["limits"] = limits

    def measure(self, entry: Entry) -> None:
        contender = entry.contender
        with tempfile.TemporaryDirectory() as directory:
            if entry.options.size in CPU_SIZES:
                call = (timing.measure_median, contender.prepare)
            elif entry.options.size == "gpu" and (contender.compiled or not contender.is_peer):
                call = (timing.measure_cold_and_warm, contender.prepare, Path(directory))
            else:
                call = (timing.measure_cold, contender.prepare)
            try:
                row = self.pool.run(*call, timeout=self.timeout)
            except WorkerError as error:
                row = {"error": str(error)}
        self.record(entry, row)

    def measure_warm_only(self, entries: Sequence[Entry]) -> None:
        """Compile all at once, untimed. Then time each one's second call, while the others are idle."""
        workers = [self.pool.take_worker() for _ in entries]
        for worker, entry in zip(workers, entries):
            worker.submit(timing.compile_run, entry.contender.prepare)
        for worker, entry, error in zip(workers, entries, self.wait_for_all(workers)):
            row = {"error": error}
            with worker:
                if not error:
                    worker.submit(timing.measure_compiled_run)
                    try:
                        row = worker.get_result(self.timeout)
                    except WorkerError as later_error:
                        row = {"error": str(later_error)}
            self.record(entry, row)

    def record(self, entry: Entry, row: Row) -> None:
        """`same` is the fraction of the outputs that equal those of the workload's first contender."""
        workload = entry.workload
        outputs = row.pop("outputs", None)
        key = (entry.results.path, workload.name)
        if outputs is not None and entry.contender == workload.contenders[0]:
            self.first_outputs[key] = outputs
        if outputs is not None and key in self.first_outputs:
            row["same"] = round(float(np.mean([a == b for a, b in zip(outputs, self.first_outputs[key])])), 3)
        names = {"work": workload.name, "rows": workload.row_count, "contender": entry.contender.name}
        entry.results.update_row(names | {"peer": entry.contender.is_peer} | row)
        self.failure_count += "error" in row
        details = ", ".join(f"{key} {value}" for key, value in row.items() if key not in ("flops", "bytes"))
        print(f"{entry.label} ({entry.options.size}): {details}", flush=True)

    def add_cpu_profile(self, entry: Entry) -> None:
        """Time the first contender in a notebook too, and profile any of ours that misses `TARGET_GAIN`."""
        gain = entry.results.get_gain(entry.workload.name, entry.contender.name)
        if gain is None:
            return
        row = {"work": entry.workload.name, "contender": entry.contender.name}
        prepare = entry.contender.prepare
        try:
            if gain < TARGET_GAIN:
                fraction = self.pool.run(timing.measure_matmul_fraction, prepare, timeout=self.timeout)
                row["in products"] = round(fraction, 2)
            if entry.contender == entry.workload.contenders[0]:
                measured = self.pool.run(run_in_kernel, timing.measure_median, prepare, timeout=self.timeout)
                row["in a notebook"] = measured["seconds"]
        except WorkerError as error:
            self.failure_count += 1
            print(f"Cannot profile {entry.label}: {error}", flush=True)
        entry.results.extend_row(row)

    def run(self, entries: Sequence[Entry], parallel_compile: bool) -> None:
        self.prepare_inputs(entries)
        if torch.cuda.is_available():
            self.record_limits(entries)
        deferred = [entry for entry in entries if parallel_compile and entry.contender.compiled]
        for entry in entries:
            if entry not in deferred:
                self.measure(entry)
        self.measure_warm_only(deferred)
        for entry in entries:
            if self.profile and entry.options.size in CPU_SIZES and not entry.contender.is_peer:
                self.add_cpu_profile(entry)


def parse_arguments(description: str | None, argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", choices=CPU_SIZES + GPU_SIZES, default=CPU_SIZES)
    parser.add_argument("--model")
    parser.add_argument("--data")
    parser.add_argument("--dtype", choices=devices.DTYPES)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), help="its other contenders' rows are kept")
    kinds = ["ours", "eager", "compiled"]
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds, help="eager and compiled are the peers")
    parser.add_argument("--only", nargs="+", default=["*"], help="glob patterns for BENCHMARK/WORK/CONTENDER")
    parser.add_argument("--skip", nargs="+", default=[], help="the same, for contenders to leave out")
    parser.add_argument("--list", action="store_true", help="print the selected contenders, and run nothing")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for each contender")
    parser.add_argument("--no-profile", action="store_true", help="on a CPU, omit the profiler and notebook runs")
    parser.add_argument(
        "--parallel-compile", action="store_true", help="compile the peers together, and time them only when warm"
    )
    parser.add_argument("--compile-mode", default=Options.compile_mode)
    parser.add_argument("--compile-backend", default=Options.compile_backend)
    return parser.parse_args(argv)


def run_benchmarks(benchmarks: Sequence[str], description: str | None = None, argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status: 1 if any contender failed."""
    arguments = parse_arguments(description, argv)
    entries: list[Entry] = []
    has_failed = False
    with tempfile.TemporaryDirectory() as directory:
        arguments.input_directory = Path(directory)
        for size in arguments.sizes:
            for benchmark in filter(partial(may_be_selected, arguments.only), benchmarks):
                try:
                    entries += [e for e in list_entries(benchmark, size, arguments) if is_selected(e, arguments)]
                except Exception as error:  # the other benchmarks still run
                    has_failed = True
                    print(f"Cannot run {benchmark} ({size}): {error!r}", flush=True)
        if arguments.list or not entries:
            print("\n".join(f"{entry.label} ({entry.options.size})" for entry in entries) or "No contender matches.")
            return int(has_failed or not entries)
        with WorkerPool(len(entries) + 1) as pool:
            runner = Runner(pool, arguments.timeout, not arguments.no_profile)
            runner.run(entries, arguments.parallel_compile)
    return int(has_failed or runner.failure_count > 0)
