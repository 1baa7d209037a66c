import logging
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import promptlab as pl
from promptlab.models.auto import load_text_model
from promptlab.models.loading import get_revision, load_pretrained
from promptlab.models.masked import MaskedLM


@pytest.fixture
def directory(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


def test_a_float16_t5_runs_in_float32(tiny, tmp_path):
    config = transformers.T5Config(vocab_size=400, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(config).half().save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tiny()).save_pretrained(tmp_path)
    model, _ = load_pretrained(transformers.AutoModelForSeq2SeqLM, tmp_path, "cpu")
    input_ids = torch.tensor([[5, 6, 7]])
    assert model.dtype == torch.float32
    assert model(input_ids, labels=input_ids).loss.isfinite()


def test_a_missing_model_or_one_without_a_chat_template_is_explained(directory):
    with pytest.raises(pl.PromptlabError, match="neither a hub name nor a directory"):
        load_text_model(directory / "nothing")
    (directory / "chat_template.jinja").unlink()
    assert not load_text_model(directory).has_chat_template
    with pytest.raises(pl.PromptlabError, match="no chat template"):
        pl.ControlPE(directory)


def test_a_checkpoint_without_the_needed_head_is_refused(tiny, tmp_path):
    shutil.copytree(tiny("bert"), tmp_path / "model")
    transformers.AutoModel.from_pretrained(tiny("bert")).save_pretrained(tmp_path / "model")
    with pytest.raises(pl.PromptlabError, match="lacks weights"):
        MaskedLM(tmp_path / "model")
    MaskedLM(tmp_path / "model", allow_missing_weights=True)


def test_other_weights_in_the_directory_are_refused(directory):
    original = load_text_model(directory, "cpu")
    file = directory / "model.safetensors"
    status = file.stat()
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["model.norm.weight"][0] += 1
    save_file(weights, file, metadata={"format": "pt"})
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load_text_model(directory, "cpu").cache_key != original.cache_key
    with pytest.raises(pl.PromptlabError, match="other weights"):
        load_text_model(directory, revision=original.revision)


def test_a_moved_model_names_the_remedy_and_keeps_its_revision(directory):
    revision = get_revision(directory)
    new_directory = directory.rename(directory.with_name("moved"))
    with pytest.raises(pl.PromptlabError, match="model="):
        load_text_model(directory, revision=revision)
    assert load_text_model(new_directory, revision=revision).revision == revision


def test_the_cache_key_covers_the_dtype(tiny):
    keys = [load_text_model(tiny(), "cpu", dtype).cache_key for dtype in ("float32", "float32", "bfloat16")]
    assert keys[0] == keys[1] != keys[2]


def test_loading_changes_no_global_setting(tiny):
    def get_settings():
        return dict(os.environ), logging.getLogger("transformers").level, transformers.logging.is_progress_bar_enabled()

    directory = tiny()
    settings = get_settings()
    load_text_model(directory, "cpu")
    assert get_settings() == settings


def test_no_layer_is_replaced_by_a_kernel_from_the_hub(tiny):
    model, _ = load_pretrained(None, tiny(), "cpu")
    assert not model.use_kernels
