import numpy as np
import pandas as pd
import pytest

from promptlab.core.errors import PromptlabError
from promptlab.data.validation import find_classes, get_label_words, parse_mapping, validate_examples


def test_examples_are_stripped_and_their_labels_encoded():
    texts = pd.DataFrame({"a": [" x", "y"], "b": ["z ", "w"]})
    assert validate_examples(texts, np.array([5.0, 3.0]), [3, 5], None) == ([("x", "z"), ("y", "w")], [1, 0])


@pytest.mark.parametrize(
    ("texts", "labels", "message"),
    [
        ("one text", ["a"], "list of texts"),
        (["x", ("y", "z")], ["a", "b"], "Row 1 has 2 texts"),
        (["x", None], ["a", "b"], "Row 1 has no text"),
        (["x", "y"], ["a", 1], "Row 1 has the label 1"),
        (["x", "y"], ["a"], "2 texts and 1 labels"),
        (["x", "y"], ["a", "c"], "'c' is not among"),
    ],
)
def test_invalid_examples_are_refused(texts, labels, message):
    with pytest.raises(PromptlabError, match=message):
        validate_examples(texts, labels, ["a", "b"], None)


@pytest.mark.parametrize("spelling", ["Good", "go od", "good."])
def test_two_spellings_of_a_label_are_refused(spelling):
    with pytest.raises(PromptlabError, match="differ only in case"):
        find_classes(["good", spelling, "bad"])


def test_label_words_default_to_the_labels():
    assert get_label_words(["no_news", "sport"], None) == {"no_news": "no news", "sport": "sport"}
    assert get_label_words([0, 1], {1: "good", 0: "bad"}) == {0: "bad", 1: "good"}


@pytest.mark.parametrize(
    ("classes", "given"), [([0, 1], None), (["-1", "1.0"], None), ([0, 1], {"neg": "bad", "pos": "good"})]
)
def test_a_number_is_never_a_label_word(classes, given):
    with pytest.raises(PromptlabError, match="label_words needs a word.*cross_val_predict"):
        get_label_words(classes, given)


def test_a_mapping_may_have_commas_in_its_values():
    assert parse_mapping("words", "neg=bad, sad; pos=good", "a=b") == {"neg": "bad, sad", "pos": "good"}
    with pytest.raises(PromptlabError, match="Write words as 'a=b'"):
        parse_mapping("words", "bad, good", "a=b")


def test_a_numeric_key_that_is_not_a_class_is_refused():
    with pytest.raises(PromptlabError, match="key 2, which is not among the classes.*cross_val_predict"):
        get_label_words([0, 1], {0: "bad", 1: "okay", 2: "good"})
