import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from transformers import AutoModelForCausalLM

import promptlab as pl
from promptlab.controlpe import format_messages, generate_references
from promptlab.training import trainer

SHORT = {"max_new_tokens": 8}


def generate_with_peft(dial, questions, grid, directory):
    """Answer one question at a time with peft's `set_scale` and transformers' `generate`."""
    base_model = AutoModelForCausalLM.from_pretrained(dial.causal_lm.name)
    model = PeftModel.from_pretrained(base_model, dial.export(directory / "a", {"a": 1}), "dial_a")
    model.load_adapter(dial.export(directory / "b", {"b": 1}), "dial_b")
    model.base_model.set_adapter(["dial_a", "dial_b"])
    layers = [layer for layer in model.modules() if isinstance(layer, LoraLayer)]
    for setting in itertools.product(*grid.values()):
        for layer, (name, strength) in itertools.product(layers, zip(grid, setting)):
            layer.set_scale(f"dial_{name}", strength)
        for question in questions:
            turns = [{"role": "user", "content": question}]
            inputs = dial.tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
            output = model.generate(**inputs, do_sample=False, pad_token_id=1, **SHORT)
            yield dial.tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def test_grid_equals_peft(dial, questions, tmp_path):
    grid = {"a": [0, 0.5, -1], "b": [0, 0.7]}
    table = dial.sweep(questions, grid, **SHORT)
    assert list(table) == ["question", "a", "b", "answer", "tokens", "finished", "row"]
    expected_order = [[question, a, b] for a in grid["a"] for b in grid["b"] for question in questions]
    assert table[["question", "a", "b"]].values.tolist() == expected_order
    assert table["answer"].nunique() > 20
    assert table["answer"].tolist() == list(generate_with_peft(dial, questions, grid, tmp_path))


def test_trained_dial_gives_its_answers_at_1_and_the_base_models_at_0(dial):
    questions = ["Why?", "Name a colour."]
    base_answers = dial.generate(questions, **SHORT)
    pairs = [{"question": question, "answer": "Yes."} for question in questions]
    all_targets = sorted({path.split(".")[-1] for path in dial.dials["b"].lora})
    trained = dial.train("yes", pairs, epochs=50, learning_rate=0.02, targets=all_targets)
    assert len(trained.losses) == 50
    assert dial.generate(questions, {"yes": 1}, **SHORT) == ["Yes.", "Yes."]
    assert dial.generate(questions, {"yes": 0}, **SHORT) == base_answers


def test_distill_uses_the_prompt_and_the_template_is_saved_with_the_dial(dial, questions, tmp_path):
    pairs = dial.distill(questions, "Be brief.", template="Task: {text}", **SHORT)
    assert pairs["answer"].tolist() == dial.generate([f"Task: {q}\n\nBe brief." for q in questions], **SHORT)
    assert (pairs["finished"] == (pairs["tokens"] < 8)).all()
    dial.train("short.v2/x", pairs.iloc[1:])
    dial.dials["alias"] = dial.dials["a"]
    strengths = {"short.v2/x": 0.5, "a": 1}
    expected = dial.generate([f"Task: {q}" for q in questions], strengths, template="{question}", **SHORT)
    dial.save(tmp_path)
    loaded = pl.ControlPE.load(tmp_path, device="cpu")
    assert loaded.generate(questions, strengths, **SHORT) == expected
    references = generate_references(loaded, "short.v2/x", questions, **SHORT)
    assert references.loc[references["run"] == "with the prompt", "answer"].tolist() == pairs["answer"].tolist()


def test_training_is_cached_under_every_argument(make_dial, tmp_path, monkeypatch):
    calls = []
    train = trainer.train

    def count_and_train(*args, **kwargs):
        calls.append(args)
        return train(*args, **kwargs)

    monkeypatch.setattr(trainer, "train", count_and_train)
    changes = [{}, {"rank": 2}, {"alpha": 3}, {"epochs": 3}, {"learning_rate": 0.1}, {"targets": ["o_proj"]}]
    changes.append({"pairs": [{"question": "Why?", "answer": "No."}]})
    for prompt in ("Be brief.", "Be kind."):
        changes.append({"pairs": [{"question": "Why?", "answer": "So.", "prompt": prompt}], "loss": "kl"})
    changes.append({"pairs": [{"question": "Why?", "answer": "So.", "default_system_prompt": "Be kind."}]})

    def train_each():
        dial = make_dial(cache=tmp_path)
        defaults = {"pairs": [{"question": "Why?", "answer": "So."}]}
        return [dial.train("x", **defaults | change).cache_key for change in changes]

    keys = train_each()
    assert train_each() == keys
    assert len(set(keys)) == len(calls) == len(changes)


@pytest.mark.parametrize("attribute", ["lora_B", "scale"])
def test_lora_edited_in_place_is_not_answered_from_the_cache(make_dial, questions, tmp_path, attribute):
    dial = make_dial(cache=tmp_path)
    before = dial.generate(questions, {"b": 1}, **SHORT)
    for layer in dial.dials["b"].lora.values():
        if attribute == "scale":
            layer.scale *= -1
        else:
            layer.lora_B.data.neg_()
    expected = make_dial().generate(questions, {"b": -1}, **SHORT)
    assert dial.generate(questions, {"b": 1}, **SHORT) == expected != before


