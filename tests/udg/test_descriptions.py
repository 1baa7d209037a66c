import pytest

from promptlab import PromptlabError
from promptlab.udg import get_descriptions, predict_with_generator


def test_default_descriptions_hold_the_labels_as_words():
    descriptions = get_descriptions("banking77", ["top_up", "top_up", "refund"])
    assert descriptions["labels"] == {
        "refund": 'A text of the kind "refund":',
        "top_up": 'A text of the kind "top up":',
    }
    assert "bank" in descriptions["task"]


def test_numeric_labels_need_descriptions():
    with pytest.raises(PromptlabError, match="Numeric labels need descriptions"):
        get_descriptions("mine.csv", ["0", "1"])
    assert get_descriptions("mine.csv", ["0", "1"], "", "0=Bad:, 1=Good:")["labels"] == {"0": "Bad:", "1": "Good:"}


def test_label_words_describe_numeric_labels():
    descriptions = get_descriptions("mine.csv", ["0", "1"], label_words={"0": "refund", "1": "top up"})
    assert descriptions["labels"] == {"0": 'A text of the kind "refund":', "1": 'A text of the kind "top up":'}


def test_generator_baseline_refuses_pairs():
    with pytest.raises(PromptlabError):
        predict_with_generator(None, "Reviews.", {"bad": "bad", "good": "good"}, [("a", "b")], [("a", "b")])
