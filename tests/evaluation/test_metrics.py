import math

import pytest
from rouge_score.rouge_scorer import RougeScorer

from promptlab.data.sources import load_bundled
from promptlab.evaluation import metrics


@pytest.mark.parametrize(("whole", "part"), [("北京大学", "北京"), ("добрый день", "добрый вечер")])
def test_rouge_supports_any_script(whole, part):
    assert metrics.compute_rouge_l(whole, whole) == 1
    assert 0 < metrics.compute_rouge_l(part, whole) < 1


def test_rouge_on_english_equals_rouge_score():
    texts = [text for text in load_bundled("instructions")["instruction"][:60] if text.isascii()]
    for a, b in zip(texts, texts[1:]):
        assert metrics.compute_rouge_l(a, b) == RougeScorer(["rougeL"]).score(b, a)["rougeL"].fmeasure


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("She has 1,200 left.", 1200),
        ("It costs $5.00.", 5),
        ("So 3 - 8 = -5", -5),
        ("He ends with -$12.50", -12.5),
        ("It is −4 degrees", -4),
        ("That leaves 10-3", 3),
        ("Sizes are 1,2,3", 3),
        ("About .5 of it", 0.5),
        ("She ate 3/4", 0.75),
        ("The answer is 18 for all 3 of them.", 18),
        ("Final answer: 6 * 7 = 42 in 2 bags", 42),
        ("\\boxed{7} after 2 steps", 7),
        ("The answer is below.\nFirst 2, then 9.", 9),
        ("#### 1,000,000", 1e6),
        ("I cannot tell.", None),
        ("", None),
    ],
)
def test_extract_final_number(text, expected):
    assert metrics.extract_final_number(text) == expected


def test_facts_are_whole_words_with_alternatives():
    assert metrics.compute_fact_recall("It has EIGHT legs, in Parisian style.", ["eight|8", "Paris"]) == 0.5
    assert metrics.compute_fact_recall("Some 1,200 of the Alps", ["1200", "The Alps"]) == 1
    assert math.isnan(metrics.compute_fact_recall("anything", []))
    assert not metrics.contains_phrase("", ["?"])


def test_repetition_distinguishes_a_loop_from_prose():
    assert metrics.compute_repetition("one two three four five") == 0
    assert metrics.compute_repetition("and so on " * 20) > 0.9


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,200", 1200),
        (" $5.00", 5),
        ("-3°", -3),
        ("+4", 4),
        ("3/4", 0.75),
        ("15%", 15),
        ("7.", 7),
        ("3.2e-12", 3.2e-12),
    ],
)
def test_parse_number_accepts_one_number(text, expected):
    assert metrics.parse_number(text) == expected


@pytest.mark.parametrize(
    "text",
    ["#DIV/0!", "2 million", "2k", "1,5", "1 200", "3 1/2", "2^3", "(5)", "<5", "√2", "2π", "1/0", "2024-01-02", ""],
)
def test_parse_number_rejects_anything_else(text):
    assert metrics.parse_number(text) is None
