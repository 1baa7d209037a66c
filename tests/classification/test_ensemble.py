import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

import promptlab as pl

TEXTS = [f"The {thing} was {word}." for thing in ("film", "long meal", "day") for word in ("bad", "good", "so")]
LABELS = ["no", "yes", "maybe"] * 3


@pytest.fixture
def members(tiny):
    return [pl.PCP(tiny("roberta"), steps=2, device="cpu"), pl.EmbeddingClassifier(tiny("bert"), C=0.1, device="cpu")]


def test_probabilities_are_the_normalized_product_of_the_members(members):
    ensemble = pl.Ensemble(members).fit(iter(TEXTS), iter(LABELS), dev=(iter(TEXTS), iter(LABELS)))
    assert not hasattr(members[0], "classes_")
    fitted = [member.fit(TEXTS, LABELS, (TEXTS, LABELS)) for member in members]
    product = np.prod([member.predict_proba(TEXTS) for member in fitted], axis=0)
    expected = product / product.sum(1, keepdims=True)
    np.testing.assert_allclose(ensemble.predict_proba(iter(TEXTS)), expected, atol=1e-6)
    np.testing.assert_allclose(pl.Ensemble.from_fitted(fitted).predict_proba(TEXTS), expected, atol=1e-6)
    assert ensemble.predict([]).tolist() == []


def test_saved_ensemble_keeps_its_members_and_calibration(members, tmp_path):
    ensemble = pl.Ensemble(members).fit(TEXTS, LABELS)
    ensemble.calibrate(TEXTS, ensemble.predict(TEXTS), precision=0.6).save(tmp_path)
    loaded = pl.Ensemble.load(tmp_path, device="cpu")
    np.testing.assert_allclose(loaded.predict_proba(TEXTS), ensemble.predict_proba(TEXTS), atol=1e-6)
    assert loaded.threshold_ == ensemble.threshold_ is not None
    assert loaded.fit(TEXTS, LABELS).threshold_ is None
    with pytest.raises(pl.PromptlabError, match="each of 2 members"):
        pl.Ensemble.load(tmp_path, models=[members[0].model])


def test_ensemble_is_a_scikit_learn_estimator(members):
    scores = cross_val_score(clone(pl.Ensemble(members[1:])), TEXTS, LABELS, cv=3, error_score="raise")
    np.testing.assert_array_equal(scores, cross_val_score(members[1], TEXTS, LABELS, cv=3))


def test_failed_fit_keeps_the_earlier_one(members):
    ensemble = pl.Ensemble(members).fit(TEXTS, LABELS)
    expected = ensemble.predict_proba(TEXTS)
    members[1].set_params(C=-1)
    with pytest.raises(pl.PromptlabError, match="C must"):
        ensemble.fit(TEXTS[:2], LABELS[:2])
    np.testing.assert_array_equal(ensemble.predict_proba(TEXTS), expected)


def test_invalid_members_are_refused(members):
    for invalid in ([], members[0], ["PCP"]):
        with pytest.raises(pl.PromptlabError, match="members must be a list"):
            pl.Ensemble(invalid).fit(TEXTS, LABELS)
    for call in (lambda: pl.Ensemble.from_fitted(members), lambda: pl.Ensemble(members).predict(TEXTS)):
        with pytest.raises(pl.PromptlabError, match="not trained yet"):
            call()
    fitted = [clone(members[1]).fit(TEXTS[:count], LABELS[:count]) for count in (2, 3)]
    with pytest.raises(pl.PromptlabError, match="same classes"):
        pl.Ensemble.from_fitted(fitted)
