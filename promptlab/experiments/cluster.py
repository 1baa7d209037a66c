"""Running a study's trials on Dask workers. Settings go out and rows come back, so no disk need be shared."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeVar

import torch

from promptlab.core.errors import PromptlabError, check_counts

if TYPE_CHECKING:
    from distributed import Client

LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}

Result = TypeVar("Result")


def build_worker_environments(job_count: int, core_count: int, gpus: list[str]) -> list[dict[str, str]]:
    """Return each worker's environment variables: an equal number of threads, and its own GPU if there are any.

    Args:
        job_count: The number of workers.
        core_count: The number of CPU cores.
        gpus: The GPUs, as `CUDA_VISIBLE_DEVICES` names them.
    """
    if gpus and job_count > len(gpus):
        raise PromptlabError(f"--jobs {job_count} needs a GPU for each job, and there are {len(gpus)}. Lower it.")
    threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(max(1, core_count // job_count)))
    return [threads | ({"CUDA_VISIBLE_DEVICES": gpus[index]} if gpus else {}) for index in range(job_count)]


@contextlib.contextmanager
def connect_cluster(job_count: int = 1, scheduler: str | None = None) -> Iterator["Client | None"]:
    """Yield a Dask client, or None for one job without a scheduler, which needs no Dask.

    Args:
        job_count: The number of workers to start. Only this machine can reach them.
        scheduler: The address of a running cluster, to use instead.
    """
    check_counts(jobs=job_count)
    if job_count == 1 and not scheduler:
        yield None
        return
    try:
        import distributed
    except ImportError as error:
        raise PromptlabError('--jobs and --scheduler need Dask: pip install "dask[distributed]"') from error
    with contextlib.nullcontext(scheduler) if scheduler else _start_local_cluster(job_count) as cluster:
        try:
            client = distributed.Client(cluster, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise PromptlabError(f"No Dask scheduler answers at {scheduler}. Check its address.") from error
        with client:
            yield client


@contextlib.contextmanager
def _start_local_cluster(job_count: int) -> Iterator[object]:
    import dask
    import distributed

    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [visible[index] if visible[0] else str(index) for index in range(gpu_count)]
    options = {**LOOPBACK, "nthreads": 1, "memory_limit": 0, "silence_logs": logging.ERROR}
    workers = {
        index: {"cls": distributed.Nanny, "options": options | {"env": environment}}
        for index, environment in enumerate(build_worker_environments(job_count, dask.system.CPU_COUNT, gpus))
    }
    scheduler = {"cls": distributed.Scheduler, "options": LOOPBACK}
    original_environment = dict(os.environ)
    try:
        with (
            # Dask has malloc return memory at once, which costs a training step a fifth of its time.
            dask.config.set({"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}),
            distributed.SpecCluster(workers, scheduler, silence_logs=logging.ERROR) as cluster,
        ):
            yield cluster
    finally:  # a Nanny sets its worker's variables in this process too
        for name in os.environ.keys() - original_environment.keys():
            del os.environ[name]
        os.environ.update(original_environment)


def map_unordered(
    function: Callable[..., Result], arguments: Mapping[int, tuple], client: "Client | None"
) -> Iterator[tuple[int, Result | Exception]]:
    """Call a function many times, and yield each index with its result or its exception as soon as the call ends.

    Dask gives a dead worker's call to another worker, and reports it as an exception if that keeps happening.

    Args:
        function: The function.
        arguments: Each call's positional arguments, by index.
        client: The Dask client, or None to make the calls in this process, in order.
    """
    if client is None:
        for index, call_arguments in arguments.items():
            yield index, _catch_exception(function, call_arguments)
        return

    from distributed import as_completed

    indices = {client.submit(_catch_exception, function, item, pure=False): index for index, item in arguments.items()}
    for future in as_completed(indices, loop=client.loop):
        yield indices[future], _catch_exception(future.result, ())
        future.release()


def _catch_exception(function: Callable[..., Result], arguments: tuple) -> Result | Exception:
    try:
        return function(*arguments)
    except Exception as error:
        return error.with_traceback(None)  # its frames would keep the model in memory