def test_load_refuses_other_base_weights_unless_model_is_given(tiny, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    pl.ControlPE(base, device="cpu", seed=3).save(tmp_path / "dials")
    shutil.copy(Path(tiny("qwen2")) / "model.safetensors", base)
    with pytest.raises(pl.PromptlabError, match="model="):
        pl.ControlPE.load(tmp_path / "dials")
    assert pl.ControlPE.load(tmp_path / "dials", model=base).seed == 3


def test_moved_base_model_error_names_the_model_argument(tiny, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    pl.ControlPE(base, device="cpu", seed=3).save(tmp_path / "dials")
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(pl.PromptlabError, match="model="):
        pl.ControlPE.load(tmp_path / "dials")
    assert pl.ControlPE.load(tmp_path / "dials", model=moved, seed=0).seed == 0


def test_model_without_chat_template_is_refused(tiny, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    with pytest.raises(pl.PromptlabError, match="no chat template"):
        pl.ControlPE(base)


def test_braces_in_values_are_not_substituted():
    row = {"passage": "{question} \\1 {prompt}", "question": "{0}"}
    messages = format_messages([row], '{prompt} {passage} {"a": 1} {question}', "P")
    assert messages == ['P {question} \\1 {prompt} {"a": 1} {0}']


def test_distill_prints_the_number_of_truncated_answers(make_dial, monkeypatch, capsys):
    dial = make_dial()
    outputs = [(0, [7, 8], False), (1, [7, 1], True), (2, [7, 8], False)]
    monkeypatch.setattr("promptlab.generation.decoding._generate", lambda *_: outputs)
    assert len(dial.distill(["A?", "B?", "C?"], "Be brief.", max_new_tokens=2)) == 3
    assert capsys.readouterr().err == "2 of 3 answers were cut off at max_new_tokens=2.\n"
    outputs[:] = [(0, [7, 1], True)]
    dial.distill(["A?"], "Be brief.", max_new_tokens=2)
    assert capsys.readouterr().err == ""


def test_other_columns_are_kept_and_no_questions_give_no_answers(dial):
    questions = pd.DataFrame({"question": ["Why?"], "answer": ["gold"], "id": [7]}, index=[9])
    table = dial.sweep(questions, {"a": 1}, **SHORT)
    assert table[["given_answer", "id", "row"]].values.tolist() == [["gold", 7, 0]]
    assert dial.generate([], {"a": 1}, **SHORT) == []
    assert dial.distill([], "Be brief.", **SHORT).empty


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.generate("Why?"), "list of questions"),
        (lambda d: d.generate(["Why?", None]), "Row 1"),
        (lambda d: d.generate(["Why?"], {"aa": 1}), "Did you mean 'a'"),
        (lambda d: d.generate(["Why?"], 0.5), "by the dial's name"),
        (lambda d: d.generate(["Why?"], {"a": float("nan")}), "finite"),
        (lambda d: d.generate(["Why?"], {"a": [0, 1]}), "sweep"),
        (lambda d: d.generate(["Why?"], max_new_tokens=0), "max_new_tokens"),
        (lambda d: d.generate(["Why? " * 300], **SHORT), "window"),
        (lambda d: d.generate(["x" * 2_000_000]), "characters"),
        (lambda d: d.generate(["Why?"], template="no field"), "no field for the question"),
        (lambda d: d.generate(["Why?"], template="{passage} {question}"), "needs 'passage'"),
        (lambda d: d.sweep(["Why?"], {"a": []}), "empty"),
        (lambda d: d.sweep(["Why?"], {"a": range(2000), "b": range(2000)}), "at most"),
        (lambda d: d.distill(["Why?"], " "), "prompt"),
        (lambda d: d.train("tokens", []), "name"),
        (lambda d: d.train("x", []), "at least one pair"),
        (lambda d: d.train("x", [{"question": "a", "answer": "b"}], epochs=0), "epochs"),
        (lambda d: d.train("x", [{"question": "a", "answer": "b"}], targets=["qproj"]), "q_proj"),
        (lambda d: d.train("x", [{"question": "a", "answer": "b"}], loss="KL"), "Known: cross_entropy, kl"),
        (lambda d: d.train("x", [{"question": "a", "answer": "b"}], loss="kl"), "`prompt` column"),
        (lambda d: d.train("x", [{"question": "a", "answer": "b", "prompt": "c " * 300}], loss="kl"), "Shorten"),
        (lambda d: d.train("x", [{"question": "a", "answer": "b", "prompt": p} for p in "cd"], loss="kl"), "prompts"),
        (lambda d: d.export("unused", {}), "at least one dial"),
        (lambda d: d.load_adapter("x", "no such directory"), "adapter_config.json"),
        (lambda d: d.load("no such directory"), "promptlab.json"),
    ],
)
def test_invalid_input_is_explained(make_dial, call, message):
    with pytest.raises(pl.PromptlabError, match=message):
        call(make_dial())


def test_format_1_fixture_loads(tiny):
    dial = pl.ControlPE.load(Path(__file__).parents[1] / "fixtures/controlpe-1", model=tiny(), device="cpu")
    short = dial.dials["short"]
    assert (dial.seed, short.template, short.prompt, short.losses) == (7, "Q: {question}", "Be brief.", [2.0, 1.0])
    assert short.system_prompt == ""
    expected = 3 * torch.outer(torch.arange(32.0), torch.ones(32))
    torch.testing.assert_close(short.lora["model.layers.0.self_attn.q_proj"].compute_delta_weight(), expected)


def test_data_loaders_do_not_import_torch():
    code = "import sys; from promptlab.controlpe.data import load_instructions; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
