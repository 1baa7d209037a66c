import pytest
import sentencepiece
import torch
import transformers

from promptlab.core.devices import choose_device
from promptlab.course import load_bundled
from promptlab.experiments.profiles import get_profile


@pytest.mark.parametrize(("is_usable", "expected"), [(False, ("cpu", "cpu")), (True, ("gpu", "cuda"))])
def test_auto_profile_agrees_with_the_device(monkeypatch, is_usable, expected):
    """With a driver that is too old for torch, a GPU is counted but cannot be used."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_usable)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert (get_profile().name, choose_device().type) == expected


def test_t5_tokenizer_loads_from_spiece_model_alone(tmp_path):
    with (tmp_path / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(load_bundled("reviews")["text"]),
            model_writer=file,
            vocab_size=200,
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=-1,
            minloglevel=2,
        )
    transformers.T5Config().save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.decode(tokenizer.encode("a good one"), skip_special_tokens=True) == "a good one"
