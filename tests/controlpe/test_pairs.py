import shutil

import pandas as pd
import pytest
import torch

import promptlab as pl
from promptlab.controlpe import Example, collate_examples, tokenize_pairs
from promptlab.core.batching import IGNORE_INDEX

PAIRS = pd.DataFrame(
    {
        "question": ["Why?", "Why not, then?", "Why?", "Name a colour."],
        "answer": ["So.", "Because it is a long story.", "So. And", ""],
        "finished": [True, True, False, True],
    }
)
CPU = torch.device("cpu")


def mock_replies(monkeypatch, dial, replies):
    """Make the decoder return these texts, each with an end token."""
    end_id = dial.causal_lm.stop_ids[0]
    outputs = [dial.tokenizer.encode(reply, add_special_tokens=False) + [end_id] for reply in replies]
    results = [(index, token_ids, True) for index, token_ids in enumerate(outputs)]
    monkeypatch.setattr("promptlab.generation.decoding._generate", lambda *_, **__: results)


def test_only_finished_answers_end_with_the_end_token(dial):
    assert dial.tokenizer.pad_token_id == dial.tokenizer.eos_token_id
    for pairs in (PAIRS, PAIRS.astype(str)):  # as read from a CSV file
        examples = tokenize_pairs(dial.causal_lm, pairs)
        assert [example.answer_ids[-1] == 1 for example in examples] == [True, True, False, True]


def test_labels_are_the_next_answer_tokens():
    (batch,) = collate_examples([Example([5, 6], [7, 8, 0]), Example([5], [0])], CPU)
    assert batch["input_ids"].tolist() == [[5, 0, 0, 0], [5, 6, 7, 8]]
    assert batch["attention_mask"].sum(1).tolist() == [1, 4]
    assert batch["labels"].tolist() == [[0] + [IGNORE_INDEX] * 3, [IGNORE_INDEX, 7, 8, 0]]
    assert batch["loss_weight"] == 1 / 4


def test_static_shapes_do_not_depend_on_each_length(static_shapes):
    steps = [[Example([5] * (length + i), [7]) for i in range(0, 32, 2)] for length in range(67, 99)]
    shapes = {tuple(batch["labels"].shape for batch in collate_examples(step, CPU)) for step in steps}
    assert shapes == {((8, 128), (8, 128))}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"question": "word " * 300}, "Pair 0 has .* Shorten it"),
        ({"answer": "", "finished": False}, "needs an answer"),
        ({"answer": None}, "needs text"),
        ({"finished": None}, "true or false"),
        ({"template": ["{question}", "Q: {question}"] * 2}, "different templates"),
        ({"answer": "<think>\nHmm"}, "4 of 4 answers .* reasoning block.* max_new_tokens"),
        ({"default_system_prompt": ["Be a pirate.", None] * 2}, "different default_system_prompts"),
    ],
)
def test_invalid_pairs_are_refused(make_dial, change, message):
    with pytest.raises(pl.PromptlabError, match=message):
        make_dial().train("x", PAIRS.assign(**change))


def test_reasoning_in_given_pairs_is_not_trained_on(make_dial):
    dial = make_dial()
    answers = ["<think>\nHmm", "<think>\nHmm.\n</think>\n\nParis", "<think>Hmm.</think>", "Rome"]
    with pytest.warns(UserWarning, match="2 of 4 answers"):
        trained = dial.train("x", PAIRS.assign(answer=answers))
    expected = dial.train("y", PAIRS.iloc[[1, 3]].assign(answer=["Paris", "Rome"]))
    assert trained.cache_key == expected.cache_key


def test_distill_drops_replies_that_are_only_reasoning(make_dial, monkeypatch):
    dial = make_dial()
    mock_replies(monkeypatch, dial, ["<think>\nHmm", "<think>\nHmm.\n</think>\n\nParis"])
    with pytest.warns(UserWarning, match="1 of 2 answers"):
        pairs = dial.distill(["A?", "B?"], "Be brief.", max_new_tokens=64)
    assert pairs["answer"].tolist() == ["Paris"]
    with pytest.warns(UserWarning, match="1 of 2 answers"):
        examples = tokenize_pairs(dial.causal_lm, dial.sweep(["A?", "B?"], max_new_tokens=64))
    assert [dial.tokenizer.decode(example.answer_ids) for example in examples] == ["Paris</s>"]


def test_dial_answers_when_the_chat_template_opens_a_reasoning_block(tiny, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    chat_template = (base / "chat_template.jinja").read_bytes()
    (base / "chat_template.jinja").write_bytes(chat_template.replace(b"assistant\n{%", b"assistant\n<think>\n{%"))
    dial = pl.ControlPE(base, device="cpu")
    assert "<think>" in dial.tokenizer.decode(dial.causal_lm.encode_prompts(["Why?"], chat=True)[0])
    all_targets = sorted({path.split(".")[-1] for path in dial.causal_lm.get_linear_shapes()})
    dial.train("yes", [{"question": "Why?", "answer": "Yes."}], epochs=50, learning_rate=0.02, targets=all_targets)
    assert dial.generate(["Why?"], {"yes": 1}, max_new_tokens=24) == ["Yes."]
