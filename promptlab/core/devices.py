"""The choice of device and precision."""

import contextlib
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import torch

from promptlab.core.errors import PromptlabError, build_name_error

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# Prefixes of `config.model_type`, for the models whose activations exceed float16's range.
OVERFLOWS_IN_FLOAT16 = ("t5", "mt5", "umt5", "longt5", "gemma2", "gemma3", "gemma4")

Device = str | torch.device | None


def choose_device(device: Device = None) -> torch.device:
    """Return the requested device, or the first usable one of CUDA, Apple's MPS and the CPU.

    Args:
        device: A name such as "cuda:0", or None to choose.
    """
    # With a driver that is too old for torch, `device_count` counts GPUs that cannot be used.
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    counts = {"cuda": gpu_count, "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    available = [kind for kind, count in counts.items() if count]
    kind, _, index = str(device or available[0]).partition(":")
    if kind not in available or (index and not (index.isdigit() and int(index) < counts[kind])):
        raise PromptlabError(f"There is no device {str(device)!r} here. Choose from: {', '.join(available)}.")
    return torch.device(device or kind)


def choose_dtype(device: torch.device, dtype: str | None = None, model_type: str = "") -> torch.dtype:
    """Return the dtype of a frozen model's weights: half precision on CUDA, and float32 elsewhere.

    Args:
        device: The model's device.
        dtype: The user's choice, which overrides the default.
        model_type: `config.model_type`, since some models overflow in float16.
    """
    if dtype is not None:
        name = str(dtype).removeprefix("torch.")
        if name not in DTYPES:
            raise build_name_error("dtype", dtype, DTYPES)
        return DTYPES[name]
    if device.type != "cuda":
        return torch.float32
    if torch.cuda.get_device_capability(device)[0] >= 8:  # a T4 (7.5) only emulates bfloat16, slowly
        return torch.bfloat16
    return torch.float32 if model_type.startswith(OVERFLOWS_IN_FLOAT16) else torch.float16


def choose_autocast_dtype(device: torch.device, dtype: str | None = None, model_type: str = "") -> torch.dtype:
    """Return the dtype of the matrix multiplications in a model whose trained weights stay in float32.

    Args:
        device: The model's device.
        dtype: The user's choice, which overrides the default.
        model_type: `config.model_type`, since some models overflow in float16.
    """
    if dtype is None and device.type == "cpu" and _has_fast_bfloat16():
        return torch.bfloat16
    return choose_dtype(device, dtype, model_type)


def has_amd_cpu() -> bool:
    """Return True on an AMD processor, whose fastest kernels differ from an Intel one's."""
    return bool(torch.cpu.get_capabilities().get("cpu_name", "").startswith("AMD"))


def _has_fast_bfloat16() -> bool:
    """AVX-512 BF16 doubles an AMD core's speed. It halves an Intel core's, which gains only through AMX."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16" if has_amd_cpu() else "amx_bf16"))


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return `torch.autocast` for this dtype. float32 turns mixed precision off.

    Args:
        device: The model's device.
        dtype: The dtype of the matrix multiplications.
    """
    enabled = dtype != torch.float32
    # A CUDA graph must cast the weights at every replay, so the cast copies cannot be cached.
    return torch.autocast(device.type, dtype if enabled else None, enabled, cache_enabled=device.type != "cuda")


def uses_static_shapes(device: torch.device) -> bool:
    """Return True where batches are padded to a few fixed shapes, so that steps can be replayed as CUDA graphs.

    That is on CUDA, unless PROMPTLAB_CUDA_GRAPHS=0. Elsewhere padding is removed, which saves arithmetic.

    Args:
        device: The model's device.
    """
    return device.type == "cuda" and os.environ.get("PROMPTLAB_CUDA_GRAPHS") != "0"


@contextlib.contextmanager
def seed_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch inside the block, and restore the caller's random state afterwards.

    Args:
        seed: The seed.
        device: The device whose generator is seeded, beside the CPU's.
    """
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(seed)
        yield


@contextlib.contextmanager
def explain_out_of_memory(remedy: str) -> Iterator[None]:
    """Turn an out-of-memory error into a PromptlabError.

    Args:
        remedy: A sentence that names the parameter to lower.
    """
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise PromptlabError(f"The device ran out of memory. {remedy}") from error


def describe_device(device: torch.device) -> str:
    """Describe the hardware in a few words, for results files.

    Args:
        device: The device to describe.
    """
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    cpu_info = Path("/proc/cpuinfo")
    if cpu_info.exists():
        lines = cpu_info.read_text(encoding="utf-8").splitlines()
        name = next((line.partition(":")[2].strip() for line in lines if "model name" in line), name)
    thread_count = torch.get_num_threads()
    return f"{name} (MPS)" if device.type == "mps" else f"{name}, {thread_count} thread{'s' * (thread_count > 1)}"
