"""`F.linear` by the faster of torch's two CPU libraries. On any other device it is `F.linear` itself.

On x86, torch sends float32 multiplications to MKL, which does not use an AMD core's AVX-512. oneDNN ships in the same
wheel and does, at the same precision. On an AMD core without AVX-512 the two are equally fast, except that MKL divides
a multiplication with few rows badly among its threads. There each thread gets its own slice of the weight.
"""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from promptlab.core.devices import has_amd_cpu
from promptlab.core.environment import set_default_environment

USE_ONEDNN = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_f", False)
USE_SLICES = torch.backends.mkl.is_available() and has_amd_cpu()
MAX_SLICED_ROWS = 128
_REORDERED_WEIGHTS: ContextVar[dict[Tensor, Tensor] | None] = ContextVar("reordered_weights", default=None)


def apply_linear(x: Tensor, layer: nn.Linear) -> Tensor:
    """Return layer(x).

    Args:
        x: [tokens, in_features].
        layer: The layer.
    """
    return apply_affine(x, layer.weight, layer.bias)


def apply_affine(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return x·weightᵀ + bias, with autocast and gradients.

    Args:
        x: [tokens, in_features].
        weight: [out_features, in_features].
        bias: [out_features], or None.
    """
    if x.is_cpu and torch.is_autocast_enabled("cpu"):  # torch sends bfloat16 to oneDNN by itself
        x = x.to(torch.get_autocast_dtype("cpu"))
        reordered = _REORDERED_WEIGHTS.get()
        if reordered is None or x.dtype != torch.bfloat16 or not x.numel():
            return _Affine.apply(x, weight, bias)
        if weight not in reordered:
            reordered[weight] = torch.ops.mkldnn._reorder_linear_weight(weight.to(x.dtype), len(x))
        return _multiply_by_onednn(x, reordered[weight], None if bias is None else bias.to(x.dtype))
    if torch.is_grad_enabled() and (_suits_onednn(weight) or _suits_slices(x, weight)):
        return _Affine.apply(x, weight, bias)
    return multiply(x, weight, bias)


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return x·weightᵀ + bias, where no gradient is needed.

    Args:
        x: [tokens, in_features].
        weight: [out_features, in_features].
        bias: [out_features], or None.
    """
    if _suits_onednn(weight) and x.numel():
        return _multiply_by_onednn(x, weight, bias)
    if _suits_slices(x, weight):
        thread_count = torch.get_num_threads()
        slices = torch.bmm(x.expand(thread_count, -1, -1), weight.view(thread_count, -1, x.shape[1]).mT)
        output = slices.transpose(0, 1).reshape(len(x), -1)
        return output if bias is None else output + bias
    return F.linear(x, weight, bias)


@contextlib.contextmanager
def cache_reordered_weights() -> Iterator[None]:
    """Inside the block, each weight is cast to bfloat16 and reordered for oneDNN once. It must not change there."""
    token = _REORDERED_WEIGHTS.set({} if USE_ONEDNN else None)
    try:
        yield
    finally:
        _REORDERED_WEIGHTS.reset(token)


def store_column_major(model: nn.Module) -> None:
    """Store the linear layers' weights as oneDNN reads them fastest for a few rows. Values and shapes stay the same.

    Args:
        model: A model that was just loaded: each weight is rearranged in its own memory.
    """
    for weight in (layer.weight for layer in model.modules() if isinstance(layer, nn.Linear)):
        if _suits_onednn(weight) and weight.is_contiguous():
            columns = weight.data.T.clone(memory_format=torch.contiguous_format)
            weight.data = weight.data.view_as(columns).copy_(columns).T


@functools.cache
def limit_kernel_caches() -> None:
    """Have oneDNN keep 32 compiled kernels, not 1,024, unless its caches exist or the user has set their sizes.

    Without padding nearly every batch has new shapes, so they would grow to 600 MB and hardly be used again. The
    sizes are read from the environment when the first multiplication creates the caches.
    """
    if USE_ONEDNN:
        with set_default_environment(ONEDNN_PRIMITIVE_CACHE_CAPACITY="32", LRU_CACHE_CAPACITY="32"):
            ones = torch.ones(64, 64)
            _multiply_by_onednn(ones, ones, None)
            torch.matmul(ones.bfloat16(), ones.bfloat16())


def _multiply_by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _suits_slices(x: Tensor, weight: Tensor) -> bool:
    if not (USE_SLICES and weight.is_cpu and weight.dtype == torch.float32 and 0 < len(x) <= MAX_SLICED_ROWS):
        return False
    thread_count = torch.get_num_threads()
    return thread_count > 1 and len(weight) % thread_count == 0 and weight.is_contiguous()


def _suits_onednn(weight: Tensor) -> bool:
    return USE_ONEDNN and weight.is_cpu and weight.dtype == torch.float32


class _Affine(torch.autograd.Function):
    """The oneDNN call has no gradient of its own, and the slices' gradient would need a transposed copy.

    The input is kept only if the weight needs a gradient. Under autocast the weight is cast again for the backward
    pass: on a CPU, keeping a copy costs more.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return multiply(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            multiply(gradient, weight.to(gradient.dtype).T) if needs_x else None,
            multiply(gradient.T.contiguous(), x.T) if needs_weight else None,
            gradient.sum(0) if needs_bias else None,
        )
