import copy
import subprocess
import sys

import pytest
import torch

from promptlab.fast.cpu import matmul


@pytest.fixture(params=["oneDNN", "slices", "reference"])
def backend(request, monkeypatch):
    is_x86 = torch.cpu.get_capabilities()["architecture"] == "x86_64"
    monkeypatch.setattr(matmul, "USE_ONEDNN", request.param == "oneDNN" and is_x86)
    monkeypatch.setattr(matmul, "USE_SLICES", request.param == "slices")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("is_column_major", [True, False])
def test_values_and_gradients_equal_torchs_layer(backend, bias, is_column_major):
    torch.manual_seed(0)
    layer = torch.nn.Linear(24, 40, bias=bias).requires_grad_(False)
    x = torch.randn(7, 24, requires_grad=True)
    expected = copy.deepcopy(layer)(x)
    if is_column_major:
        matmul.store_column_major(layer)
    actual = matmul.apply_linear(x, layer)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(matmul.apply_linear(x.detach(), layer), expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (actual, expected)))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (matmul.apply_linear(x, layer), layer(x))))


def test_a_trainable_layer_gets_torchs_gradients(backend):
    torch.manual_seed(0)
    layer = torch.nn.Linear(24, 40)
    x = torch.randn(7, 24)
    outputs = [matmul.apply_linear(x, layer), layer(x)]
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), list(layer.parameters())) for y in outputs))


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_f"), reason="oneDNN's bfloat16 needs AVX-512")
@pytest.mark.parametrize("bias", [True, False])
def test_reordered_weights_serve_any_batch_size_and_are_discarded_after_the_block(backend, bias):
    torch.manual_seed(0)
    layer = torch.nn.Linear(24, 40, bias=bias).requires_grad_(False)
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16), matmul.cache_reordered_weights():
            for token_count in (7, 0, 300, 1):
                x = torch.randn(token_count, 24)
                torch.testing.assert_close(matmul.apply_linear(x, layer), layer(x))
        layer.weight.add_(1)


MANY_SHAPES = """
import psutil, torch
from promptlab.fast.cpu import matmul

def measure_memory(token_counts):
    for token_count in token_counts:
        matmul.multiply(torch.ones(token_count, 64), torch.ones(64, 64))
    return psutil.Process().memory_info().rss

matmul.limit_kernel_caches()
before = measure_memory(range(1, 100))
print(measure_memory(range(100, 700)) - before)
"""


@pytest.mark.skipif(not matmul.USE_ONEDNN, reason="only oneDNN compiles a kernel for each shape")
def test_memory_does_not_grow_with_the_number_of_shapes():
    assert int(subprocess.check_output([sys.executable, "-c", MANY_SHAPES])) < 20e6
