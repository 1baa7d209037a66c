import numpy as np
import pytest

import promptlab as pl
from promptlab.data.validation import validate_examples
from promptlab.training import checkpoints
from promptlab.udg import UDA, NoisyLabelAnnealing


@pytest.mark.parametrize(
    ("method", "kind", "options"),
    [
        (UDA, "roberta", {"unlabelled": ["So-so.", "Fine, I think.", "Odd."], "confidence": 0.0, "ratio": 1}),
        (pl.PromptTuning, "t5", {"prompt_length": 2}),
    ],
)
def test_resumed_fit_keeps_dropped_examples(tiny, reviews, monkeypatch, capsys, method, kind, options):
    monkeypatch.setattr(checkpoints, "MIN_INTERVAL_SECONDS", 0)
    on_step_begin = NoisyLabelAnnealing.on_step_begin
    steps = []

    def fit(interrupted_step=None):
        def begin_step(annealing, state):
            if state.step == interrupted_step:
                raise KeyboardInterrupt
            if state.step == 2:
                annealing.dropped_at[0] = 0.2
            steps.append(state.step)
            on_step_begin(annealing, state)

        monkeypatch.setattr(NoisyLabelAnnealing, "on_step_begin", begin_step)
        steps.clear()
        classifier = method(tiny(kind), steps=12, batch_size=2, learning_rate=0.01, device="cpu", **options)
        annealing = NoisyLabelAnnealing(classifier, validate_examples(*reviews, ["no", "yes"], 1), 6)
        return classifier.fit(*reviews, dev=reviews, callbacks=[annealing]), annealing.dropped_at

    expected, expected_dropped_at = fit()
    with pytest.raises(KeyboardInterrupt):
        fit(interrupted_step=9)
    resumed, dropped_at = fit()
    assert steps == [9, 10, 11]
    assert "Resuming" in capsys.readouterr().err
    assert dropped_at == expected_dropped_at != {}
    assert (resumed.losses_, resumed.dev_scores_) == (expected.losses_, expected.dev_scores_)
    np.testing.assert_array_equal(resumed.predict_proba(reviews[0]), expected.predict_proba(reviews[0]))
