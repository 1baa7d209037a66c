"""Every study lists distinct runs, and those of every method but PCP run from end to end on tiny models."""

import pytest

from promptlab.controlpe import Calibration
from promptlab.core.cache import compute_digest
from promptlab.experiments import recorded
from promptlab.experiments.profiles import PROFILES
from promptlab.experiments.reproduce import StudyRunner, find_study
from promptlab.experiments.studies import controlpe, pcp, prca, tuning, udg
from promptlab.prca import rank_with_bm25

NAMES = [*tuning.STUDIES, *udg.STUDIES, *prca.STUDIES]


class FakeCrossEncoder:
    def __init__(self, name, *_, **__):
        self.reranker = self
        self.name = name
        self.revision = "fixed"

    def __call__(self, questions, sentences):
        return rank_with_bm25(questions, sentences)


@pytest.fixture
def smoke(tiny, monkeypatch, patch_smoke_profile):
    monkeypatch.setattr("promptlab.prca.adapter.CrossEncoder", FakeCrossEncoder)
    monkeypatch.setattr(prca, "RANKER", tiny("bert"))
    monkeypatch.setattr("promptlab.classification.text_to_text.SENTINEL", "a")
    monkeypatch.setattr(udg, "EMBEDDER", tiny("bert"))
    patch_smoke_profile("tuning", models=(tiny("t5"),), span_corrupted=tiny("t5"))
    patch_smoke_profile("udg", generator=tiny("long llama"), classifier=tiny("roberta"))
    return patch_smoke_profile(
        "prca", adapter=tiny("t5"), readers=(tiny("t5"), tiny("long llama"), tiny("t5")), window=512
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_each_run_is_recorded_with_a_score(name, smoke, tmp_path):
    runner = StudyRunner(name, smoke, tmp_path)
    for _, row in runner.run():
        assert not isinstance(row, Exception), repr(row)
        assert 0 <= row["score"] <= 1
    assert runner.write_table().ne("").all(axis=None)
    assert len(StudyRunner(name, smoke, tmp_path).find_saved_rows()) == len(runner.trials)


@pytest.mark.parametrize("profile", ["cpu", "gpu", "paper"])
@pytest.mark.parametrize("name", [*pcp.STUDIES, *NAMES])
def test_no_study_lists_a_run_twice(name, profile):
    trials = find_study(name).list_trials(PROFILES[profile])
    assert len({compute_digest(trial.settings) for trial in trials}) == len(set(map(str, trials))) == len(trials)
    has_one_seed = name == "pcp-default" or (name, profile) == ("prca-sizes", "cpu")
    assert len({trial.settings["seed"] for trial in trials}) >= (1 if has_one_seed else 3)


@pytest.mark.parametrize("name", controlpe.STUDIES)
def test_each_controlpe_run_is_recorded_with_its_answers(name, tiny, patch_smoke_profile, tmp_path, monkeypatch):
    # A random model's answers have one length, so no target is within reach.
    monkeypatch.setattr(controlpe.ControlPE, "calibrate", lambda *_, **__: Calibration(0.7, 0, 1, 0, None))
    monkeypatch.setattr(recorded, "STUDIES_DIRECTORY", tmp_path)
    models = dict.fromkeys(["chat_model", "reasoning_model", "study_model"], tiny("long llama"))
    smoke = patch_smoke_profile("controlpe", **models, n_train=2, max_new_tokens=2)
    runner = StudyRunner(name, smoke, tmp_path)
    for _, row in runner.run():
        assert not isinstance(row, Exception), repr(row)
    assert runner.write_table().ne("").any(axis=None)
    assert len(StudyRunner(name, smoke, tmp_path).find_saved_rows()) == len(runner.trials)

    answers = recorded.load_answers(name, "smoke")
    for trial in runner.trials:
        own = answers[(answers["run"] == trial.row) & (answers["column"] == trial.column)]
        assert own["row"].tolist() == list(range(trial.settings["test"]["count"]))
        strength = trial.settings["strength"]
        if strength == controlpe.PROMPTED:
            assert own["strength"].isna().all()
        else:
            assert set(own["strength"]) == {0.7 if isinstance(strength, dict) else strength}
