import pytest

import promptlab as pl
from promptlab.tuning import adaptation
from promptlab.tuning.adaptation import adapt

TEXTS = ["one two three four five"] * 32


@pytest.fixture
def training_calls(monkeypatch):
    """The (collate, example indices, arguments) of each call of the trainer, which is skipped."""
    calls = []
    monkeypatch.setattr(adaptation, "train", lambda module, *arguments, **_: calls.append(arguments))
    return calls


def test_adaptation_teaches_the_model_to_continue_a_text(tiny, tmp_path):
    adapted = adapt(tiny("t5"), TEXTS, 10, tmp_path)
    before, after = (pl.LocalGenerator(model, device="cpu") for model in (tiny("t5"), adapted))
    assert after.score(["one two"], ["three four"]) > before.score(["one two"], ["three four"])


def test_result_is_reused_only_for_the_same_data_settings_and_code(tiny, tmp_path, training_calls, monkeypatch):
    directory = adapt(tiny("t5"), TEXTS, 3, tmp_path)
    assert adapt(tiny("t5"), iter(TEXTS), 3, tmp_path) == directory
    assert [arguments.step_count for _, _, arguments in training_calls] == [3]
    others = {adapt(tiny("t5"), [*TEXTS[1:], "six seven"], 3, tmp_path), adapt(tiny("t5"), TEXTS, 4, tmp_path)}
    monkeypatch.setattr("promptlab.core.cache.CODE_DIGEST", "changed")
    others.add(adapt(tiny("t5"), TEXTS, 3, tmp_path))
    assert len(others | {directory}) == len(training_calls) == 4


def test_all_of_a_long_text_is_trained_on(tiny, tmp_path, training_calls):
    adapt(tiny("t5"), ["~" * 300], 1, tmp_path)  # one token a character
    ((collate, indices, _),) = training_calls
    (batch,) = collate(list(indices), 0)
    end_token_count = 2 * len(indices)
    assert batch["attention_mask"].sum() + (batch["target_ids"] >= 0).sum() == 300 + end_token_count


@pytest.mark.parametrize(("texts", "steps", "message"), [(["a"], 1, "two tokens"), (TEXTS, 0, "steps must")])
def test_invalid_input_is_refused(tiny, tmp_path, texts, steps, message):
    with pytest.raises(pl.PromptlabError, match=message):
        adapt(tiny("t5"), texts, steps, tmp_path)
