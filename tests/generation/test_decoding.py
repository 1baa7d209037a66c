import pytest
import torch

import promptlab as pl
from promptlab.core.cache import ResultCache
from promptlab.generation import decoding
from promptlab.generation.sampling import Request, SamplingParams, select_tokens
from promptlab.models.auto import load_text_model


@pytest.mark.parametrize(
    ("params", "weights"),
    [(SamplingParams(temperature=2), [0, 1, 6, 2, 3]), (SamplingParams(temperature=1, top_k=2), [0, 0, 36, 0, 9])],
)
def test_sampling_follows_the_softmax_at_the_temperature_within_top_k(params, weights):
    logits = torch.tensor([0.0, 1, 36, 4, 9]).log().expand(1000, -1)
    token_ids = select_tokens(logits, torch.linspace(0.001, 1, 1000)[:, None], params)
    expected = [weight / sum(weights) for weight in weights]
    assert (token_ids.bincount() / 1000).tolist() == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "opt"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_an_answer_does_not_depend_on_its_batch(make_dial, questions, kind, temperature):
    dial = make_dial(kind)
    options = {"strengths": {"b": 0.5}, "max_new_tokens": 8, "temperature": temperature}
    assert dial.generate(questions, **options) == [dial.generate([question], **options)[0] for question in questions]


def test_a_repeated_question_gets_new_samples_that_the_seed_decides(make_dial):
    samples = [make_dial(seed=seed).generate(["Why?"] * 3, temperature=2, max_new_tokens=8) for seed in (0, 0, 1)]
    assert samples[0] == samples[1] != samples[2]
    assert len(set(samples[0])) == 3


def test_logits_that_overflow_are_an_error(dial, shape_mode):
    with pytest.raises(pl.PromptlabError, match="overflowed"):
        dial.generate(["Why?"], {"b": 1e38}, max_new_tokens=2)


def test_a_completion_reports_its_length_and_whether_it_finished(tiny, shape_mode):
    model = load_text_model(tiny(), "cpu")
    requests = [Request([5, 6, 7])]
    (token_ids,) = dict(decoding.generate_token_ids(model, requests, SamplingParams(4))).values()
    assert decoding.generate_completions(model, requests, SamplingParams(4)) == [
        (model.decode_tokens(token_ids), 4, False)
    ]
    model.stop_ids = token_ids[3:]
    expected = [(model.decode_tokens(token_ids[:3]), 3, True)]
    assert decoding.generate_completions(model, requests, SamplingParams(4)) == expected


def test_a_long_list_is_generated_in_chunks_with_the_same_result(tiny, monkeypatch):
    model = load_text_model(tiny(), "cpu")
    requests = [Request([5, token_id]) for token_id in range(10, 17)]
    cache = ResultCache()
    expected = decoding.generate_completions(model, requests, SamplingParams(4))
    monkeypatch.setattr(decoding, "MAX_SAMPLER_TOKENS", 12)
    assert decoding.generate_completions(model, requests, SamplingParams(4), cache=cache) == expected
    assert len(cache.entries) == 7


def test_the_cache_distinguishes_everything_that_decides_an_answer(make_dial, questions, tmp_path):
    def generate_variants(**options):
        dial = make_dial(**options)
        answers = []
        for strengths in ({}, {"a": 1}, {"b": 1}, {"a": 0.5}, {"b": 1, "a": 0.5}, {"a": 1, "b": 0.5}):
            answers.append(dial.generate(questions, strengths, max_new_tokens=6))
        for change in ({"max_new_tokens": 7}, {"temperature": 2}, {"prompt": "Hi"}, {"template": "{question} Go"}):
            answers.append(dial.generate(questions, **{"max_new_tokens": 6, **change}))
        dial.dials["a"] = dial.dials["b"]
        answers.append(dial.generate(questions, {"a": 0.5}, max_new_tokens=6))
        answers.append(make_dial(seed=1, **options).generate(questions, max_new_tokens=6, temperature=2))
        return [*answers, make_dial("mistral", **options).generate(questions, max_new_tokens=6)]

    assert generate_variants(cache=tmp_path) == generate_variants() == generate_variants(cache=tmp_path)


def test_an_interrupted_call_keeps_its_finished_answers(make_dial, questions, tmp_path, monkeypatch):
    expected = make_dial().generate(questions, max_new_tokens=6)
    generate = decoding._generate
    request_counts = []

    def interrupt_after_two(model, requests, *arguments):
        request_counts.append(len(requests))
        for index, result in enumerate(generate(model, requests, *arguments)):
            if index == 2 and len(request_counts) == 1:
                raise KeyboardInterrupt
            yield result

    monkeypatch.setattr(decoding, "_generate", interrupt_after_two)
    with pytest.raises(KeyboardInterrupt):
        make_dial(cache=tmp_path).generate(questions, max_new_tokens=6)
    assert make_dial(cache=tmp_path).generate(questions, max_new_tokens=6) == expected
    assert request_counts == [5, 3]


def test_running_out_of_memory_names_the_parameter(tiny, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("promptlab.fast.llama.KVCache", raise_out_of_memory)
    with pytest.raises(pl.PromptlabError, match="batch_size"):
        pl.LocalGenerator(tiny(), device="cpu")(["Why?"])
