"""The API generator against `transformers serve` on the loopback address."""

import sys
from pathlib import Path

import pytest

import promptlab as pl
from promptlab.experiments.profiles import TINY

pytestmark = pytest.mark.slow


def test_greedy_answers_equal_the_local_models_and_samples_differ(serve):
    options = ["--host", "127.0.0.1", "--device", "cpu", "--dtype", "float32"]
    base_url = serve([Path(sys.executable).with_name("transformers"), "serve", TINY, *options]) + "/v1"
    prompts = ["Name a colour.", "What is the capital of France?"]
    local = pl.LocalGenerator(TINY, device="cpu")
    assert pl.APIGenerator(TINY, base_url)(prompts, max_new_tokens=6) == local(prompts, max_new_tokens=6)
    sampler = pl.APIGenerator(TINY, base_url, extra_body={"generation_config": '{"do_sample": true, "top_k": 40}'})
    assert len(set(sampler(["Invent a word."] * 4, temperature=1.5, max_new_tokens=6))) > 1
