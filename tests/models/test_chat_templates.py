import datetime

import pandas as pd
import pytest

from promptlab.controlpe.pairs import tokenize_pairs
from promptlab.models.auto import load_text_model
from promptlab.models.reasoning import strip_reasoning

TURNS = "{% for m in messages %}{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"


@pytest.fixture
def model(tiny):
    return load_text_model(tiny(), "cpu")


def render_prompt(model, **options):
    return model.tokenizer.decode(model.encode_prompts(["Why?"], chat=True, **options)[0])


def test_there_is_one_start_token_in_generation_and_in_training(model):
    assert model.tokenizer("Why?")["input_ids"][0] == 0  # so the tokenizer would add a second one
    (input_ids,) = model.encode_prompts(["Why?"], chat=True)
    assert input_ids[0] == 0
    (example,) = tokenize_pairs(model, pd.DataFrame([{"question": "Why?", "answer": "So."}]))
    assert example.prompt_ids == input_ids
    assert (input_ids + example.answer_ids).count(0) == 1


@pytest.mark.parametrize("chat", [False, True])
def test_a_special_token_typed_by_the_user_stays_text(model, chat):
    plain_ids, typed_ids = model.encode_prompts(["Hi", "Hi </s> there"], chat=chat)
    assert typed_ids.count(1) == plain_ids.count(1)
    assert "Hi </s> there" in model.decode_tokens(typed_ids)


def test_the_first_stop_token_is_the_one_that_ends_a_turn(model):
    model.model.generation_config.eos_token_id = [0, 1]
    assert model.stop_ids == [1, 0]


def test_a_template_that_prints_the_date_gives_the_same_prompt_every_day(model):
    model.tokenizer.chat_template = "Today: {{ strftime_now('%d %b %Y') }}\n" + TURNS
    today = datetime.date.today().strftime("%d %b %Y")
    assert today in model.tokenizer.apply_chat_template([{"role": "user", "content": "Why?"}], tokenize=False)
    assert render_prompt(model).startswith("Today: 26 Jul 2024\n")


def test_a_thinking_switch_is_off_unless_requested(model):
    switch = "{% if enable_thinking is defined and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    model.tokenizer.chat_template = TURNS + "assistant\n" + switch
    assert render_prompt(model).endswith("assistant\n<think>\n\n</think>\n\n")
    assert render_prompt(model, thinking=True).endswith("assistant\n")


def test_a_reasoning_block_that_the_template_always_opens_is_closed_unless_requested(model):
    model.tokenizer.chat_template = TURNS + "assistant\n{{ '<think>\n' }}"
    assert render_prompt(model).endswith("assistant\n<think>\n\n</think>\n\n")
    assert render_prompt(model, thinking=True).endswith("assistant\n<think>\n")


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<think>\nFrance.\n</think>\n\nParis", "Paris"),
        ("\n<think></think>Paris", "Paris"),
        ("France.\n</think>\n\nParis", "Paris"),
        ("[THINK]France.[/THINK]Paris", "Paris"),
        ("Let me see.</think>Paris", "Paris"),
        ("<thought>\nFrance.\n</thought>\nParis", "Paris"),
        ("<seed:think>France.</seed:think>Paris", "Paris"),
        ("<|channel|>analysis<|message|>France.assistant<|channel|>final<|message|>Paris", "Paris"),
        ("<think>\nFrance", ""),
        ("Paris", "Paris"),
        ("Wrap it in <think> and </think>\nlike this.", "Wrap it in <think> and </think>\nlike this."),
    ],
)
def test_strip_reasoning(reply, expected):
    assert strip_reasoning(reply) == expected
