import pytest

import promptlab as pl
from promptlab.experiments import scoring


@pytest.fixture
def count_fits(tiny, tmp_path, monkeypatch):
    """count_fits(function, ...) calls `load_or_score` or `load_or_fit`, and returns the number of fits it made."""
    calls = []
    fit = pl.FineTuning.fit
    monkeypatch.setattr(pl.FineTuning, "fit", lambda *arguments: calls.append(None) or fit(*arguments))

    def call(function, cls=pl.FineTuning, data_seed=13, steps=1):
        calls.clear()
        function(cls(tiny("roberta"), steps=steps), pl.load_task("bundled", 2, data_seed, 8), tmp_path)
        return len(calls)

    return call


@pytest.mark.parametrize("function", [scoring.load_or_score, scoring.load_or_fit])
def test_result_is_reused_only_for_the_same_settings_data_and_code(function, count_fits, monkeypatch):
    assert [count_fits(function), count_fits(function)] == [1, 0]
    assert count_fits(function, data_seed=21) == 1
    assert count_fits(function, steps=2) == 1
    monkeypatch.setattr("promptlab.core.cache.CODE_DIGEST", "other code")
    assert count_fits(function) == 1


@pytest.mark.parametrize("function", [scoring.load_or_score, scoring.load_or_fit])
def test_subclass_is_reused_only_under_its_cache_key(function, count_fits):
    class Custom(pl.FineTuning):
        pass

    assert [count_fits(function, Custom), count_fits(function, Custom)] == [1, 1]
    Custom.cache_key = "v1"
    assert [count_fits(function, Custom), count_fits(function, Custom)] == [1, 0]
    assert count_fits(function, Custom, steps=2) == 1
    Custom.cache_key = "v2"
    assert count_fits(function, Custom) == 1


def test_cached_score_equals_the_first(tiny, tmp_path):
    arguments = (pl.FineTuning(tiny("roberta"), steps=1), pl.load_task("bundled", 2, n_test=8), tmp_path)
    first = scoring.load_or_score(*arguments)
    assert sum(first["correct"]) / 8 == first["score"]
    assert scoring.load_or_score(*arguments) == first


def test_cached_fit_predicts_as_the_first(tiny, tmp_path, monkeypatch):
    def predict(seed):
        task = pl.load_task("bundled", 2, n_test=4)
        classifier = scoring.load_or_fit(pl.PromptTuning(tiny("t5"), steps=1, seed=seed), task, tmp_path)
        return classifier.predict_proba(task.test["text"]).tolist()

    first = predict(0)
    assert predict(1) != first
    monkeypatch.setattr(pl.PromptTuning, "fit", lambda *_: 1 / 0)
    assert predict(0) == first
