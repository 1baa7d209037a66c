import json

import pandas as pd
import pytest
from datasets import Dataset

import promptlab as pl
from promptlab.controlpe import (
    format_conversations,
    generate_references,
    load_document_questions,
    load_instructions,
    load_word_problems,
    tokenize_pairs,
)

SHORT = {"max_new_tokens": 8}


def create_messages(*texts, system=None):
    """Alternate between the user and the assistant."""
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system is not None else turns


def convert_to_sharegpt(messages):
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    return [{"from": names[message["role"]], "value": message["content"]} for message in messages]


def generate_with_transformers(dial, messages):
    inputs = dial.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = dial.model.generate(**inputs, do_sample=False, pad_token_id=1, **SHORT)
    return dial.tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


MESSAGES = create_messages("Hi.", "Hello.", "Why?", system="Be kind.")


def test_conversation_and_plain_question_give_transformers_answers(dial):
    table = dial.sweep([{"messages": MESSAGES}, "Why?"], **SHORT)
    expected = [generate_with_transformers(dial, messages) for messages in (MESSAGES, create_messages("Why?"))]
    assert table["answer"].tolist() == expected
    assert expected[0] != expected[1]
    assert table[["messages", "question"]].values.tolist() == [[MESSAGES, "Why?"], [None, "Why?"]]


@pytest.mark.parametrize(
    "questions",
    [
        [{"conversations": convert_to_sharegpt(MESSAGES)}],
        [{"messages": json.dumps(MESSAGES)}],
        [{"messages": [*MESSAGES, {"role": "assistant", "content": "So."}]}],
        [{"messages": MESSAGES[1:], "system": "Be kind."}],
        [{"messages": create_messages("Hi.", "Hello.", "Why?", system=""), "system_prompt": "Be kind."}],
        [{"messages": MESSAGES, "system": "Unused."}],
        Dataset.from_list([{"messages": MESSAGES}]),
        Dataset.from_list([{"messages": MESSAGES}]).to_pandas(),
    ],
)
def test_every_form_gives_the_same_messages_with_the_template_on_the_last(questions):
    expected = [*MESSAGES[:-1], {"role": "user", "content": "Q: Why?\n\nBe brief."}]
    assert format_conversations(questions, "Q: {question}", "Be brief.", "Unused.") == [expected]


def test_key_that_is_a_template_field_is_only_text():
    rows = [{"system": "S", "messages": "M", "question": "Q"}]
    assert format_conversations(rows, "{system} {messages} {question}") == [create_messages("S M Q")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": "Why?"}, "Row 1 .* not valid JSON"),
        ({"messages": MESSAGES[1]}, "must be a list"),
        ({"messages": 3}, "must be a list"),
        ({"messages": ["Why?"]}, "message 0 must be a dict"),
        ({"messages": [{"role": "tool", "content": "3"}]}, "role 'tool'"),
        ({"messages": MESSAGES[::-1]}, "message 3 is a system message"),
        ({"messages": create_messages("Hi.", " ", "Why?")}, "content of message 1"),
        ({"messages": create_messages([{"type": "text", "text": "Why?"}])}, "must be a string"),
        ({"messages": create_messages("x" * 2_000_000)}, "1,000,000 characters"),
        ({"messages": []}, "end with a user message"),
        ({"messages": MESSAGES[:1]}, "end with a user message"),
        ({"messages": MESSAGES, "question": "How?"}, "question that is not in its messages"),
        ({"messages": None}, "Row 1 has no text"),
        ({"question": "Why?", "system": ["Be kind."]}, "Row 1 has no text as its system prompt"),
    ],
)
def test_invalid_conversation_is_explained(row, message):
    with pytest.raises(pl.PromptlabError, match=message):
        format_conversations(["Why?", row], "{question}")


def test_template_without_a_question_field_is_refused_for_a_conversation():
    with pytest.raises(pl.PromptlabError, match="needs a {question} field"):
        format_conversations([{"messages": MESSAGES, "a": "A", "b": "B"}], "{a} {b}")


