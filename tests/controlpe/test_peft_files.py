import itertools
import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import promptlab as pl
from promptlab.controlpe import generate_references
from promptlab.core.files import recover_directory

INPUT_IDS = torch.tensor([[0, 5, 9, 200, 31]])


def compute_logits(dial, strengths):
    loras = [dial.dials[name].lora for name in strengths]
    return dial.causal_lm(INPUT_IDS, INPUT_IDS >= 0, loras, torch.tensor([list(strengths.values())]))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def read_files(directory):
    return {file.name: file.read_bytes() for file in Path(directory).iterdir() if not file.name.startswith(".")}


@pytest.mark.parametrize("strengths", [{"a": 0.6}, {"a": 0.6, "b": -0.4}, {"a": 0.0}])
def test_exports_give_the_dials_logits(dial, tmp_path, strengths):
    dial.generate(["Why?"], max_new_tokens=1)  # the optimized path may change the weights' memory layout
    base_logits = dial.model(INPUT_IDS).logits
    expected = compute_logits(dial, strengths)
    base_model = AutoModelForCausalLM.from_pretrained(dial.causal_lm.name)
    adapter = PeftModel.from_pretrained(base_model, dial.export(tmp_path / "adapter", strengths))
    merged = pl.ControlPE(dial.export(tmp_path / "merged", strengths, merged=True), device="cpu")
    assert_close(adapter(INPUT_IDS).logits, expected)
    assert_close(merged.model(INPUT_IDS).logits, expected)
    assert torch.equal(dial.model(INPUT_IDS).logits, base_logits)


@pytest.mark.parametrize(
    "options", [{}, {"use_rslora": True}, {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 5}}]
)
def test_imported_adapter_is_the_base_model_at_0_and_the_adapter_at_1(tiny, tmp_path, options):
    config = LoraConfig(r=4, lora_alpha=12, init_lora_weights=False, **options)
    reference = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny()), config).eval()
    reference.save_pretrained(tmp_path)
    dial = pl.ControlPE(tiny(), device="cpu")
    dial.load_adapter("x", tmp_path)
    assert_close(compute_logits(dial, {"x": 1.0}), reference(INPUT_IDS).logits)
    with reference.disable_adapter():
        assert_close(compute_logits(dial, {"x": 0.0}), reference(INPUT_IDS).logits)


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(r=2, use_dora=True),
        LoraConfig(r=2, modules_to_save=["norm"]),
        LoraConfig(r=2, init_lora_weights="pissa"),
        IA3Config(),
    ],
)
def test_adapter_that_is_not_a_plain_lora_is_refused(tiny, tmp_path, config):
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny()), config).save_pretrained(tmp_path)
    with pytest.raises(pl.PromptlabError, match="not a plain LoRA"):
        pl.ControlPE(tiny()).load_adapter("x", tmp_path)


def test_adapter_for_another_model_is_refused_with_both_names(make_dial, tiny, tmp_path):
    directory = make_dial().export(tmp_path, {"a": 1})
    other = make_dial("mistral")
    with pytest.raises(pl.PromptlabError) as error:
        other.load_adapter("x", directory)
    assert tiny() in str(error.value)
    assert tiny("mistral") in str(error.value)
    assert other.load_adapter("x", directory, check_base=False).lora
    with pytest.raises(pl.PromptlabError, match="fits no"):
        make_dial("qwen3").load_adapter("x", directory, check_base=False)


