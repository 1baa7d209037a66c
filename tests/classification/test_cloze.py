import random

import numpy as np
import pytest
import torch
import transformers
from sklearn.linear_model import Ridge

import promptlab as pl
from promptlab.classification import probe
from promptlab.classification.template import MASK, TEMPLATE, TEXT, VIRTUAL, ClozeCollator
from promptlab.classification.windows import split_into_windows
from promptlab.models.masked import MaskedLM
from promptlab.pcp import PROMPTS

WORDS = {"no": "bad", "yes": "good"}


@pytest.fixture(scope="module")
def backbone(tiny):
    return MaskedLM(tiny("roberta"), "cpu")


def decode_tokens(backbone, window, token_type):
    return backbone.tokenizer.decode([token_id for token_id, own_type in zip(*window) if own_type == token_type])


def test_every_window_has_the_whole_template(backbone):
    text = "word " * 1000 + "end"
    (windows,) = ClozeCollator(backbone, "{text} It was [MASK]", WORDS, 32, virtual_token_count=3).encode([(text,)])
    assert "".join(decode_tokens(backbone, window, TEXT) for window in windows) == text
    for window in windows:
        assert len(window.input_ids) in (31, 32)
        assert window.token_types.count(VIRTUAL) == 3
        assert window.token_types[-2] == MASK
        assert decode_tokens(backbone, window, TEMPLATE) == " It was"


def test_windows_of_a_pair_fit_and_cover_both_texts():
    rng = random.Random(0)
    for _ in range(200):
        capacity = rng.randint(2, 40)
        pair = [list(range(rng.randint(1, 90))) for _ in range(2)]
        windows = split_into_windows(pair, capacity)
        assert all(first and second and len(first + second) <= capacity for first, second in windows)
        assert [sorted(set().union(*chunks)) for chunks in zip(*windows)] == pair
        assert (len(windows) == 1) == (sum(map(len, pair)) <= capacity)


def test_published_conventions_and_literal_placeholders(backbone):
    collator = ClozeCollator(backbone, PROMPTS["snli"].manual, WORDS, 99)
    ((window,),) = collator.encode([("A dog runs.", "It is {a} <mask> [MASK].")])
    assert backbone.tokenizer.decode(window.input_ids) == "<s>A dog runs?<mask>, it is {a} <mask> [MASK].</s>"
    assert window.input_ids.count(backbone.tokenizer.mask_token_id) == 1


def test_template_that_fills_max_length_is_refused(backbone):
    with pytest.raises(pl.PromptlabError, match="Raise max_length"):
        ClozeCollator(backbone, "{text} It was [MASK].", WORDS, 5)


def test_label_words_are_tokenized_as_at_the_mask(backbone):
    for template, expected in [("{text} It was [MASK].", " good"), ("{text}很[MASK]。", "good")]:
        assert backbone.tokenizer.decode(ClozeCollator(backbone, template, WORDS, 99).label_ids[1]) == expected
    with pytest.raises(pl.PromptlabError, match="'a the' and 'the a'"):
        ClozeCollator(backbone, "{text} [MASK]", {0: "a the", 1: "the a"}, 99)


def test_zero_shot_logits_are_the_reference_mean_over_label_tokens(tiny, backbone):
    tokenizer = backbone.tokenizer
    words = {"a": "science fiction", "b": "science news"}
    options = {"steps": 0, "device": "cpu", "dtype": "float32"}
    classifier = pl.ManualPrompt(tiny("roberta"), template="{text} It was [MASK].", label_words=words, **options)
    classifier.fit(["x", "y"], ["a", "b"])
    input_ids = tokenizer("A film. It was<mask>.", return_tensors="pt")["input_ids"]
    reference = transformers.AutoModelForMaskedLM.from_pretrained(tiny("roberta"))
    logits = reference(inputs_embeds=reference.get_input_embeddings()(input_ids)).logits[0, -3].detach()
    label_ids = [tokenizer.encode(f" {word}", add_special_tokens=False) for word in words.values()]
    expected = torch.stack([logits[token_ids].mean() for token_ids in label_ids])
    assert abs(expected[0] - expected[1]) > 0.01
    np.testing.assert_allclose(classifier.predict_proba(["A film."])[0], expected.softmax(0), atol=1e-5)


def test_probe_solves_ridge_regression_and_is_zero_before():
    states = torch.randn(12, 20, generator=torch.Generator().manual_seed(0))
    targets = torch.arange(12) % 3
    head = probe.Probe(20, 3)
    assert not head(states).any()
    head.fit(states, targets)
    features = head._normalize(states)
    ridge = Ridge(probe.L2_PENALTY, fit_intercept=False).fit(features, np.eye(3)[targets] - 1 / 3)
    np.testing.assert_allclose(head(states), probe.LOGIT_SCALE * ridge.predict(features), atol=1e-4)
