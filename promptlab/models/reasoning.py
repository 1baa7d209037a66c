"""The reasoning block that a thinking model writes before its answer."""

# What opens a block, and what closes it. The last pair is gpt-oss's, which names a channel for each message.
REASONING_TAGS = {f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "seed:think")} | {
    "[THINK]": "[/THINK]",
    "<|channel>": "<channel|>",
    "<|channel|>": "<|channel|>final<|message|>",
}


def strip_reasoning(text: str) -> str:
    """Return a reply without its reasoning block. A block that never closes leaves no answer.

    Args:
        text: The reply. Its opening tag is missing if the chat template wrote it.
    """
    for start_tag, end_tag in REASONING_TAGS.items():
        reasoning, found, answer = text.partition(end_tag)
        if text.lstrip().startswith(start_tag) or (found and start_tag not in reasoning):
            return answer.lstrip()
    return text


def find_open_tag(text: str) -> str:
    """Return the opening tag that the text ends with, or "".

    Args:
        text: A rendered chat prompt.
    """
    return next((tag for tag in REASONING_TAGS if text.rstrip().endswith(tag)), "")