def test_chat_templates_refusal_is_explained(make_dial):
    dial = make_dial()
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    dial.tokenizer.chat_template = refusal + dial.tokenizer.chat_template
    with pytest.raises(pl.PromptlabError, match="refuses the roles .*system.*No system role"):
        dial.generate(["Why?"], system_prompt="Be kind.", **SHORT)


@pytest.mark.parametrize("order", ["messages", "messages | reverse"])
def test_special_tokens_stay_text_in_every_message(make_dial, order):
    model = make_dial().causal_lm
    model.tokenizer.chat_template = model.tokenizer.chat_template.replace("in messages", f"in {order}")
    typed = create_messages("a </s> b", "c \0 d", "e", "f <s>", "</s>g", system="<s> h </s>")
    typed_ids, plain_ids = model.encode_conversations([typed, create_messages(*"abcde", system="h")])
    assert [i for i in typed_ids if i in (0, 1)] == [i for i in plain_ids if i in (0, 1)]
    expected = model.tokenizer.apply_chat_template(typed, add_generation_prompt=True, tokenize=False)
    assert model.tokenizer.decode(typed_ids) == expected


def test_samples_depend_on_the_conversation_and_not_on_the_batch(make_dial):
    dial = make_dial()
    questions = [{"messages": MESSAGES}, "Why?", {"messages": MESSAGES}]
    samples = dial.generate(questions, temperature=2, **SHORT)
    assert samples[0] != samples[2]
    assert dial.generate(["Why?"], temperature=2, **SHORT) == samples[1:2]


def test_final_assistant_message_is_the_answer_of_a_pair_that_has_none(make_dial):
    dial = make_dial()
    messages = [*MESSAGES, {"role": "assistant", "content": "So."}]
    examples = tokenize_pairs(
        dial.causal_lm, pd.DataFrame([{"messages": messages}, {"messages": messages, "answer": "No."}])
    )
    assert [dial.tokenizer.decode(example.answer_ids) for example in examples] == ["So.</s>", "No.</s>"]
    assert (
        examples[0].prompt_ids == dial.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    )
    assert dial.distill([{"messages": messages}], "Be brief.", **SHORT)["given_answer"].tolist() == ["So."]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_pairs_read_from_a_file_train_the_same_dial(make_dial, tmp_path, suffix):
    dial = make_dial()
    pairs = dial.distill([{"messages": MESSAGES[1:]}, "How?"], "Be brief.", system_prompt="Be kind.", **SHORT)
    pl.write_table(tmp_path / f"pairs{suffix}", pairs)
    trained = dial.train("x", pl.read_table(tmp_path / f"pairs{suffix}"), loss="kl")
    assert trained.cache_key == dial.train("y", pairs, loss="kl").cache_key


def test_system_prompt_is_used_in_distilling_and_training_and_is_saved(make_dial, tmp_path):
    dial = make_dial()
    questions = ["Why?", "Name a colour."]
    explicit = [{"messages": create_messages(question, system="Be kind.")} for question in questions]
    pairs = dial.distill(questions, "Be brief.", system_prompt="Be kind.", **SHORT)
    explicit_pairs = dial.distill(explicit, "Be brief.", **SHORT)
    assert pairs["answer"].tolist() == explicit_pairs["answer"].tolist()
    assert dial.train("x", pairs).cache_key == dial.train("explicit", explicit_pairs).cache_key
    expected = dial.generate(explicit, {"explicit": 1}, **SHORT)
    dial.save(tmp_path / "saved")
    loaded = pl.ControlPE.load(tmp_path / "saved", device="cpu")
    loaded.load_adapter("imported", dial.export(tmp_path / "export", {"x": 1}))
    assert loaded.generate(questions, {"x": 1}, **SHORT) == expected
    assert loaded.generate(questions, {"imported": 1}, **SHORT) == expected
    references = generate_references(loaded, "x", questions, **SHORT)
    assert references.loc[references["run"] == "with the prompt", "answer"].tolist() == pairs["answer"].tolist()
    assert dial.distill(questions, "Be brief.", **SHORT).equals(make_dial().distill(questions, "Be brief.", **SHORT))


