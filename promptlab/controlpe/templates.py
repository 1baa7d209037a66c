"""Templates: from a question, the task's wording and an optional prompt to the messages that the model reads."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import pandas as pd

from promptlab.controlpe.conversations import Conversation, expand_conversations, is_empty
from promptlab.core.errors import MAX_CHARACTERS, PromptlabError

PLAIN_TEMPLATE = "{question}"
FIELD = re.compile(r"\{(\w*)\}")
RESULT_COLUMNS = ("row", "answer", "tokens", "finished", "template", "prompt", "default_system_prompt")
SYSTEM_KEYS = ("system", "system_prompt")

Questions: TypeAlias = pd.DataFrame | Iterable[str] | Iterable[Mapping[str, Any]]


def validate_template(template: str) -> str:
    """Return the template. If it has only one field, that field is renamed to {question}.

    Args:
        template: A text with fields in braces.
    """
    names = get_fields(template) if isinstance(template, str) else []
    if not names:
        raise PromptlabError(f"The template {template!r} has no field for the question. Add {{question}}.")
    if len(names) == 1:
        return template.replace("{" + names[0] + "}", PLAIN_TEMPLATE)
    for name in names:
        if name in RESULT_COLUMNS:
            raise PromptlabError(f"A template's field cannot be called {{{name}}}. Rename it.")
    return template


def get_fields(template: str) -> list[str]:
    """Return the names of the template's fields, in order and without {prompt}.

    Args:
        template: A text with fields in braces.
    """
    return [name for name in dict.fromkeys(FIELD.findall(template)) if name != "prompt"]


def convert_to_table(questions: Questions) -> pd.DataFrame:
    """Return a DataFrame with one row for each question, indexed from 0.

    Args:
        questions: Strings, dicts, a DataFrame or a `datasets.Dataset`.
    """
    if isinstance(questions, pd.DataFrame):
        return questions.reset_index(drop=True)
    if isinstance(questions, str | Mapping) or not isinstance(questions, Iterable):
        raise PromptlabError("Give a list of questions, even for one: ['Why is the sky blue?'].")
    rows = [row if isinstance(row, Mapping) else {"question": row} for row in questions]
    return pd.DataFrame(rows, columns=None if rows else ["question"])


def format_messages(questions: Questions, template: str, prompt: str = "") -> list[str]:
    """Return the last user message for each question.

    Args:
        questions: Strings, conversations, or rows with a column for each of the template's fields.
        template: The task's wording.
        prompt: An instruction, inserted at {prompt} or else appended.
    """
    table = questions if isinstance(questions, pd.DataFrame) else convert_to_table(questions)
    template = validate_template(template)
    if table.empty:
        return []
    names = get_fields(template)
    table = expand_conversations(table, names)
    for name in names:
        if name not in table:
            raise PromptlabError(
                f"The template needs {name!r}, but the questions have only {list(table.columns)}. "
                f"Give each as a dict with the keys {names}. A conversation is {{'messages': [...]}}."
            )
    if not prompt:  # remove the field, and the whitespace that separates it
        template = re.sub(r"^\{prompt\}\s*|\s*\{prompt\}", "", template)
    elif "{prompt}" not in template:
        template += "\n\n{prompt}"
    messages = []
    for index, row in zip(table.index, table[names].to_dict("records")):
        for name, value in row.items():
            _check_text(value, name, index)
        messages.append(_fill_fields(template, {**row, "prompt": prompt}))
    return messages


def format_conversations(
    questions: Questions, template: str, prompt: str = "", system_prompt: str = ""
) -> list[Conversation]:
    """Return each question's system message, its earlier turns, and the user message of `format_messages`.

    Args:
        questions: As for `format_messages`. A row's `system` or `system_prompt` is its system message.
        template: The task's wording. A key that it has as a field is only text for that field.
        prompt: An instruction, inserted at {prompt} or else appended.
        system_prompt: The system message of the questions that have none of their own.
    """
    if not isinstance(system_prompt, str) or len(system_prompt) > MAX_CHARACTERS:
        raise PromptlabError(f"system_prompt must be a string of at most {MAX_CHARACTERS:,} characters.")
    table = questions if isinstance(questions, pd.DataFrame) else convert_to_table(questions)
    names = get_fields(validate_template(template))
    table = expand_conversations(table, names)
    conversations = []
    for index, row, text in zip(table.index, table.to_dict("records"), format_messages(table, template, prompt)):
        chat = {key: value for key, value in row.items() if key not in names}
        if chat.get("messages") and "question" not in names:
            raise PromptlabError(f"Row {index} is a conversation, so the template needs a {{question}} field.")
        messages = [*(chat.get("messages") or [])[:-1], {"role": "user", "content": text}]
        system_texts = [value for value in (*map(chat.get, SYSTEM_KEYS), system_prompt) if not is_empty(value)]
        if system_texts and messages[0]["role"] != "system":
            _check_text(system_texts[0], "system prompt", index)
            messages.insert(0, {"role": "system", "content": system_texts[0]})
        conversations.append(messages)
    return conversations


def _check_text(value: object, name: str, index: int) -> None:
    if not isinstance(value, str) or not value.strip():
        raise PromptlabError(f"Row {index} has no text as its {name} (found {value!r}). Fill it in or drop it.")
    if len(value) > MAX_CHARACTERS:
        raise PromptlabError(f"Row {index}'s {name} is over {MAX_CHARACTERS:,} characters. Shorten it.")


def _fill_fields(template: str, values: Mapping[str, str]) -> str:
    """Substitute in one pass, so that braces in the values are not read as fields."""
    return FIELD.sub(lambda match: values[match[1]], template)
