import pytest

import promptlab as pl
from promptlab.core import paths
from promptlab.core.cache import compute_digest, find_cache_key
from promptlab.generation.base import Generator, call_generator, retain_results
from promptlab.generation.sampling import SamplingParams


class UserGenerator(Generator):
    """Echoes each prompt, logs those that it computes, and is interrupted at `fatal_prompt`."""

    def __init__(self, model_key="model", fatal_prompt=None, **options):
        super().__init__(model_key, **options)
        self.fatal_prompt = fatal_prompt
        self.computed = []

    def _generate(self, prompts, seeds, sampling, plain, cache):
        for prompt in prompts:
            if prompt == self.fatal_prompt:
                raise KeyboardInterrupt
            if compute_digest(prompt) not in cache.entries:
                self.computed.append(prompt)
                cache.add(compute_digest(prompt), prompt)
        return prompts


class KeyedGenerator(UserGenerator):
    cache_key = "v1"


class InheritingGenerator(KeyedGenerator):
    pass


def list_cached_files():
    return list(paths.USER_CACHE.rglob("*.jsonl"))


@pytest.mark.parametrize(
    ("generator_class", "is_resumed"), [(UserGenerator, False), (KeyedGenerator, True), (InheritingGenerator, False)]
)
def test_a_subclass_resumes_only_under_its_own_cache_key(capsys, generator_class, is_resumed):
    with pytest.raises(KeyboardInterrupt):
        generator_class(fatal_prompt="c")(list("abc"))
    assert bool(list_cached_files()) == is_resumed
    generator = generator_class()
    assert generator(list("abc")) == list("abc")
    assert generator.computed == (["c"] if is_resumed else list("abc"))
    assert capsys.readouterr().err.count("Resuming: 2 of 3") == is_resumed
    assert (find_cache_key(generator) is not None) == is_resumed
    assert not list_cached_files()


def test_a_subclasss_key_still_covers_its_model_and_settings():
    options = [{}, {"model_key": "other"}, {"max_new_tokens": 5}, {"seed": 1}]
    assert len({find_cache_key(KeyedGenerator(**each)) for each in options}) == 4
    assert find_cache_key(KeyedGenerator()) == find_cache_key(KeyedGenerator())


def test_a_cache_directory_is_used_only_under_the_same_cache_key(tmp_path):
    generator = UserGenerator(cache=tmp_path / "cache")
    with pytest.warns(UserWarning, match="cache_key"):
        generator(["a"])
    assert not (tmp_path / "cache").exists()
    for version in ("v1", "v2", "v1"):
        generator.cache_key = version
        generator([version, "b"])
    assert generator.computed == ["a", "v1", "b", "v2", "b"]


def test_texts_are_retained_until_the_outermost_block_succeeds(capsys):
    generator = KeyedGenerator()
    with pytest.raises(KeyboardInterrupt), retain_results(generator):
        with retain_results(generator):
            generator(["a"])
        generator(["a"])
        raise KeyboardInterrupt
    assert list_cached_files()
    assert capsys.readouterr().err == ""
    with retain_results(generator):
        generator(["a"])
    assert generator.computed == ["a"]
    assert not list_cached_files()


def test_explicit_sampling_holds_only_what_the_user_gave():
    assert UserGenerator().explicit_sampling == {}
    assert UserGenerator().sampling == SamplingParams(max_new_tokens=64)
    assert UserGenerator(max_new_tokens=64, temperature=0).explicit_sampling == {"max_new_tokens": 64, "temperature": 0}


@pytest.mark.parametrize("prompts", ["one string", [""], [None], 5])
def test_invalid_prompts_are_refused(prompts):
    with pytest.raises(pl.PromptlabError, match="(?i)prompt"):
        UserGenerator()(prompts)


@pytest.mark.parametrize("result", ["ab", ["a"], ["a", None], None])
def test_a_function_that_does_not_return_a_text_for_each_prompt_is_refused(result):
    with pytest.raises(pl.PromptlabError, match="must return 2 texts"):
        call_generator(lambda _: result, ["x", "y"])


def test_a_functions_reasoning_blocks_are_removed():
    replies = ["<think>\nFrance.\n</think>\n\nParis", "<think>\nFrance", "Rome"]
    assert call_generator(lambda _: replies, list("abc")) == ["Paris", "", "Rome"]
