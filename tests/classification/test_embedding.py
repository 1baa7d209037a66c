import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

import promptlab as pl
from promptlab.course.downloads import download_model
from promptlab.experiments.scoring import fit_and_score, load_or_fit

POOLING = {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}
MODULES = [{"type": "sentence_transformers.models.Transformer", "path": ""}, POOLING]
NORMALIZE = {"type": "sentence_transformers.models.Normalize", "path": "2_Normalize"}


@pytest.fixture
def write_encoder(tiny, tmp_path):
    """write_encoder(files) returns a tiny model with sentence-transformers' files, some of which `files` replaces."""

    def write_files(files):
        directory = shutil.copytree(tiny("bert"), tmp_path / "encoder", dirs_exist_ok=True)
        (directory / "1_Pooling").mkdir(exist_ok=True)
        for name, value in (
            {"modules.json": MODULES, "1_Pooling/config.json": {"pooling_mode": "mean"}} | files
        ).items():
            (directory / name).write_text(json.dumps(value), encoding="utf-8")
        return directory

    return write_files


def compute_reference_states(model, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    encoder = transformers.AutoModel.from_pretrained(model).requires_grad_(False)
    return [encoder(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in texts]


def compute_features(classifier, texts):
    return classifier.map_texts(classifier.module_.compute_features, classifier.validate_inputs(texts))


@pytest.mark.parametrize(
    ("pooling", "modules", "pool_states"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, MODULES, lambda states: states.mean(0)),
        ({"pooling_mode_cls_token": True}, [*MODULES, NORMALIZE], lambda states: states[0] / states[0].norm()),
        ({"pooling_mode": "max"}, MODULES, lambda states: states.amax(0)),
    ],
)
def test_pooling_and_normalization_follow_the_model_files(write_encoder, reviews, pooling, modules, pool_states):
    model = write_encoder({"modules.json": modules, "1_Pooling/config.json": pooling})
    expected = torch.stack([pool_states(states) for states in compute_reference_states(model, reviews[0])])
    classifier = pl.EmbeddingClassifier(model).fit(*reviews)
    torch.testing.assert_close(compute_features(classifier, reviews[0])[:, 0], expected)


def test_max_seq_length_and_lowercasing_follow_the_model_files(write_encoder, reviews):
    model = write_encoder({"sentence_bert_config.json": {"max_seq_length": 12, "do_lower_case": True}})
    classifier = pl.EmbeddingClassifier(model).fit(*reviews)
    assert classifier.collator_.max_length == 12
    np.testing.assert_allclose(*classifier.predict_proba(["A GOOD FILM", "a good film"]), atol=1e-5)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"modules.json": [*MODULES, {"type": "sentence_transformers.models.Dense"}]}, "Dense"),
        ({"modules.json": [MODULES[0], POOLING | {"path": "missing"}]}, "missing"),
        ({"1_Pooling/config.json": {"pooling_mode": "lasttoken"}}, "lasttoken"),
        ({"1_Pooling/config.json": {"pooling_mode": ["mean", "max"]}}, "mean and max"),
        ({"config_sentence_transformers.json": {"default_prompt_name": "query"}}, "default_prompt_name"),
    ],
)
def test_unsupported_model_files_are_refused(write_encoder, reviews, files, message):
    with pytest.raises(pl.PromptlabError, match=message):
        pl.EmbeddingClassifier(write_encoder(files)).fit(*reviews)


def test_invalid_input_is_refused(tiny, reviews):
    with pytest.raises(pl.PromptlabError, match="C must be"):
        pl.EmbeddingClassifier(tiny("bert"), C=0).fit(*reviews)
    with pytest.raises(pl.PromptlabError, match="encoder-decoder"):
        pl.EmbeddingClassifier(tiny("t5")).fit(*reviews)
    with pytest.raises(pl.PromptlabError, match="at least two classes"):
        pl.EmbeddingClassifier(tiny("bert")).fit(["a", "b"], ["x", "x"], classes=["y"])
    with pytest.raises(TypeError, match="steps"):
        pl.EmbeddingClassifier(tiny("bert"), steps=4)


