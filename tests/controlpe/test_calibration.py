import numpy as np
import pandas as pd
import pytest

import promptlab as pl
from promptlab.controlpe.calibration import ClusterBootstrap, calibrate_strength, get_passages

PASSAGES = pd.Series(np.arange(300) // 10)  # 10 questions on each


def calibrate_simulated(metric="tokens", seed=0, **goal):
    """Calibrate a dial whose true mean length is 100·exp(−2λ), and whose true refusal rate is 0.4·λ."""
    rng = np.random.default_rng(seed)
    lengths = rng.gamma(4, 25, 200)
    thresholds = rng.random(200)

    def generate_answers(strength):
        answers = np.where(thresholds < 0.4 * strength, "no", "ok")
        return pd.DataFrame({"tokens": lengths * np.exp(-2 * strength), "answer": answers})

    return calibrate_strength(generate_answers, pd.Series(range(200)), metric, [0, 0.5, 1], **goal)


def is_refusal(answer):
    return answer == "no"


def sample_refusals(rng):
    """A rate of 0.1 that varies between passages, with an intraclass correlation of 0.25."""
    return (rng.random(300) < rng.beta(0.3, 2.7, 30)[PASSAGES]).astype(float)


def sample_lengths(rng):
    """A mean of 0.1, with a factor that each passage's questions share."""
    return 0.1 * rng.gamma(4, 1 / 4, 30)[PASSAGES] * rng.gamma(4, 1 / 4, 300)


def test_interval_covers_the_true_strength():
    results = [calibrate_simulated(seed=seed, target=40) for seed in range(20)]
    expected = np.log(100 / 40) / 2
    assert sum(result.low <= expected <= result.high for result in results) >= 17
    assert all(abs(result.strength - expected) < 0.06 and result.value == pytest.approx(40) for result in results)


def test_search_stops_once_the_goal_is_bracketed():
    assert list(calibrate_simulated(target=20).curve.index) == [0.5, 0.75, 0.875, 1]
    assert 0 in calibrate_simulated(target=36).curve.index  # the interval at 0.5 contains the goal


def test_limit_holds_for_the_population_and_is_not_far_below():
    rates = [0.4 * calibrate_simulated(is_refusal, seed, at_most=0.1).strength for seed in range(20)]
    assert sum(rate <= 0.1 for rate in rates) >= 19
    assert np.mean(rates) > 0.04


@pytest.mark.parametrize("sample_scores", [sample_refusals, sample_lengths])
def test_bound_fails_in_about_5_percent_with_10_questions_a_passage(sample_scores):
    rng = np.random.default_rng(0)
    samples = [sample_scores(rng) for _ in range(600)]
    bootstrap = ClusterBootstrap(PASSAGES)
    failure_rate = np.mean([bootstrap.compute_interval(scores, 0.90).high < 0.1 for scores in samples])
    assert 0.025 < failure_rate < 0.075


def test_calibrate_resamples_the_templates_passages(make_dial, monkeypatch):
    dial = make_dial()
    rng = np.random.default_rng(0)
    questions = [{"article": f"Article {passage:20}", "question": f"{i}?"} for i, passage in enumerate(PASSAGES)]
    failure_count = 0
    for _ in range(100):
        scores = sample_refusals(rng)  # at strength 1 the true rate is just above the limit; below 1 it is 0

        def sweep(_, setting, scores=scores, **__):
            return pd.DataFrame({"tokens": scores * (setting["a"] == 1)})

        monkeypatch.setattr(dial, "sweep", sweep)
        result = dial.calibrate("a", questions, at_most=0.0999, template="{question} {article}")
        failure_count += result.strength == 1
    assert 1 <= failure_count <= 9  # about 20 if the questions are treated as independent


@pytest.mark.parametrize(
    ("columns", "template", "expected"),
    [
        ({"passage": list("aab")}, "{question}", list("aab")),
        ({"language": ["en", "en", "fr"]}, "{language} {question}", ["Who?", "Why?", "How?"]),
        ({"passage": "One passage."}, "{passage} {question}", ["Who?", "Why?", "How?"]),
        ({"question": "Why?"}, "{question}", [0, 1, 2]),
    ],
)
def test_passage_is_the_named_column_or_the_most_shared_varying_field(columns, template, expected):
    questions = pd.DataFrame({"question": ["Who?", "Why?", "How?"]}).assign(**columns)
    assert get_passages(questions, template).tolist() == expected


def test_a_short_shared_field_is_the_passage():
    questions = pd.DataFrame({"question": [f"A long question, number {i}?" for i in range(100)]})
    questions["product"] = list("ABCDEFGHIJ") * 10
    assert get_passages(questions, "{product}: {question}").nunique() == 10


def test_limits_in_both_directions():
    assert 0.45 < calibrate_simulated(at_most=40).strength < 0.65
    assert 0.3 < calibrate_simulated(at_least=40).strength < 0.46
    assert calibrate_simulated(is_refusal, at_most=0.9).strength == 1
    assert calibrate_simulated(at_most=500).strength == 0


@pytest.mark.parametrize("goal", [{"at_most": 40}, {"at_least": 40}, {"metric": is_refusal, "at_most": 0.1}])
def test_interval_contains_the_chosen_strength(goal):
    for seed in range(5):
        result = calibrate_simulated(seed=seed, **goal)
        assert result.low <= result.strength <= result.high


def test_constant_metric_within_the_limit_gives_full_strength_and_that_interval():
    result = calibrate_simulated(lambda answer: False, at_most=0.5)
    assert (result.strength, result.low, result.high) == (1, 1, 1)


@pytest.mark.parametrize("goal", [{"target": 5}, {"target": 500}, {"at_most": 5}, {"at_least": 500}])
def test_unreachable_goal_is_reported_with_the_range(goal):
    with pytest.raises(pl.PromptlabError, match=r"out of reach.*ranges from 1\d\.?\d? to (9\d|10\d)"):
        calibrate_simulated(**goal)


@pytest.mark.parametrize(
    "options", [{}, {"target": 1, "at_most": 2}, {"target": 1, "metric": "tokns"}, {"target": 1, "metric": str}]
)
def test_ambiguous_goal_or_invalid_metric_is_refused(options):
    with pytest.raises(pl.PromptlabError):
        calibrate_simulated(**options)


def test_value_equals_the_metric_of_generated_answers(make_dial, questions):
    dial = make_dial()
    result = dial.calibrate("a", questions, len, at_most=1000, others={"b": 0.3}, max_new_tokens=8)
    answers = dial.generate(questions, {"a": result.strength, "b": 0.3}, max_new_tokens=8)
    assert result.value == np.mean(list(map(len, answers)))
    assert result.curve.index.name == "a"
