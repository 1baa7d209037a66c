"""Objects saved by release 0.2.0 give the outputs that they gave when they were saved."""

import json
from pathlib import Path

import numpy as np
import pytest

import promptlab as pl

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXPECTED = json.loads((FIXTURES / "outputs-2.json").read_bytes())
TEXTS = ["A fine film.", "Bad."]


@pytest.mark.parametrize(
    ("cls", "name", "kind"),
    [(pl.PCP, "pcp-2", "roberta"), (pl.UDG, "udg-2", "roberta"), (pl.PromptTuning, "prompt-tuning-2", "t5")],
)
def test_classifier_gives_the_saved_probabilities(tiny, cls, name, kind):
    classifier = cls.load(FIXTURES / name, model=tiny(kind), device="cpu")
    np.testing.assert_allclose(classifier.predict_proba(TEXTS), EXPECTED[name], atol=1e-5)


def test_ensemble_keeps_its_members_and_its_calibration(tiny):
    ensemble = pl.Ensemble.load(FIXTURES / "ensemble-2", models=[tiny("roberta")] * 2, device="cpu")
    assert ensemble.temperature_ != 1
    np.testing.assert_allclose(ensemble.predict_proba(TEXTS), EXPECTED["ensemble-2"], atol=1e-5)


def test_dial_gives_the_saved_answers(tiny):
    dial = pl.ControlPE.load(FIXTURES / "controlpe-2", model=tiny(), device="cpu")
    assert dial.dials["short"].system_prompt == "Be kind."
    assert dial.generate(TEXTS, {"short": 1}, max_new_tokens=6) == EXPECTED["controlpe-2"]


def test_adapter_gives_the_saved_context(tiny):
    adapter = pl.PRCA.load(FIXTURES / "prca-2", model=tiny("t5"), device="cpu")
    assert adapter.is_trained
    assert adapter.compress(["Box?"], [["Rain fell.", "Owls hunt.", "Gold is here."]], 12) == EXPECTED["prca-2"]
