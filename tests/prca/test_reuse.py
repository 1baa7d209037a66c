"""Saved answers, checkpoints, cached stages and saved adapters are reused only when nothing has changed."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import promptlab as pl
from promptlab.core import paths
from promptlab.prca import extraction

pytestmark = pytest.mark.filterwarnings("ignore:Stage 2 did no better")

# Runs stage 2, and is killed as it stores the answer whose number it is given.
KILLED_PROGRAM = """
import json, os, sys
import promptlab as pl
from promptlab.core import cache

append_record = cache.append_record
calls = []

def append_or_die(*arguments):
    calls.append(None)
    if len(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), 9)
    append_record(*arguments)

def generate(prompts):
    return [prompt.partition("Context: ")[2].split(".")[0] for prompt in prompts]

generate.cache_key = "v1"
cache.append_record = append_or_die
examples = [{"question": f"Box {i}?", "passages": ["Rain.", "Gold.", "Owls."], "answers": ["gold"]} for i in range(12)]
adapter = pl.PRCA(sys.argv[1], device="cpu")
adapter.fit_reward(examples, generate, method="ppo", batch_size=2, learning_rate=0.01)
print(json.dumps([len(calls), cache.compute_digest(adapter.log, adapter.weights)]))
"""


def perturb_weights(directory):
    file = directory / "model.safetensors"
    save_file({name: tensor + 0.01 for name, tensor in load_file(file).items()}, file, {"format": "pt"})


@pytest.mark.parametrize(("first_key", "second_key"), [("v1", "v1"), ("v1", "v2"), (None, None)])
def test_a_functions_answers_are_reused_only_under_the_same_cache_key(
    create_adapter, examples, answer_first_word, capsys, first_key, second_key
):
    requested = []
    is_failing = True

    def generate(prompts):
        if is_failing and len(requested) > 40:
            raise ConnectionError
        requested.extend(prompts)
        return answer_first_word(prompts)

    options = {"epochs": 2, "learning_rate": 3e-3, "max_tokens": 24}
    adapter = create_adapter()
    generate.cache_key = first_key
    with pytest.raises(ConnectionError):
        adapter.fit_reward(examples, generate, **options)
    assert bool(list(paths.USER_CACHE.glob("*/*"))) == bool(first_key)
    saved_count = len(requested)
    is_failing = False
    generate.cache_key = second_key
    adapter.fit_reward(examples, generate, **options)

    is_reused = second_key == "v1"
    assert len(requested) - len(set(requested)) == (0 if is_reused else saved_count)
    assert capsys.readouterr().err == f"Resuming: {saved_count} generator answers were saved earlier.\n" * is_reused
    assert adapter.log == create_adapter().fit_reward(examples, answer_first_word, **options).log
    assert len(list(paths.USER_CACHE.glob("*/*"))) == (first_key != second_key)  # only the other key's answers


@pytest.mark.slow
def test_a_killed_stage_2_repeats_no_request_and_gives_the_uninterrupted_result(tiny, tmp_path):
    def run_program(fatal_call):
        command = [sys.executable, "-c", KILLED_PROGRAM, tiny("t5"), str(fatal_call)]
        return subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, stdout=subprocess.PIPE)

    assert run_program(8).returncode == -signal.SIGKILL
    resumed_count, resumed = json.loads(run_program(0).stdout.splitlines()[-1])
    total_count, expected = json.loads(run_program(0).stdout)
    assert (resumed_count, resumed) == (total_count - 7, expected)


def test_stage_1_resumes(create_adapter, examples, monkeypatch, capsys):
    collate_targets = extraction.collate_targets
    calls = []

    def collate_or_interrupt(*arguments):
        calls.append(None)
        if len(calls) == 6:  # the validation set, four steps, and then the fifth
            raise KeyboardInterrupt
        return collate_targets(*arguments)

    def fit():
        return create_adapter().fit_extraction(examples[:12], examples[:12], epochs=2, batch_size=4)

    monkeypatch.setattr("promptlab.training.checkpoints.MIN_INTERVAL_SECONDS", -1)
    monkeypatch.setattr("promptlab.prca.adapter.collate_targets", collate_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit()
    resumed = fit()
    assert len(calls) == 6 + 1 + 2
    assert capsys.readouterr().err.startswith("Resuming: 4 of 6 ")
    assert not list(paths.USER_CACHE.glob("*/*"))
    expected = fit()
    assert resumed.log == expected.log
    torch.testing.assert_close(resumed.weights, expected.weights, rtol=0, atol=0)


def test_a_cached_stage_needs_the_same_start_settings_and_generator(
    tiny, create_adapter, examples, answer_first_word, tmp_path, monkeypatch
):
    local_generator = pl.LocalGenerator(tiny("t5"), max_new_tokens=2)

    def fit(generator=local_generator, learning_rate=0.01):
        adapter = create_adapter(cache=tmp_path).fit_extraction(examples, learning_rate=learning_rate)
        return adapter.fit_reward(examples, generator)

    first = fit()
    assert fit(learning_rate=0.02).log["reward"] != first.log["reward"]
    fit(answer_first_word)
    answer_first_word.cache_key = "v1"
    fit(answer_first_word)
    monkeypatch.setattr(torch.Tensor, "backward", lambda *_: 1 / 0)
    cached = fit()
    assert cached.log == first.log
    torch.testing.assert_close(cached.weights, first.weights, rtol=0, atol=0)
    fit(answer_first_word)
    del answer_first_word.cache_key
    with pytest.raises(ZeroDivisionError):
        fit(answer_first_word)


def test_a_cached_stage_needs_the_same_models_dtype_and_class(tiny, create_ranker, examples, tmp_path, monkeypatch):
    model = shutil.copytree(tiny("t5"), tmp_path / "model")
    ranker, _ = create_ranker()

    def fit_and_count_entries(cls=pl.PRCA):
        cls(model, ranker=ranker, device="cpu", cache=tmp_path).fit_extraction(examples[:2])
        return len(list((tmp_path / "adapters").iterdir()))

    class Subclass(pl.PRCA):
        pass

    monkeypatch.setattr("promptlab.core.devices.choose_autocast_dtype", lambda *_: torch.float32)
    assert [fit_and_count_entries(), fit_and_count_entries(), fit_and_count_entries(Subclass)] == [1, 1, 1]
    perturb_weights(ranker)
    assert fit_and_count_entries() == 2
    perturb_weights(model)
    assert fit_and_count_entries() == 3
    monkeypatch.setattr("promptlab.core.devices.choose_autocast_dtype", lambda *_: torch.bfloat16)
    assert fit_and_count_entries() == 4
    Subclass.cache_key = "v1"
    assert fit_and_count_entries(Subclass) == 5


@pytest.mark.parametrize("changed", ["model", "ranker"])
def test_load_refuses_other_weights_unless_they_are_given(tiny, create_ranker, tmp_path, changed):
    directories = {"model": shutil.copytree(tiny("t5"), tmp_path / "model"), "ranker": create_ranker()[0]}
    adapter = pl.PRCA(**directories, device="cpu")
    adapter.save(tmp_path / "saved")
    pl.PRCA.load(tmp_path / "saved", device="cpu")
    perturb_weights(directories[changed])
    with pytest.raises(pl.PromptlabError, match=f"{changed}="):
        pl.PRCA.load(tmp_path / "saved", device="cpu")
    loaded = pl.PRCA.load(tmp_path / "saved", device="cpu", **{changed: directories[changed]})
    torch.testing.assert_close(loaded.weights, adapter.weights, rtol=0, atol=0)
