import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import promptlab as pl
from promptlab.classification.calibration import apply_temperature, fit_temperature, select_threshold


def sample_examples(rng, example_count, class_count, margin=3.0):
    """Return calibrated logits, and the targets."""
    targets = rng.integers(class_count, size=example_count)
    return margin * (rng.normal(size=(example_count, class_count)) + margin * np.eye(class_count)[targets]), targets


@pytest.mark.parametrize("class_count", [2, 15])
@pytest.mark.parametrize("temperature", [0.2, 4])
def test_temperature_is_recovered(class_count, temperature):
    logits, targets = sample_examples(np.random.default_rng(0), 4000, class_count, margin=1.5)
    assert fit_temperature(log_softmax(logits * temperature, 1), targets) == pytest.approx(temperature, rel=0.08)


@pytest.mark.parametrize("class_count", [2, 3])
def test_few_examples_without_mistakes_do_not_give_certainty(class_count):
    log_probs = log_softmax(np.tile([1.0, 0.0, -40.0][:class_count], (6, 1)), 1)
    temperature = fit_temperature(log_probs, np.zeros(6, dtype=int))  # the other classes have no example
    assert apply_temperature(log_probs, temperature)[0, 0] == pytest.approx(7 / 8, abs=1e-3)


@pytest.mark.parametrize(("class_count", "margin"), [(2, 1.8), (15, 3.0)])
def test_threshold_for_95_percent_gives_92_percent_on_new_examples(class_count, margin):
    rng = np.random.default_rng(0)
    test_logits, test_targets = sample_examples(rng, 5000, class_count, margin)
    is_correct = test_logits.argmax(1) == test_targets
    test_probabilities = softmax(test_logits, 1).max(1)
    precisions = []
    for _ in range(200):
        logits, targets = sample_examples(rng, 120, class_count, margin)
        try:
            threshold = select_threshold(softmax(logits, 1), targets, 0.95, 0.9)
        except pl.PromptlabError:
            continue
        precisions.append(is_correct[test_probabilities >= threshold].mean())
    assert is_correct.mean() < 0.91
    assert len(precisions) > 150
    assert np.mean(np.array(precisions) >= 0.92) >= 0.97


def test_threshold_is_the_lowest_that_the_bound_allows_and_keeps_ties_together():
    probabilities = np.array([[0.875, 0.125]] * 45 + [[0.75, 0.25]] * 2)
    assert select_threshold(probabilities, np.zeros(47, dtype=int), 0.95, 0.9) == 0.75
    assert select_threshold(probabilities, np.array([0] * 46 + [1]), 0.95, 0.9) == 0.875
    with pytest.raises(pl.PromptlabError, match=r"support is precision=0\.949.*45 accepted examples"):
        select_threshold(probabilities[:44], np.zeros(44, dtype=int), 0.95, 0.9)
    with pytest.raises(pl.PromptlabError, match=r"support is precision=0\. "):
        select_threshold(probabilities, np.ones(47, dtype=int), 0.95, 0.9)


@pytest.fixture
def classifier(tiny, reviews):
    return pl.EmbeddingClassifier(tiny("bert")).fit(*reviews)


def test_classifier_abstains_below_the_threshold(classifier, reviews, tmp_path):
    texts, labels = reviews
    order = classifier.predict_proba(texts).max(1).argsort()
    held_out_labels = np.array(labels, dtype=object)
    held_out_labels[order[:3]] = [{"no": "yes", "yes": "no"}[label] for label in held_out_labels[order[:3]]]
    classifier.calibrate(texts, held_out_labels, precision=0.75)
    expected = [None if index in order[:3] else label for index, label in enumerate(labels)]
    assert classifier.predict_or_abstain(texts).tolist() == expected
    assert classifier.predict(texts).tolist() == labels
    assert classifier.predict_or_abstain([]).shape == (0,)
    (tmp_path / "new.csv").write_text("\n".join(["text", *texts]), encoding="utf-8")
    assert pl.label_file(classifier, tmp_path / "new.csv")["abstained"].tolist() == [x is None for x in expected]


@pytest.mark.parametrize(
    ("kind", "model", "options"), [(pl.PCP, "roberta", {}), (pl.PromptTuning, "t5", {"n_prompts": 2})]
)
def test_calibration_is_saved_replaced_and_discarded_by_fit(tiny, reviews, tmp_path, kind, model, options):
    texts = reviews[0]
    classifier = kind(tiny(model), steps=1, dtype="float32", **options).fit(*reviews)
    uncalibrated = classifier.predict_proba(texts)
    labels = classifier.predict(texts)
    calibrated = classifier.calibrate(texts, labels, precision=0.6).predict_proba(texts)
    assert not np.allclose(calibrated, uncalibrated)
    classifier.save(tmp_path)
    loaded = kind.load(tmp_path)
    assert loaded.threshold_ == classifier.threshold_ >= 0.5
    np.testing.assert_allclose(loaded.predict_proba(texts), calibrated, atol=1e-5)
    np.testing.assert_allclose(classifier.calibrate(texts, labels).predict_proba(texts), calibrated)
    assert classifier.threshold_ is None
    assert (loaded.fit(*reviews).temperature_, loaded.threshold_) == (1, None)


def test_udg_calibrates_and_saves_an_embedding_classifier(tiny, reviews, tmp_path):
    texts, labels = reviews
    udg = pl.UDG(None, task="Reviews.", labels={"no": "Bad:", "yes": "Good:"})
    udg.set_params(classifier=pl.EmbeddingClassifier(tiny("bert"))).fit_generated({"text": texts, "label": labels})
    udg.calibrate(texts, labels, precision=0.8).save(tmp_path)
    loaded = pl.UDG.load(tmp_path)
    assert loaded.threshold_ == udg.threshold_ > 0.5
    assert loaded.predict_or_abstain(texts).tolist() == labels


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["no", "yes"], {"precision": 95}, "precision must be"),
        (["no", "yes"], {"precision": "0.9"}, "precision must be"),
        (["no", "yes"], {"precision": 0.9, "confidence": 1}, "confidence must be"),
        (["no", "yes"], {"precision": 0.95}, "more held-out examples"),
        (["no", "perhaps"], {}, "'perhaps' is not among"),
        (["no"], {}, "2 texts and 1 labels"),
    ],
)
def test_refused_calibration_changes_nothing(classifier, labels, options, message):
    with pytest.raises(pl.PromptlabError, match=message):
        classifier.calibrate(["Bad.", "Good."], labels, **options)
    assert classifier.temperature_ == 1
    with pytest.raises(pl.PromptlabError, match="no threshold"):
        classifier.predict_or_abstain(["Good."])


def test_unfitted_classifier_is_refused():
    with pytest.raises(pl.PromptlabError, match="Call fit"):
        pl.PCP("no/such-model").calibrate(["a"], ["no"])