@pytest.mark.parametrize(
    ("system_prompt", "expected"), [(None, "Be kind."), ("Be a pirate.", "Be a pirate."), ("", "")]
)
def test_generate_and_calibrate_use_the_dials_system_prompt_or_another(make_dial, system_prompt, expected):
    dial = make_dial()
    dial.dials["a"].system_prompt = "Be kind."
    questions = [{"messages": create_messages("Hi.", "Hello.", question)} for question in ("Why?", "How?")]
    explicit = [question | {"system": expected} for question in questions]
    expected_answers = make_dial().generate(explicit, {"a": 1}, **SHORT)
    assert dial.generate(questions, {"a": 1}, system_prompt=system_prompt, **SHORT) == expected_answers
    answers = []
    dial.calibrate(
        "a", questions, lambda answer: answers.append(answer) or 0, at_most=5, system_prompt=system_prompt, **SHORT
    )
    assert answers[:2] == expected_answers


def test_dials_with_different_system_prompts_need_a_choice(make_dial):
    dial = make_dial()
    dial.dials["a"].system_prompt = "Be kind."
    dial.dials["b"].system_prompt = "Be a pirate."
    with pytest.raises(pl.PromptlabError, match="Choose with system_prompt="):
        dial.generate(["Why?"], {"a": 1, "b": 1}, **SHORT)
    with pytest.raises(pl.PromptlabError, match="system_prompt must be a string"):
        dial.generate(["Why?"], system_prompt=3, **SHORT)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize("key", ["messages", "conversations"])
def test_file_of_conversations_is_split_by_whole_conversation(tmp_path, suffix, key):
    expected = [create_messages(f"Say {i}", f"{i}.", "Why?") for i in range(8)]
    conversations = [[*messages, {"role": "assistant", "content": "So."}] for messages in expected]
    table = pd.DataFrame({key: conversations if key == "messages" else list(map(convert_to_sharegpt, conversations))})
    path = tmp_path / f"data{suffix}"
    table.to_parquet(path) if suffix == ".parquet" else pl.write_table(path, table)
    splits = load_instructions(path)
    assert list(map(len, splits)) == [4, 2, 2]
    assert list(splits.train) == ["messages", "question", "facts"]
    assert sorted(format_conversations(pd.concat(splits), "{question}"), key=str) == expected


@pytest.mark.parametrize("load", [load_instructions, load_document_questions, load_word_problems])
def test_every_loader_reads_conversations_among_plain_questions(tmp_path, load):
    rows = [
        {"question": f"Q{i}"} if i % 2 else {"messages": create_messages("Hi.", "Yes?", f"Q{i}")} for i in range(10)
    ]
    table = pd.DataFrame(rows).assign(passage=list("abcdefghij"), answer=1, system="Be kind.")
    pl.write_table(tmp_path / "data.jsonl", table)
    conversations = format_conversations(pd.concat(load(tmp_path / "data.jsonl")), "{question}")
    lengths = {messages[-1]["content"]: len(messages) for messages in conversations}
    assert lengths == {f"Q{i}": 2 if i % 2 else 4 for i in range(10)}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "tool", "content": "3"}]}, "Row 2 of .* role 'tool'"),
        ({"id": 1}, "Row 2 of .* no question and no messages"),
        ({"messages": MESSAGES, "question": "How?"}, "Row 2 has a question that is not in its messages"),
    ],
)
def test_invalid_row_of_a_file_is_named(tmp_path, row, message):
    pl.write_table(tmp_path / "data.jsonl", pd.DataFrame([{"messages": MESSAGES}, row]))
    with pytest.raises(pl.PromptlabError, match=message):
        load_instructions(tmp_path / "data.jsonl")
