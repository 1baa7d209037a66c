"""The task and label descriptions that tell a generator what to write, for the built-in tasks and for a user's."""

from collections.abc import Iterable, Mapping
from typing import TypedDict

from promptlab.core.errors import PromptlabError
from promptlab.data.validation import Label, get_label_words, is_numeric_label, parse_mapping

REVIEWS: dict[Label, str] = {"negative": "A bad review:", "positive": "A good review:"}
CRITICS: dict[Label, str] = {
    "negative": "A critic who hated the film wrote:",
    "positive": "A critic who loved the film wrote:",
}
QUESTIONS: dict[Label, str] = {
    "abbreviation": "A question about what an abbreviation stands for:",
    "description": "A question that asks for a definition or a reason:",
    "entity": "A question whose answer is the name of a thing:",
    "human": "A question whose answer is a person:",
    "location": "A question whose answer is a place:",
    "number": "A question whose answer is a number or a date:",
}
BUILT_IN: dict[str, tuple[str, dict[Label, str]]] = {
    **dict.fromkeys(["sst2", "mr"], ("Movie reviews.", CRITICS)),
    **dict.fromkeys(["cr", "bundled"], ("Customer reviews.", REVIEWS)),
    "subj": ("Sentences about films.", {"objective": "From a plot summary:", "subjective": "A critic's opinion:"}),
    "trec": ("Quiz questions.", QUESTIONS),
    "banking77": ("Messages from customers to their bank.", {}),
}


class Descriptions(TypedDict):
    """The two arguments of UDG that describe a task.

    Args:
        task: What the texts are.
        labels: The description of each label.
    """

    task: str
    labels: dict[Label, str]


def get_descriptions(
    data: str,
    classes: Iterable[Label],
    about: str = "",
    descriptions: str = "",
    label_words: Mapping[Label, str] | None = None,
) -> Descriptions:
    """Return UDG's `task` and `labels`: the user's, or else the built-in ones, or else ones made from the label words.

    Args:
        data: The task's name or file.
        classes: Its labels, which may repeat.
        about: The user's description of the task.
        descriptions: The user's description of each label, as in "neg=A bad review:, pos=A good review:".
        label_words: The user's word for each label. The default is the label itself.
    """
    classes = sorted(set(classes))
    task, labels = BUILT_IN.get(data, ("Short texts.", {}))
    given = parse_mapping("descriptions", descriptions, "negative=A bad review:, positive=A good review:")
    if given and set(given) != set(classes):
        raise PromptlabError(f"descriptions needs one for each of {classes}, and has {list(given)}.")
    labels = given or labels
    if not labels:
        if not label_words and any(map(is_numeric_label, classes)):
            raise PromptlabError("Numeric labels need descriptions, as in '0=A bad review:, 1=A good review:'.")
        words = get_label_words(classes, label_words)
        labels = {label: f'A text of the kind "{word}":' for label, word in words.items()}
    return {"task": about or task, "labels": labels}
