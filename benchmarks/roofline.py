"""The arithmetic and memory traffic that a workload needs, and the GPU's measured limits for both.

The estimates count linear layers, the KV cache and AdamW. They leave out padding, attention's arithmetic, activations
and loading, so the fraction of a limit that they give is approximate, and usually too low.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
import transformers

from benchmarks.timing import Row, time_call
from promptlab.core.devices import DTYPES

ADAMW_BYTES = 32  # for each float32 parameter: write the gradient; read it, the weight and two moments; write three
ENCODER_LAYER = re.compile(r"^encoder\.|\.(EncDecAttention|encoder_attn)\.[kv](_proj)?$")


class ModelSize(NamedTuple):
    input_weights: int  # multiplied with each input token
    output_weights: int  # multiplied with each generated or target token
    total_weights: int
    cache_values: int  # keys and values for each token
    is_encoder_decoder: bool


def get_model_size(name: str) -> ModelSize:
    config = transformers.AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    sizes = {path: layer.weight.numel() for path, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
    body = sum(sizes.values())
    head = config.vocab_size * config.hidden_size
    key_weights = sum(size for path, size in sizes.items() if re.search(r"\.k(_proj)?$", path))
    if not config.is_encoder_decoder:
        return ModelSize(body, body + head, body, 2 * key_weights // config.hidden_size, False)
    encoder = sum(size for path, size in sizes.items() if ENCODER_LAYER.search(path))
    # Of the encoder's, the decoder's and the cross-attention's key projections, a token is cached by one.
    return ModelSize(encoder, body - encoder + head, body + head, 2 * key_weights // 3 // config.hidden_size, True)


def count_unshared_tokens(prompts: Sequence[list[int]]) -> int:
    """Count the tokens that remain if each common prefix is computed once."""
    ordered = sorted(prompts)
    shared = (os.path.commonprefix([first, second]) for first, second in zip(ordered, ordered[1:]))
    return sum(map(len, ordered)) - sum(map(len, shared))


def estimate_generation(name: str, dtype: str, prompts: Sequence[list[int]], lengths: Sequence[int]) -> Row:
    """All sequences decode in one batch, and each new token reads its sequence's KV cache."""
    size = get_model_size(name)
    input_tokens = sum(map(len, prompts)) if size.is_encoder_decoder else count_unshared_tokens(prompts)
    cached_tokens = sum(length * len(prompt) + length * length // 2 for prompt, length in zip(prompts, lengths))
    return {
        "flops": 2 * (size.input_weights * input_tokens + size.output_weights * sum(lengths)),
        "bytes": DTYPES[dtype].itemsize * (size.output_weights * max(lengths) + size.cache_values * cached_tokens),
    }


def estimate_prediction(name: str, dtype: str, input_tokens: int, output_tokens: int = 0) -> Row:
    size = get_model_size(name)
    return {
        "flops": 2 * (size.input_weights * input_tokens + size.output_weights * output_tokens),
        "bytes": DTYPES[dtype].itemsize * size.total_weights,
    }


def estimate_training(
    name: str, dtype: str, step_count: int, input_tokens: int, output_tokens: int = 0, *, frozen: bool
) -> Row:
    """The backward pass costs as much as the forward pass through frozen weights, and twice that otherwise."""
    forward = estimate_prediction(name, dtype, input_tokens, output_tokens)
    optimizer_bytes = 0 if frozen else ADAMW_BYTES * get_model_size(name).total_weights
    return {
        "flops": forward["flops"] * (2 if frozen else 3),
        "bytes": step_count * (2 * forward["bytes"] + optimizer_bytes),
    }


def measure_limits(dtype: str) -> Row:
    """Measure a large matrix multiplication and a large copy on the GPU."""
    matrix = torch.randn(8192, 8192, device="cuda", dtype=DTYPES[dtype])
    source = torch.zeros(2**30, device="cuda", dtype=torch.uint8)
    destination = torch.empty_like(source)
    matmul_seconds = min(time_call(lambda: matrix @ matrix)[0] for _ in range(20))
    copy_seconds = min(time_call(lambda: destination.copy_(source))[0] for _ in range(20))
    return {"flops": round(2 * len(matrix) ** 3 / matmul_seconds), "bytes": round(2 * len(source) / copy_seconds)}
