import shutil

import numpy as np
import pytest
import torch
import transformers

import promptlab as pl
from promptlab.core import paths
from promptlab.core.cache import find_cache_key
from promptlab.generation import sampling
from promptlab.models.loading import load_pretrained

each_kind = pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", "bart"])


def force_reply(monkeypatch, generator, text):
    """Make the model generate this text and then its end token. Return a list that logs each sampled token."""
    script = torch.tensor([*generator.tokenizer.encode(text, add_special_tokens=False), *[1] * 100])
    sample_next_token = sampling.TokenSampler.sample_next_token
    sampled_ids = []

    def sample_scripted_token(sampler, logits, indices):
        token_ids = script[sampler.lengths[indices]]
        sampled_ids.extend(token_ids.tolist())
        return sample_next_token(sampler, torch.zeros_like(logits).scatter_(1, token_ids[:, None], 1.0), indices)

    monkeypatch.setattr(sampling.TokenSampler, "sample_next_token", sample_scripted_token)
    return sampled_ids


@each_kind
def test_greedy_texts_equal_transformers_generate_on_each_prompt(tiny, questions, kind):
    model, tokenizer = load_pretrained(None, tiny(kind), "cpu")
    generator = pl.LocalGenerator(tiny(kind), device="cpu", max_new_tokens=12)
    stop_ids = list(range(1, 60))  # so that texts end at different lengths
    generator.model.stop_ids = stop_ids
    expected = []
    for question in questions:
        input_ids = tokenizer(question, return_tensors="pt")["input_ids"]
        options = {"max_new_tokens": 12, "eos_token_id": stop_ids, "forced_eos_token_id": None, "pad_token_id": 1}
        output = model.generate(input_ids, **options)[0, 1 if model.config.is_encoder_decoder else input_ids.shape[1] :]
        token_ids = [token_id for token_id in output.tolist() if token_id not in stop_ids]
        expected.append(tokenizer.decode(token_ids, skip_special_tokens=True).strip())
    assert generator(questions, plain=True) == expected
    assert any(expected)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_repeated_prompt_gets_new_samples_unless_the_call_has_a_seed(tiny, kind):
    first, second = (pl.LocalGenerator(tiny(kind), device="cpu", temperature=5, max_new_tokens=8) for _ in range(2))
    samples = first(["Why?"] * 3) + first(["Why?"])
    assert len(set(samples)) == 4
    assert second(["Why?"] * 4) == samples
    assert first(["Why?"], seed=5) == first(["Why?", "How?"], seed=5)[:1] != first(["Why?"], seed=6)


@each_kind
def test_a_checkpoints_generation_config_is_ignored_and_kept(tiny, kind):
    generator = pl.LocalGenerator(tiny(kind), device="cpu", max_new_tokens=16, top_k=40)
    expected = [generator(["Why?"], temperature=temperature, seed=0) for temperature in (0, 1)]
    config = generator.model.model.generation_config
    config.update(min_length=50, forced_bos_token_id=9, no_repeat_ngram_size=1, num_beams=3, top_p=0.01, do_sample=True)
    assert [generator(["Why?"], temperature=temperature, seed=0) for temperature in (0, 1)] == expected
    assert generator.model.model.generation_config is config


def test_one_line_is_the_first_line_of_the_whole_text(tiny, shape_mode):
    generator = pl.LocalGenerator(tiny(), device="cpu", temperature=9, max_new_tokens=100)
    texts = generator(["Why?"] * 30, seed=0)
    lines = generator(["Why?"] * 30, seed=0, one_line=True)
    assert texts != lines
    assert lines == [text.partition("\n")[0].strip() for text in texts]


@each_kind
def test_one_line_skips_leading_line_breaks_and_stops_at_the_next(tiny, monkeypatch, kind):
    generator = pl.LocalGenerator(tiny(kind), device="cpu")
    sampled_ids = force_reply(monkeypatch, generator, "\n \nFine.\nMore")
    assert generator(["Why?"], one_line=True) == ["Fine."]
    assert generator.tokenizer.decode(sampled_ids) == "\n \nFine.\n"


