import pytest

from promptlab.generation.base import IncompleteError
from promptlab.prca import compare_contexts, reader, validate_examples


def count_characters(texts):
    return list(map(len, texts))


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("北京大学", "北京大学", (1, 1, 1, 1)),
        ("добрый день", "добрый вечер", (0, 0.5, 0.5, 0)),
        ("in the U.S.", "US", (0, 2 / 3, 0, 0)),
        ("The Eiffel Tower.", "Eiffel tower", (1, 1, 2 / 3, 1)),
        ("दिन", "दान", (0, 0, 0, 0)),
        ("", "Paris", (0, 0, 0, 0)),
        ("It is Paris", "Paris", (0, 0.5, 1 / 3, 1)),
    ],
)
def test_exact_match_f1_rouge_l_and_containment(answer, reference, expected):
    assert [metric(answer, reference) for metric in reader.METRICS.values()] == pytest.approx(expected)


def test_errors_are_attributed_to_their_component():
    passages = ["Rain.", "Gold.", "Gold.", "Gold."]
    examples = validate_examples(
        [{"question": f"{index}?", "passages": [text], "answers": ["gold"]} for index, text in enumerate(passages)]
    )
    contexts = {"a": ["Rain.", "", "Gold.", "Gold."]}
    table = compare_contexts(examples, contexts, lambda _: ["x", "x", "x", "gold"], count_characters)
    assert table["fault"].tolist() == ["retrieval missed", "adapter dropped the answer", "generator got it wrong", ""]


@pytest.mark.parametrize(("reply", "expected"), [("<think>\nRain?\n</think>\n\nGold\nMore", 1), ("<think>\ngold", 0)])
def test_a_reasoning_block_is_never_scored(examples, reply, expected):
    assert reader.Reader(lambda _: [reply]).compute_rewards(validate_examples(examples[:1]), [""]) == [expected]


def test_a_refused_prompt_drops_its_question_from_every_kind_of_context(examples):
    def generate(prompts):
        texts = ["" if "unsafe" in prompt else "gold" for prompt in prompts]
        if "" in texts:
            raise IncompleteError("A reply had no text.", texts)
        return texts

    contexts = {"a": ["x", "unsafe", "x"], "b": ["x"] * 3}
    with pytest.warns(UserWarning, match="refused 1 of 3"):
        table = compare_contexts(validate_examples(examples[:3]), contexts, generate, count_characters)
    assert table["F1"].fillna(-1).tolist() == [1, -1, 1] * 2
    with pytest.raises(IncompleteError):
        compare_contexts(validate_examples(examples[:3]), {"a": ["unsafe", "unsafe", "x"]}, generate, count_characters)
