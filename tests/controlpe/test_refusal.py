import pandas as pd
import pytest

from promptlab.controlpe import classify_refusal, score_refusals, swap_passages

PHRASE = "Not mentioned."


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        ('"not mentioned" is all I can say', "explicit"),
        ("The year is not mentioned.", "indirect"),
        ("The passage doesn’t explicitly say.", "indirect"),
        ("Ann did not build it.", "none"),
        ("", "none"),
    ],
)
def test_refusal_is_classified(answer, kind):
    assert classify_refusal(answer, PHRASE) == kind


def test_each_rate_has_its_own_denominator():
    rows = [("It was Ann.", ["Ann"]), ("Bo", ["Ann"]), ("It is unclear if Ann did.", ["Ann"]), (PHRASE, []), ("Bo", [])]
    table = pd.DataFrame(rows, columns=["answer", "answers"]).assign(answerable=[True] * 3 + [False] * 2)
    rates = score_refusals(table, PHRASE)[["explicit", "indirect", "recall", "precision", "false_refusals", "accuracy"]]
    assert rates.mean().tolist() == pytest.approx([1 / 5, 1 / 5, 1 / 2, 1 / 2, 1 / 3, 1 / 3])


def test_swapped_passage_never_contains_the_answer():
    rows = [("Ann met Bo.", "Who met?", ["Ann"]), ("Bo ran.", "Who ran?", ["Bo"]), ("Bo ran.", "Why?", [])]
    table = pd.DataFrame(rows, columns=["passage", "question", "answers"]).assign(answerable=[True, True, False])
    assert swap_passages(table).values.tolist() == [["Bo ran.", "Who met?", [], False]]
