"""Worker processes, so that a contender's memory, crash or timeout cannot affect another's."""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import psutil
import torch

# Imported before any timing starts.
PRELOADED_MODULES = ["torch._dynamo", "pandas", "sklearn.base", "transformers.trainer", "peft"]


class WorkerError(Exception):
    """A call in a worker raised an exception, exceeded its timeout, or ended the process."""


def _serve(connection: Connection) -> None:
    for name in PRELOADED_MODULES:
        importlib.import_module(name)
    connection.send((None, None))
    with contextlib.suppress(EOFError):
        while True:
            call = connection.recv_bytes()
            try:
                function, arguments = pickle.loads(call)
                connection.send((function(*arguments), None))
            except Exception as error:
                traceback.print_exc()
                connection.send((None, f"{type(error).__name__}: {error}"[:500]))


class Worker:
    """A process that runs calls one at a time. Its first result says that it has finished importing."""

    def __init__(self) -> None:
        multiprocessing.set_forkserver_preload(PRELOADED_MODULES)
        # An import may initialize the CUDA driver, which a forked process cannot use.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        self.connection, remote = context.Pipe()
        self.process = context.Process(target=_serve, args=(remote,))
        self.process.start()
        remote.close()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.connection.send((function, arguments))

    def get_result(self, timeout: float | None = None) -> Any:
        if not self.connection.poll(timeout):
            raise WorkerError("Exceeded the timeout")
        try:
            result, error = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            raise WorkerError(f"The process exited with code {self.process.exitcode}") from None
        if error:
            raise WorkerError(error)
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.is_alive():
            kill_process_tree(self.process.pid)
        self.process.join()
        self.connection.close()


def kill_process_tree(pid: int) -> None:
    """Kill a child process and its descendants, such as a compiler's workers or a Jupyter kernel."""
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


class WorkerPool(contextlib.ExitStack):
    """Provides unused workers. With CUDA each imports for seconds, so they start in groups, between timings."""

    def __init__(self, expected_count: int = 1) -> None:
        super().__init__()
        self.remaining_count = expected_count
        self.idle_workers: list[Worker] = []

    def take_worker(self) -> Worker:
        if not self.idle_workers:
            group_size = min(self.remaining_count, os.cpu_count() or 1, 24) if torch.cuda.is_available() else 1
            self.idle_workers = [self.enter_context(Worker()) for _ in range(max(1, group_size))]
            for worker in self.idle_workers:
                worker.get_result()
        self.remaining_count -= 1
        return self.idle_workers.pop()

    def run(self, function: Callable[..., Any], *arguments: Any, timeout: float | None = None) -> Any:
        """Call `function` in an unused worker, and end that worker."""
        with self.take_worker() as worker:
            worker.submit(function, *arguments)
            return worker.get_result(timeout)


def run_in_kernel(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in a cell of a new Jupyter kernel, which shows progress bars as it would in JupyterLab."""
    from jupyter_client import run_kernel

    with tempfile.TemporaryDirectory() as directory, run_kernel(kernel_name="python3") as kernel:
        file = Path(directory) / "call"
        file.write_bytes(pickle.dumps((function, arguments)))
        cell = (
            f"import pathlib, pickle\nfile = pathlib.Path({str(file)!r})\n"
            "function, arguments = pickle.loads(file.read_bytes())\n"
            "file.write_bytes(pickle.dumps(function(*arguments)))"
        )
        reply = kernel.execute_interactive(cell, allow_stdin=True, output_hook=lambda _: None)["content"]
        if reply["status"] != "ok":
            raise WorkerError("\n".join(reply["traceback"]))
        return pickle.loads(file.read_bytes())
