"""Run the notebooks at `smoke` on a CPU, with real weights and the dtypes that a GPU would get.

python -m benchmarks.half_precision float16 02 03 --chat-model HuggingFaceTB/SmolLM2-1.7B-Instruct

A notebook passes if its asserts hold. Each line also gives the relative errors that the notebook computed, and the
largest element of any half-precision matrix product. float16 overflows at 65,504.
"""

import argparse
import contextlib
import dataclasses
import io
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import matplotlib.pyplot as plt
import nbformat
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from promptlab.core import devices
from promptlab.course import equality
from promptlab.course.notebooks import find_notebooks
from promptlab.experiments.profiles import PROFILES

CAPABILITIES = {"float16": (7, 5), "bfloat16": (8, 0)}  # a T4, and Ampere
MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


class TensorCoreMatmul(TorchDispatchMode):
    """Accumulates a half-precision product in float32, as a GPU does. A CPU's own kernel is up to 60 times slower."""

    def __init__(self) -> None:
        super().__init__()
        self.max_magnitude = 0.0

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function not in MATMULS or args[0].dtype not in (torch.float16, torch.bfloat16):
            return function(*args, **kwargs or {})
        product = function(*(tensor.float() for tensor in args), **kwargs or {})
        if product.numel():
            self.max_magnitude = max(self.max_magnitude, float(product.abs().max()))
        return product.to(args[0].dtype)


@contextlib.contextmanager
def use_gpu_dtypes(precision: str) -> Iterator[None]:
    """Make promptlab choose its dtypes as on a GPU of that precision."""
    choose_dtype = devices.choose_dtype

    def choose_gpu_dtype(device: torch.device, dtype: str | None = None, model_type: str = "") -> torch.dtype:
        with mock.patch("torch.cuda.get_device_capability", return_value=CAPABILITIES[precision]):
            return choose_dtype(torch.device("cuda"), dtype, model_type)

    with (
        mock.patch("promptlab.models.loading.choose_dtype", choose_gpu_dtype),  # these two import it by name
        mock.patch("promptlab.classification.estimator.choose_autocast_dtype", choose_gpu_dtype),
        mock.patch.multiple(devices, choose_dtype=choose_gpu_dtype, choose_autocast_dtype=choose_gpu_dtype),
    ):
        yield


def record_results(function: Callable[..., float], results: list[float]) -> Callable[..., float]:
    def call(*arguments: Any) -> float:
        results.append(function(*arguments))
        return results[-1]

    return call


def run_cells(notebook: Path, directory: str, errors: list[float]) -> None:
    namespace: dict[str, Any] = {}
    for cell in nbformat.read(notebook, 4).cells:
        if cell.cell_type == "code":
            exec(cell.source, namespace)
            plt.close("all")
        if "parameters" in cell.metadata.get("tags", []):
            namespace |= {"profile": "smoke", "data": "bundled", "out": directory}
        namespace["compute_relative_error"] = record_results(equality.compute_relative_error, errors)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("precision", choices=CAPABILITIES)
    parser.add_argument("notebooks", nargs="*", help="numbers or words of their names; none for all")
    parser.add_argument("--chat-model", help="in place of the smoke profile's, in ControlPE's notebooks")
    arguments = parser.parse_args()
    plt.switch_backend("agg")
    if arguments.chat_model:
        smoke = PROFILES["smoke"]
        models = dict.fromkeys(["chat_model", "reasoning_model"], arguments.chat_model)
        PROFILES["smoke"] = dataclasses.replace(smoke, controlpe=dataclasses.replace(smoke.controlpe, **models))
    failure_count = 0
    with tempfile.TemporaryDirectory() as directory, use_gpu_dtypes(arguments.precision):
        for notebook in find_notebooks(arguments.notebooks):
            errors: list[float] = []
            status = "passed"
            try:
                with TensorCoreMatmul() as matmul, contextlib.redirect_stdout(io.StringIO()):
                    run_cells(notebook, directory, errors)
            except Exception as error:
                status = f"failed with {error!r}"
                failure_count += 1
            relative_errors = ", ".join(f"{error:.2g}" for error in errors) or "none"
            print(
                f"{notebook.stem} {status}. Errors: {relative_errors}. Largest product: {matmul.max_magnitude:,.0f}.",
                flush=True,
            )
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
