"""Continuous batching against transformers' own forward pass, run on one request at a time with no cache."""

import functools
import random

import pytest
import torch
import transformers

from promptlab.core.batching import collate_sequences, get_batch_limits
from promptlab.fast import llama
from promptlab.fast.kv_cache import KVCache
from promptlab.generation.decoding import generate_token_ids
from promptlab.generation.sampling import Request, SamplingParams, select_tokens
from promptlab.models.auto import load_text_model

STOP_IDS = list(range(1, 400, 17))  # many, so that requests finish at different lengths
MAX_NEW_TOKENS = 36


def create_requests(count, has_adapters=False):
    """Some requests are equal, and some share only a prefix."""
    rng = random.Random(0)
    prefixes = [[5, 6, 7][: rng.randint(0, 3)] for _ in range(count // 2)]
    prompts = [prefix + rng.choices(range(2, 398), k=rng.randint(1, 40)) for prefix in prefixes]
    strengths = [(rng.choice([0, -1, 0.5]), rng.choice([0, 1.0])) if has_adapters else () for _ in range(count)]
    return [Request(rng.choice(prompts), strengths[index], str(index)) for index in range(count)]


def create_weight_deltas(model):
    """Two adapters as dense matrices by path: one on the value projections, and one on every layer."""
    rng = torch.Generator().manual_seed(0)
    shapes = model.get_linear_shapes()
    return [
        {path: 0.1 * torch.randn(shape, generator=rng) for path, shape in shapes.items() if path.endswith(suffix)}
        for suffix in (("v_proj", "c_attn"), "")
    ]


def compute_update(delta, x, strength):
    return strength * x @ delta.T


@functools.cache
@torch.no_grad()
def generate_expected(directory, temperature):
    model = load_text_model(directory, "cpu")
    reference = model.auto_class.from_pretrained(directory)
    is_causal = not model.is_encoder_decoder
    weight_deltas = create_weight_deltas(model) if is_causal else []
    outputs = []
    for request in create_requests(20, is_causal):
        weights = {}
        for deltas, strength in zip(weight_deltas, request.strengths):
            for path, delta in deltas.items():
                weight = weights.get(f"{path}.weight", reference.get_submodule(path).weight)
                is_transposed = isinstance(reference.get_submodule(path), transformers.Conv1D)
                weights[f"{path}.weight"] = weight + strength * (delta.T if is_transposed else delta)
        rng = random.Random(request.seed)
        token_ids = []
        while len(token_ids) < MAX_NEW_TOKENS and not set(token_ids) & set(STOP_IDS):
            if is_causal:
                inputs = {"input_ids": [request.input_ids + token_ids]}
            else:
                inputs = {"input_ids": [request.input_ids], "decoder_input_ids": [[model.decoder_start_id, *token_ids]]}
            inputs = {name: torch.tensor(ids) for name, ids in inputs.items()}
            logits = torch.func.functional_call(reference, weights, (), inputs).logits[:, -1]
            uniforms = torch.tensor([[1 - rng.random()]])
            token_ids.append(select_tokens(logits, uniforms, SamplingParams(temperature=temperature)).item())
        outputs.append(token_ids)
    return dict(enumerate(outputs))


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize(
    ("kind", "batch_size"), [("llama", 1), ("llama", 7), ("mistral", 64), ("qwen2", 4), ("qwen3", 9), ("gpt2", 7)]
)
def test_a_causal_model_with_mixed_strengths_equals_the_reference(tiny, shape_mode, kind, batch_size, temperature):
    model = load_text_model(tiny(kind), "cpu")
    assert model.is_optimized == (kind != "gpt2")
    model.stop_ids = STOP_IDS
    adapters = [
        {path: functools.partial(compute_update, delta) for path, delta in deltas.items()}
        for deltas in create_weight_deltas(model)
    ]
    expected = generate_expected(tiny(kind), temperature)
    assert len({len(token_ids) for token_ids in expected.values()}) > 5
    params = SamplingParams(MAX_NEW_TOKENS, temperature)
    outputs = generate_token_ids(model, create_requests(20, True), params, adapters=adapters, batch_size=batch_size)
    assert dict(outputs) == expected


@pytest.mark.parametrize("batch_size", [3, 64])
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_a_seq2seq_model_equals_the_reference(tiny, shape_mode, monkeypatch, kind, batch_size):
    monkeypatch.setattr("promptlab.fast.decoding.MIN_BATCH_BUCKET", 2)  # so that a static batch shrinks too
    model = load_text_model(tiny(kind), "cpu")
    model.stop_ids = STOP_IDS
    expected = generate_expected(tiny(kind), 4.0)
    assert len({len(token_ids) for token_ids in expected.values()}) > 5
    params = SamplingParams(MAX_NEW_TOKENS, 4.0)
    assert dict(generate_token_ids(model, create_requests(20), params, batch_size=batch_size)) == expected


class TableConstraint:
    """Allows request i the tokens `table[i, t]` at position t."""

    def __init__(self, table):
        self.table = table
        self.positions = torch.zeros(len(table), dtype=torch.long)

    def get_allowed_ids(self, indices):
        return self.table[indices, self.positions[indices]]

    def advance(self, indices, token_ids):
        self.positions[indices] += token_ids != 1


@pytest.mark.parametrize("kind", ["t5", "bart"])
@torch.no_grad()
def test_constrained_decoding_picks_the_references_best_allowed_token(tiny, shape_mode, kind):
    model = load_text_model(tiny(kind), "cpu")
    reference = model.auto_class.from_pretrained(tiny(kind))
    lengths = [2, 12, 5, 9, 12, 7]
    table = torch.randint(2, 398, (6, 13, 4), generator=torch.Generator().manual_seed(0))
    forced_positions = [0, 2, 3, 4, 8, 9]
    table[:, forced_positions] = table[:, forced_positions, :1]
    for allowed_ids, length in zip(table, lengths):
        allowed_ids[length:] = 1
    requests = create_requests(6)
    encoder_output = model.encode(*collate_sequences([request.input_ids for request in requests]).values())
    options = {"constraint": TableConstraint(table), "encoder_output": encoder_output}
    outputs = dict(generate_token_ids(model, requests, SamplingParams(20), **options))
    assert [len(outputs[index]) - 1 for index in range(6)] == lengths
    for index, token_ids in outputs.items():
        logits = reference(torch.tensor([requests[index].input_ids]), labels=torch.tensor([token_ids])).logits[0]
        allowed_ids = table[index, : len(token_ids)]
        assert allowed_ids.gather(1, logits.gather(1, allowed_ids).argmax(1, True))[:, 0].tolist() == token_ids


@pytest.fixture
def cache_sizes(monkeypatch):
    """The size in bytes of each KV cache that is allocated."""
    sizes = []

    def create_cache(*arguments):
        cache = KVCache(*arguments)
        sizes.append(cache.states.nbytes)
        return cache

    monkeypatch.setattr(llama, "KVCache", create_cache)
    return sizes


def test_requests_beyond_one_batch_reuse_its_cache(tiny, shape_mode, cache_sizes):
    model = load_text_model(tiny(), "cpu")
    for count in (8, 80):
        assert (
            len(dict(generate_token_ids(model, [Request([5, 6])] * count, SamplingParams(20), batch_size=8))) == count
        )
    assert cache_sizes == [cache_sizes[0]] * 2


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_batch_is_limited_by_the_memory_for_its_cache(tiny, monkeypatch, kind):
    model = load_text_model(tiny(kind), "cpu")
    sequence_bytes = 10 * 2 * 2 * (16 if kind == "llama" else 32) * 4  # tokens, layers, keys and values, size, float32
    limits = get_batch_limits(model.device)._replace(cache_bytes=3 * sequence_bytes)
    monkeypatch.setattr("promptlab.models.causal.get_batch_limits", lambda _: limits)
    model.stop_ids = []
    batch_sizes = []
    model.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    assert len(dict(generate_token_ids(model, [Request([5, 6])] * 9, SamplingParams(8)))) == 9
    assert max(batch_sizes) == 3


@pytest.mark.parametrize(("field", "value"), [("sliding_window", 8), ("hidden_act", "gelu"), ("model_type", "gemma")])
def test_a_model_that_differs_from_llama_is_not_supported(tiny, field, value):
    model = load_text_model(tiny(), "cpu").model
    assert llama.is_supported(model)
    setattr(model.config, field, value)
    assert not llama.is_supported(model)