@pytest.mark.parametrize("labels", [["no", "yes"] * 6, [7, 3, 10] * 4])
def test_probabilities_equal_those_of_logistic_regression(tiny, reviews, labels):
    texts = reviews[0]
    embeddings = np.array([states.mean(0).tolist() for states in compute_reference_states(tiny("roberta"), texts)])
    scaled = (embeddings - embeddings.mean(0)) / np.sqrt(embeddings.var(0).sum())
    expected = LogisticRegression(C=3).fit(scaled, labels).predict_proba(scaled)
    classifier = pl.EmbeddingClassifier(tiny("roberta"), C=3).fit(texts, labels)
    np.testing.assert_allclose(classifier.predict_proba(texts), expected, atol=1e-4)


def test_class_without_examples_keeps_its_column(tiny, reviews):
    classifier = pl.EmbeddingClassifier(tiny("bert"))
    expected = classifier.fit(*reviews).predict_proba(reviews[0])
    probabilities = classifier.fit(*reviews, classes=["perhaps"]).predict_proba(reviews[0])
    np.testing.assert_allclose(probabilities, np.insert(expected, 1, 0, axis=1), atol=1e-6)


@pytest.mark.parametrize("model", ["bert", "roberta", "distilbert"])
def test_texts_of_a_pair_are_embedded_separately(tiny, reviews, model):
    texts, labels = reviews
    pairs = list(zip(texts, texts[::-1]))
    u = torch.stack([states.mean(0) for states in compute_reference_states(tiny(model), texts)])
    v = u.flip(0)
    features = compute_features(pl.EmbeddingClassifier(tiny(model)).fit(pairs, labels), pairs)
    torch.testing.assert_close(features, torch.stack([u, v, (u - v).abs(), u * v], 1))


def test_end_of_long_text_counts(tiny):
    texts = ["the film " * 20 + word for word in ("bad", "good")]
    classifier = pl.EmbeddingClassifier(tiny("roberta"), max_length=16).fit(texts, ["no", "yes"])
    assert classifier.predict(texts).tolist() == ["no", "yes"]
    assert classifier.predict_proba(texts).max(1).min() > 0.9


def test_saved_classifier_keeps_its_settings_and_pooling(write_encoder, reviews, tmp_path):
    classifier = pl.EmbeddingClassifier(write_encoder({}), C=5).fit(*reviews)
    classifier.save(tmp_path / "saved")
    write_encoder({"1_Pooling/config.json": {"pooling_mode": "cls"}})
    loaded = pl.EmbeddingClassifier.load(tmp_path / "saved")
    np.testing.assert_array_equal(loaded.predict_proba(reviews[0]), classifier.predict_proba(reviews[0]))
    assert clone(loaded).C == 5
    assert set(loaded.get_trained_weights()) == {"head.weight", "head.bias"}


def test_cross_validation_needs_no_label_words(tiny, reviews):
    probabilities = cross_val_predict(pl.EmbeddingClassifier(tiny("bert")), *reviews, cv=2, method="predict_proba")
    assert probabilities.shape == (12, 2)


def test_grid_selects_on_dev_and_the_fit_is_cached(tiny, tmp_path):
    task = pl.load_task("bundled", 4, n_test=8)
    task = task._replace(dev=task.train)
    classifier = pl.EmbeddingClassifier(tiny("bert"))
    assert fit_and_score(classifier, task, [{"C": 0.01}, {"C": 100}])["chosen"] == {"C": 100}
    fitted, cached = (load_or_fit(clone(classifier), task, tmp_path) for _ in range(2))
    assert fitted.dev_scores_ and not cached.dev_scores_
    np.testing.assert_array_equal(cached.predict_proba(task.test["text"]), fitted.predict_proba(task.test["text"]))


def test_download_fetches_the_pooling_configuration(write_encoder, monkeypatch):
    directory = write_encoder({})
    patterns = []

    def fake_download(name, allow_patterns, **options):
        patterns.extend(allow_patterns)
        return directory

    monkeypatch.setattr("huggingface_hub.snapshot_download", fake_download)
    download_model("owner/encoder")
    assert "*/config.json" in patterns
