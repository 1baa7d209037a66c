"""Run the course's notebooks through papermill on a GPU, several at a time, with random-weight stand-in models.

python -m benchmarks.notebooks MODEL_DIRECTORY --sizes smoke shapes --precisions native t4

Sizes: "smoke" and "gpu" are those profiles. "shapes" is the `smoke` profile's counts with models of the `gpu`
profile's shapes. Precisions: "native" is the GPU's own (bfloat16 from Ampere on), and "t4" is float16 in 15 GB.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.gpu_limits import T4_BYTES
from benchmarks.real_shapes import get_repository_directory, list_model_roles
from benchmarks.workers import kill_process_tree
from promptlab.core.cache import append_record
from promptlab.course.notebooks import find_notebooks
from promptlab.experiments.profiles import get_profile

REPOSITORY = Path(__file__).resolve().parents[1]
SMOKE_BYTES = 5e9
CONTEXT_BYTES = 0.8e9  # each process's CUDA context, which torch's memory limit does not count
EXECUTE = """
import json, pathlib, sys
from promptlab.core.errors import PromptlabError
from promptlab.course.notebooks import execute_notebook

try:
    execute_notebook(pathlib.Path(sys.argv[1]), json.loads(sys.argv[2]))
except PromptlabError as error:
    sys.exit(str(error))
"""
# IPython runs this before the first cell. It only warns about an error here, so the report proves that it ran.
STARTUP = """
def _configure_kernel():
    import json, pathlib, torch
    from benchmarks import gpu_limits
    from promptlab.core import devices

    device = devices.choose_device()
    if device.type == "cuda":
        gpu_limits.emulate_t4() if {as_t4} else gpu_limits.limit_memory({max_bytes})

    def write_report(_):
        report = dict(device=device.type, dtype=str(devices.choose_dtype(device)))
        report["peak_gb"] = round(torch.cuda.max_memory_reserved() / 1e9, 1) if device.type == "cuda" else None
        pathlib.Path({report_path!r}).write_text(json.dumps(report), encoding="utf-8")

    get_ipython().events.register("post_run_cell", write_report)


_configure_kernel()
"""


class Job(NamedTuple):
    notebook: Path
    size: str
    precision: str


def link_larger_models(model_directory: Path, directory: Path) -> None:
    """Make a hub cache in which each model of the `smoke` profile is its counterpart in the `gpu` profile."""
    directory.mkdir(parents=True)
    for name, larger_name in zip(list_model_roles(get_profile("smoke")), list_model_roles(get_profile("gpu"))):
        link = get_repository_directory(directory, name)
        if not link.is_symlink():
            link.symlink_to(get_repository_directory(model_directory, larger_name))


def run_job(job: Job, arguments: argparse.Namespace, max_bytes: float) -> dict[str, Any]:
    """Run one notebook with empty caches. Only its executed copy, its results and any error are kept."""
    start_time = time.monotonic()
    destination = arguments.out / f"{job.size}-{job.precision}" / job.notebook.stem
    shutil.rmtree(destination, ignore_errors=True)
    destination.mkdir(parents=True)
    report_path = destination / "kernel.json"
    with tempfile.TemporaryDirectory() as name, (destination / "log.txt").open("wb") as log:
        directory = Path(name)
        startup_path = directory / "ipython" / "profile_default" / "startup" / "gpu.py"
        startup_path.parent.mkdir(parents=True)
        startup = STARTUP.format(as_t4=job.precision == "t4", max_bytes=max_bytes, report_path=str(report_path))
        startup_path.write_text(startup, encoding="utf-8")
        hub_cache = arguments.model_directory
        if job.size == "shapes":
            hub_cache = directory / "hub"
            link_larger_models(arguments.model_directory, hub_cache)
        environment = os.environ | {
            "HF_HUB_CACHE": str(hub_cache),
            "HF_HUB_OFFLINE": "1",
            "IPYTHONDIR": str(directory / "ipython"),
            "XDG_CACHE_HOME": str(directory / "cache"),
            "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // arguments.job_count)),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")])),
        }
        parameters = {"profile": "gpu" if job.size == "gpu" else "smoke", "out": str(directory / "runs")}
        if job.size != "gpu" or not os.environ.get("PROMPTLAB_DATA"):  # the hub is off, for data too
            parameters["data"] = "bundled"
        command = [sys.executable, "-c", EXECUTE, str(job.notebook), json.dumps(parameters)]
        with subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process:
            try:
                status = "failed" if process.wait(arguments.timeout) else "passed"
            except subprocess.TimeoutExpired:
                kill_process_tree(process.pid)
                status = "timeout"
        for path in (directory / "runs" / job.notebook.stem).glob("*"):
            if path.name in (job.notebook.name, "results.json"):
                shutil.copy(path, destination)
    row = {"notebook": job.notebook.stem, "size": job.size, "precision": job.precision, "status": status}
    row["seconds"] = round(time.monotonic() - start_time)
    if status == "failed":
        row["error"] = (destination / "log.txt").read_text(encoding="utf-8")[-900:].strip()
    if report_path.exists() and report_path.stat().st_size:
        return row | json.loads(report_path.read_bytes())
    return row | {"status": "failed", "error": "The kernel's startup file did not run."} if status == "passed" else row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_directory", type=lambda name: Path(name).resolve(), help="from benchmarks.real_shapes")
    parser.add_argument("--sizes", nargs="+", choices=["smoke", "shapes", "gpu"], default=["smoke", "shapes"])
    parser.add_argument("--precisions", nargs="+", choices=["native", "t4"], default=["native", "t4"])
    parser.add_argument("--notebooks", nargs="+", default=[], help="numbers, words of their names, or paths")
    parser.add_argument("--jobs", type=int, help="notebooks at a time; by default as many as the GPU's memory allows")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for each notebook")
    parser.add_argument("--out", type=lambda name: Path(name).resolve(), default="runs/notebooks")
    arguments = parser.parse_args()
    total_bytes = torch.cuda.get_device_properties().total_memory if torch.cuda.is_available() else 0
    failure_count = 0
    for size in arguments.sizes:
        bytes_per_job = (SMOKE_BYTES if size == "smoke" else T4_BYTES) + CONTEXT_BYTES
        arguments.job_count = arguments.jobs or max(1, min(os.cpu_count() or 1, int(total_bytes / bytes_per_job)))
        max_bytes = total_bytes / arguments.job_count - CONTEXT_BYTES
        notebooks = find_notebooks(arguments.notebooks)[::-1]  # the later ones take longest
        jobs = [Job(notebook, size, precision) for precision in arguments.precisions for notebook in notebooks]
        with ThreadPoolExecutor(arguments.job_count) as pool:
            for future in as_completed(pool.submit(run_job, job, arguments, max_bytes) for job in jobs):
                row = future.result()
                append_record(arguments.out / "notebooks.jsonl", f"{row['notebook']} {size} {row['precision']}", row)
                print(*row.values(), flush=True)
                failure_count += row["status"] != "passed"
    print(f"{failure_count} notebook runs did not pass.")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
