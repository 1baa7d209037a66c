"""Restrict this process's use of the GPU, to share it or to behave as a smaller one."""

import torch

T4_BYTES = 15e9  # of a T4's 16 GB, the CUDA context takes some
T4_CAPABILITY = (7, 5)


def limit_memory(max_bytes: float) -> None:
    total_bytes = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(min(max_bytes / total_bytes, 1.0))


def emulate_t4() -> None:
    """Give the process a T4's memory and compute capability, so that promptlab chooses float16."""
    limit_memory(T4_BYTES)
    torch.cuda.get_device_capability = lambda device=None: T4_CAPABILITY