def test_adapter_for_another_revision_is_refused(tiny, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    dial = pl.ControlPE(base)
    dial.train("x", [{"question": "Why?", "answer": "So."}])
    directory = dial.export(tmp_path / "adapter", {"x": 1})
    (base / "model.safetensors").unlink()
    shutil.copy(Path(tiny("qwen2")) / "model.safetensors", base)
    with pytest.raises(pl.PromptlabError, match=f"made for revision {dial.causal_lm.revision}"):
        pl.ControlPE(base).load_adapter("x", directory)


@pytest.mark.parametrize("merged", [False, True])
def test_export_replaces_only_an_export_of_its_own_kind(make_dial, tmp_path, merged):
    dial = make_dial()
    dial.export(tmp_path, {"a": 1}, merged=merged)
    dial.export(tmp_path, {"a": 0.5}, merged=merged)
    files = read_files(tmp_path)
    assert json.loads(files["dials.json"])["dials"]["a"]["strength"] == 0.5
    with pytest.raises(pl.PromptlabError, match="already holds"):
        dial.export(tmp_path, {"a": 1}, merged=not merged)
    assert read_files(tmp_path) == files


def test_export_overwrites_no_input_and_no_other_file(make_dial, tiny, tmp_path):
    merged = make_dial().export(tmp_path / "merged", {"a": 1}, merged=True)
    dial = pl.ControlPE(merged)
    adapter = make_dial().export(tmp_path / "adapter", {"a": 1})
    dial.load_adapter("x", adapter, check_base=False)
    (tmp_path / "link").symlink_to(merged)
    (tmp_path / "own").mkdir()
    (tmp_path / "own/tokenizer.json").write_bytes(b"{}")
    other_model = shutil.copytree(tiny("gpt2"), tmp_path / "other model")
    other_export = make_dial("gpt2").export(tmp_path / "other export", {"a": 1}, merged=True)
    for directory in (merged, tmp_path / "link", adapter, tmp_path / "own", other_model, other_export):
        files = read_files(directory)
        with pytest.raises(pl.PromptlabError, match="already holds"):
            dial.export(directory, {"x": 0.5}, merged=directory != adapter)
        assert read_files(directory) == files


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("merged", [False, True])
def test_killed_export_leaves_the_old_or_the_new_one(make_dial, tmp_path, merged):
    dial = make_dial()
    old_files = read_files(dial.export(tmp_path / "old", {"a": 1}, merged=merged))
    new_files = read_files(dial.export(tmp_path / "new", {"b": 0.5}, merged=merged))

    def export_until_killed(directory, rename_count):
        counter = itertools.count()
        replace = os.replace

        def replace_or_kill(source, destination):
            if next(counter) == rename_count:
                os.kill(os.getpid(), signal.SIGKILL)
            replace(source, destination)

        os.replace = os.rename = replace_or_kill
        dial.export(directory, {"b": 0.5}, merged=merged)

    outcomes = set()
    for rename_count in itertools.count():
        directory = shutil.copytree(tmp_path / "old", tmp_path / str(rename_count))
        process = multiprocessing.get_context("fork").Process(
            target=export_until_killed, args=(directory, rename_count)
        )
        process.start()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        files = read_files(directory)
        can_be_loaded = "config.json" in files or "adapter_config.json" in files
        assert not can_be_loaded or files in (old_files, new_files)
        if merged:
            recover_directory(directory)
        else:
            dial.load_adapter("x", directory)
        outcomes.add([old_files, new_files].index(read_files(directory)))
    assert outcomes == {0, 1}


def test_merging_into_a_quantized_model_is_refused(make_dial, tmp_path):
    dial = make_dial()
    dial.model.config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    with pytest.raises(pl.PromptlabError, match="merged=True .* quantized"):
        dial.export(tmp_path / "merged", {"a": 1}, merged=True)
    assert not (tmp_path / "merged").exists()


def test_imported_dial_has_no_prompt_to_compare_with(make_dial, tmp_path):
    dial = make_dial()
    dial.load_adapter("imported", dial.export(tmp_path, {"a": 1}))
    with pytest.raises(pl.PromptlabError, match="has no prompt"):
        generate_references(dial, "imported", ["Why?"])


@pytest.mark.parametrize("merged", [False, True])
def test_readme_keeps_users_text_in_code_blocks_and_its_code_gives_the_dials_answer(
    make_dial, tmp_path, monkeypatch, capsys, merged
):
    text = 'It\'s {0}.\n```\n# <b>"Hi"</b>'
    dial = make_dial()
    vars(dial.dials["a"]).update(prompt=text, system_prompt=text, template="Q: {question}\n```")
    dial.dials[text] = dial.dials["a"]
    dial.export(tmp_path, {text: 0.6}, merged=merged)
    blocks = MarkdownIt().parse((tmp_path / "README.md").read_text(encoding="utf-8"))
    settings, code = (block.content for block in blocks if block.type == "fence")
    assert not any("Hi" in block.content for block in blocks if block.type != "fence")
    assert json.loads(settings)["model"] == dial.causal_lm.name
    assert json.loads(settings)["dials"][text].items() >= {"strength": 0.6, "prompt": text}.items()
    monkeypatch.chdir(tmp_path)
    exec(code.replace("max_new_tokens=128", "max_new_tokens=8"), {})
    assert [capsys.readouterr().out[:-1]] == dial.generate(["Your question"], {text: 0.6}, max_new_tokens=8)


@pytest.mark.parametrize("is_edited_export", [False, True])
def test_export_replaces_only_its_own_unedited_readme(make_dial, tmp_path, is_edited_export):
    dial = make_dial()
    readme = tmp_path / "README.md"
    if is_edited_export:
        dial.export(tmp_path, {"a": 1})
        dial.export(tmp_path, {"a": 0.25})
        assert b'"strength": 0.25' in readme.read_bytes()
    with readme.open("ab") as file:
        file.write(b"My notes")
    expected = readme.read_bytes()
    for strength in (0.5, 0.75):
        with pytest.warns(UserWarning, match="README.md .* is kept"):
            dial.export(tmp_path, {"a": strength})
        assert readme.read_bytes() == expected
        assert json.loads((tmp_path / "dials.json").read_bytes())["dials"]["a"]["strength"] == strength
