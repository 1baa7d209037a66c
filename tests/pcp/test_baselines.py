import random

import pytest
import torch

import promptlab as pl
from promptlab.classification.template import MASK
from promptlab.experiments.profiles import get_profile
from promptlab.pcp import demonstrations
from promptlab.pcp.template_search import LAYOUTS, parse_template, propose_templates

OPTIONS = {"template": "{text} So [MASK].", "device": "cpu"}


def test_demonstrations_are_solved_balanced_and_fit(tiny, reviews):
    classifier = pl.Demonstrations(tiny("roberta"), steps=0, per_class=6, max_length=100, **OPTIONS).fit(*reviews)
    collator = classifier.collator_
    (windows,) = collator.encode([("Fine.",)])
    assert len({tuple(window.input_ids) for window in windows}) == classifier.draws
    for window in windows:
        text = collator.tokenizer.decode(window.input_ids)
        assert text.startswith("<s>Fine. So<mask>.</s>")
        assert 0 < text.count("good. So yes.") == text.count("bad. So no.") == text.count("</s>") // 2 < 6
        assert len(window.input_ids) <= 100
        assert window.token_types.count(MASK) == 1
    rounds = collator.sample_rounds(random.Random(0), excluded_text=(reviews[0][0],))
    assert reviews[0][0] not in collator.tokenizer.decode(sum(sum(rounds, []), []))


@pytest.mark.parametrize(("class_count", "repeats"), [(30, 1), (2, 60)])
def test_as_many_demonstrations_as_fit_with_many_classes_or_long_texts(tiny, class_count, repeats):
    labels = [f"{letter}{suffix}" for letter in "abcdef" for suffix in "vwxyz"][:class_count]
    texts = [f"A text about {label}. " * repeats for label in labels]
    classifier = pl.Demonstrations(tiny("roberta"), steps=0, **OPTIONS).fit(texts, labels, classes=["unused"])
    collator = classifier.collator_
    longest = max(len(token_ids) for pool in collator.pools.values() for _, token_ids in pool)
    for window in collator.encode([(texts[0],)])[0]:
        assert window.input_ids.count(collator.tokenizer.sep_token_id) > 1
        assert collator.max_length - longest < len(window.input_ids) <= collator.max_length


def test_darts_fluency_loss_is_added(tiny, reviews):
    off, on = (pl.DART(tiny("roberta"), steps=1, fluency=w, **OPTIONS).fit(*reviews).losses_[0] for w in (0, 1))
    assert on - off > 4  # about log(400), for a random model of 400 tokens


@pytest.mark.parametrize(
    ("layout", "generated", "expected"),
    [
        (LAYOUTS[1][0], "<pad><extra_id_0> It was<extra_id_1> .<extra_id_2>", "{text} It was [MASK]."),
        (LAYOUTS[1][1], "<pad><extra_id_0> So<extra_id_1>!</s>", "So [MASK]! {text}"),
        (LAYOUTS[2][0], "<extra_id_0>.<extra_id_1>, and<extra_id_2>", "{a}. [MASK], and {b}"),
        (LAYOUTS[1][0], "<extra_id_0> It was cut off", None),
        (LAYOUTS[1][0], "<extra_id_0> {text}<extra_id_1>.<extra_id_2>", None),
    ],
)
def test_t5s_spans_become_a_template(layout, generated, expected):
    assert parse_template(layout, generated) == expected


def test_lm_bff_keeps_the_proposal_that_is_best_on_dev(tiny, reviews, monkeypatch):
    uninformative = "{text}" + " the" * 26 + " [MASK]"  # each window holds one token of the text
    monkeypatch.setattr(demonstrations, "propose_templates", lambda *_: [uninformative, "{text} [MASK]!"])
    classifier = pl.LMBFF(tiny("roberta"), steps=60, learning_rate=3e-3, max_length=30, **OPTIONS)
    with pytest.raises(pl.PromptlabError, match="dev="):
        classifier.fit(*reviews)
    assert classifier.fit(*reviews, dev=reviews).template_ == "{text} [MASK]!"


@pytest.mark.slow
def test_a_real_t5_proposes_the_same_templates_whatever_the_examples_order(reviews):
    texts = [(text,) for text in reviews[0]]
    words = ["terrible"] * 6 + ["great"] * 6
    proposer = get_profile("smoke").pcp.proposer
    device = torch.device("cpu")
    first, second = (propose_templates(proposer, texts[::step], words[::step], 4, device) for step in (1, -1))
    assert first == second
    assert len(first) >= 3