@pytest.mark.parametrize("tags", ["text", "special tokens"])
@pytest.mark.parametrize("template_opens_block", [False, True])
@pytest.mark.parametrize(("one_line", "expected"), [(False, "Paris\nMore"), (True, "Paris")])
def test_a_reasoning_block_is_removed(tiny, tmp_path, monkeypatch, tags, template_opens_block, one_line, expected):
    directory = shutil.copytree(tiny(), tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    if template_opens_block:
        tokenizer.chat_template += "{% if add_generation_prompt %}{{ '<think>\n' }}{% endif %}"
    if tags == "special tokens":
        tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(directory)
        model.resize_token_embeddings(402, mean_resizing=False)
        model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    generator = pl.LocalGenerator(directory, device="cpu", thinking=True)
    force_reply(monkeypatch, generator, "<think>\n" * (not template_opens_block) + "France.\n</think>\n\nParis\nMore")
    assert generator(["Capital?"], one_line=one_line) == [expected]
    with pytest.warns(UserWarning, match="max_new_tokens=9"):
        assert generator(["Capital?"], one_line=one_line, max_new_tokens=9) == [""]


def test_thinking_is_off_by_default_and_is_part_of_the_cache_key(tiny, tmp_path):
    directory = shutil.copytree(tiny(), tmp_path / "model")
    template = "{{ messages[0].content }}</s>{% if enable_thinking %}Reason first.{% endif %}"
    (directory / "chat_template.jinja").write_text(template, encoding="utf-8")
    default, off, on = (
        pl.LocalGenerator(directory, **options) for options in ({}, {"thinking": False}, {"thinking": True})
    )
    assert default(["Why?"], max_new_tokens=6) == off(["Why?"], max_new_tokens=6) != on(["Why?"], max_new_tokens=6)
    assert find_cache_key(default) == find_cache_key(off) != find_cache_key(on)


def test_an_interrupted_call_resumes_and_then_leaves_nothing_on_disk(tiny, monkeypatch, capsys):
    def generate():
        return pl.LocalGenerator(tiny(), device="cpu", temperature=1, max_new_tokens=3, batch_size=1)(["Why?"] * 4)

    expected = generate()
    select_tokens = sampling.select_tokens
    calls = []

    def interrupt_eighth_call(*arguments):
        calls.append(arguments)
        if len(calls) == 8:
            raise KeyboardInterrupt
        return select_tokens(*arguments)

    monkeypatch.setattr(sampling, "select_tokens", interrupt_eighth_call)
    with pytest.raises(KeyboardInterrupt):
        generate()
    assert generate() == expected
    assert len(calls) == 8 + 6
    assert capsys.readouterr().err == "Resuming: 2 of 4 generated texts were saved earlier.\n"
    assert not list(paths.USER_CACHE.glob("*/*"))


@each_kind
def test_scores_do_not_depend_on_the_batch(tiny, kind):
    generator = pl.LocalGenerator(tiny(kind), device="cpu")
    prompts = ["Text: a long book. Label:", "Text: a film. Label:"]
    words = ["no", "science fiction"]
    expected = [[generator.score([prompt], [word]).item() for word in words] for prompt in prompts]
    np.testing.assert_allclose(generator.score(prompts, words), expected, atol=1e-4)
    assert generator.score([], words).shape == (0, 2)


@pytest.mark.parametrize("words", ["good", [], [1, 2]])
def test_score_refuses_words_that_are_not_a_list_of_strings(tiny, words):
    with pytest.raises(pl.PromptlabError, match="words must be"):
        pl.LocalGenerator(tiny(), device="cpu").score(["Why?"], words)


def test_a_prompt_beyond_the_context_window_is_refused(tiny):
    generator = pl.LocalGenerator(tiny(), device="cpu")
    prompts = ["Why? " * 200]
    assert generator.fits_context(["Why?"], 64)
    assert not generator.fits_context(prompts, 64)
    with pytest.raises(pl.PromptlabError, match="window of 256"):
        generator(prompts)
    with pytest.raises(pl.PromptlabError, match="window of 256"):
        generator.score(prompts, ["no"])
