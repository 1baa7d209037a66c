from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import promptlab as pl
from promptlab.classification import SequenceModel
from promptlab.data.validation import validate_examples
from promptlab.udg import UDA

UNLABELLED = ["It was a film.", "I read it all night.", "So-so.", "Never again!", "What a trip."]
SETTINGS = {"unlabelled": UNLABELLED, "device": "cpu", "dtype": "float32"}


def collate_step(classifier, reviews, step=0):
    return classifier.collator_.create_collate(validate_examples(*reviews, ["no", "yes"], 1))(list(range(12)), step)


def test_probabilities_loss_and_gradients_equal_the_release(tiny, reviews, shape_mode, monkeypatch):
    expected = load_file(Path(__file__).parents[1] / "reference_values" / "udg.safetensors")
    monkeypatch.setattr("promptlab.udg.uda.drop_words", lambda texts, seed: [text[2:] for text in texts])
    confidence = expected["uda.confidence"].item()  # three of the five texts exceed it
    classifier = UDA(tiny("roberta"), steps=0, confidence=confidence, **SETTINGS).fit(*reviews)
    np.testing.assert_allclose(classifier.predict_proba(UNLABELLED), expected["uda.probabilities"], atol=1e-6)

    loss = sum(map(classifier.module_.compute_loss, collate_step(classifier, reviews)))
    torch.testing.assert_close(loss, expected["uda.loss"])
    gradients = torch.autograd.grad(loss, list(classifier.module_.head.parameters()))
    flat = torch.cat([gradient.flatten() for gradient in gradients]).double()
    projection = torch.randn(8, len(flat), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    torch.testing.assert_close(torch.cat([flat.norm()[None], projection @ flat]).float(), expected["uda.gradient"])


def test_consistency_loss_counts_only_above_the_confidence(tiny, reviews):
    never, always = (UDA(tiny("roberta"), steps=1, confidence=value, **SETTINGS).fit(*reviews) for value in (1.0, 0.0))
    assert always.losses_[0] > never.losses_[0]


def test_collation_depends_only_on_the_step_and_covers_a_long_text(tiny, reviews):
    options = SETTINGS | {"unlabelled": ["aa " * 20 + "~~ " * 20], "max_length": 32}
    classifier = UDA(tiny("roberta"), steps=0, **options).fit(*reviews)
    batches = [collate_step(classifier, reviews, step)[-1] for step in [*range(10), 0]]
    torch.testing.assert_close(batches[0], batches[-1])
    texts = [classifier.collator_.tokenizer.decode(batch["original_input_ids"][0]) for batch in batches]
    assert any("a" in text for text in texts) and any("~" in text for text in texts)


def test_module_class_without_the_consistency_loss_is_refused(tiny, reviews):
    with pytest.raises(pl.PromptlabError, match="subclass of UDAModel"):
        UDA(tiny("roberta"), module_class=SequenceModel, **SETTINGS).fit(*reviews)
