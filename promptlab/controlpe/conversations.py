"""Questions that are conversations, in the chat format of transformers or of ShareGPT."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd

from promptlab.core.errors import MAX_CHARACTERS, PromptlabError
from promptlab.data.columns import convert_to_text

CONVERSATION_KEYS = ("messages", "conversations")
ROLES = {"system": "system", "user": "user", "assistant": "assistant", "human": "user", "gpt": "assistant"}

Conversation = list[dict[str, str]]  # each message has a `role` and a `content`


def is_empty(cell: Any) -> bool:
    """Return True for a missing value or a blank string.

    Args:
        cell: Any cell of a table.
    """
    return not cell.strip() if isinstance(cell, str) else pd.isna(cell) is True


def parse_conversation(cell: Any) -> Conversation | None:
    """Return validated messages, or None for an empty cell. An invalid conversation raises ValueError.

    Args:
        cell: A list of {"role", "content"} or of ShareGPT's {"from", "value"}, or that list as JSON.
    """
    if is_empty(cell):
        return None
    try:
        items = json.loads(cell) if isinstance(cell, str) else cell
    except ValueError:
        raise ValueError("it is text that is not valid JSON") from None
    if isinstance(items, Mapping) or not pd.api.types.is_list_like(items):
        raise ValueError('it must be a list, such as [{"role": "user", "content": "Why?"}]')
    messages = []
    for index, item in enumerate(items):
        if not isinstance(item, Mapping):
            raise ValueError(f"message {index} must be a dict with `role` and `content`")
        name, content = (item.get(key) for key in (("from", "value") if item.get("from") else ("role", "content")))
        role = ROLES.get(str(name))
        if role is None:
            raise ValueError(f"message {index} has the role {name!r}, and not system, user or assistant")
        if role == "system" and index > 0:
            raise ValueError(f"message {index} is a system message, which must be the first")
        if role == "system" and is_empty(content):
            continue
        if not isinstance(content, str) or not content.strip() or len(content) > MAX_CHARACTERS:
            raise ValueError(f"the content of message {index} must be a string of 1 to {MAX_CHARACTERS:,} characters")
        messages.append({"role": role, "content": content})
    roles = [message["role"] for message in messages]
    if roles[-1:] != ["user"] and roles[-2:] != ["user", "assistant"]:
        raise ValueError("it must end with a user message, or with one assistant message after it")
    return messages


def expand_conversations(table: pd.DataFrame, field_names: Collection[str] = ()) -> pd.DataFrame:
    """Return the table with each conversation as `messages` that end with a user message, which is the `question`.

    A final assistant message is removed, and becomes the `answer` of a row that has none.

    Args:
        table: Questions, any number of which are conversations.
        field_names: The template's fields. Those columns hold text, whatever their names.
    """
    keys = [key for key in CONVERSATION_KEYS if key in table and key not in field_names]
    if not keys:
        return table
    rows = table.to_dict("records")
    for index, row in zip(table.index, rows):
        try:
            messages = next(filter(None, (parse_conversation(row[key]) for key in keys)), None)
        except ValueError as error:
            raise PromptlabError(f"Row {index} has an invalid conversation: {error}.") from error
        row["messages"] = messages
        if messages is None:
            continue
        reply = messages.pop()["content"] if messages[-1]["role"] == "assistant" else None
        if reply and is_empty(row.get("answer")):
            row["answer"] = reply
        user_texts = [convert_to_text(message["content"]) for message in messages if message["role"] == "user"]
        if not is_empty(row.get("question")) and convert_to_text(str(row["question"])) not in user_texts:
            raise PromptlabError(f"Row {index} has a question that is not in its messages. Append it, or drop one.")
        row["question"] = messages[-1]["content"]
    return pd.DataFrame(rows, index=table.index) if rows else table
