"""Decoding on CUDA: graph replay against eager execution and the CPU, in float32."""

import random

import numpy as np
import pytest

import promptlab as pl

pytestmark = pytest.mark.filterwarnings("ignore:Synchronization debug mode")

# More prompts than slots, with a common prefix and many lengths, so that slots are refilled and moved.
PROMPTS = [f"Read this and answer. {'Tell me how bread is made, ' * (index % 7)}number {index}" for index in range(21)]
SENTENCES = ["Gold is kept here.", "Rain fell.", "Owls hunt at night.", "Bread is warm.", "Rain is wet."]
SAMPLING = {"greedy": {}, "sampled": {"temperature": 0.9}, "top-k": {"temperature": 0.9, "top_k": 20, "one_line": True}}


def count_differences(first, second):
    return sum(a != b for a, b in zip(first, second, strict=True))


def assert_same_texts(replayed, eager, on_cpu):
    assert len(set(on_cpu)) > 1
    assert replayed == eager
    assert count_differences(replayed, on_cpu) <= 1  # the two devices may round one near tie differently


@pytest.mark.parametrize("sampling", SAMPLING)
@pytest.mark.parametrize("kind", ["llama", "qwen3", "t5"])
def test_replayed_decoding_equals_eager_decoding_and_the_cpu(tiny, run_three_ways, kind, sampling):
    def generate(device):
        generator = pl.LocalGenerator(tiny(kind), device=device, dtype="float32", batch_size=12)
        return generator(PROMPTS, max_new_tokens=45, **SAMPLING[sampling])

    replayed, eager, on_cpu = run_three_ways(generate)
    assert replayed == eager
    assert count_differences(replayed, on_cpu) <= 1  # the two devices may round one near tie differently
    assert any(on_cpu)


@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_a_sweep_of_two_dials_equals_eager_decoding_and_the_cpu(make_dial, run_three_ways, temperature):
    def sweep(device):
        dial = make_dial("llama", device=device, dtype="float32", batch_size=20)
        grid = {"a": [0, 0.5, 1], "b": [0, -0.7]}
        return dial.sweep(PROMPTS[:7], grid, max_new_tokens=30, temperature=temperature)["answer"].tolist()

    assert_same_texts(*run_three_ways(sweep))


@pytest.mark.parametrize("point", [True, False])
def test_the_copy_constraint_equals_eager_decoding_and_the_cpu(tiny, run_three_ways, point):
    def compress(device):
        adapter = pl.PRCA(tiny("t5"), point=point, device=device, dtype="float32")
        passages = [random.Random(index).sample(SENTENCES, 2 + index % 4) for index in range(11)]
        return adapter.run_policy(
            [{"question": f"What is in box {i}?", "passages": passages[i]} for i in range(11)], 24
        )

    assert_same_texts(*run_three_ways(compress))


@pytest.mark.parametrize("kind", ["gpt2", "bart"])
def test_a_model_without_graphs_equals_the_cpu(tiny, cuda, replays, kind):
    on_gpu, on_cpu = (
        pl.LocalGenerator(tiny(kind), device=device, dtype="float32", batch_size=12)(PROMPTS, max_new_tokens=20)
        for device in (cuda, "cpu")
    )
    assert not replays
    assert count_differences(on_gpu, on_cpu) <= 1


@pytest.mark.parametrize(("kind", "dtype"), [("llama", "bfloat16"), ("llama", "float16"), ("t5", "bfloat16")])
def test_half_precision_replay_equals_eager_decoding(tiny, cuda, replays, run_eagerly, kind, dtype):
    generator = pl.LocalGenerator(tiny(kind), device=cuda, dtype=dtype, batch_size=12, temperature=0.9)
    with run_eagerly():
        eager = generator(PROMPTS, max_new_tokens=20, seed=0)
    assert generator(PROMPTS, max_new_tokens=20, seed=0) == eager
    assert replays
    assert len(set(eager)) > 1


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float16", 0.2), ("bfloat16", 1.0)])
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_word_scores_equal_the_cpu(tiny, cuda, kind, dtype, tolerance):
    words = ["good", "very bad"]
    expected = pl.LocalGenerator(tiny(kind), device="cpu").score(PROMPTS, words)
    scores = pl.LocalGenerator(tiny(kind), device=cuda, dtype=dtype).score(PROMPTS, words)
    np.testing.assert_allclose(scores, expected, atol=tolerance)
