"""LM-BFF's prompts for the ten tasks, and the accuracies that it reports with them (Gao et al. 2021)."""

from typing import NamedTuple

from promptlab.data.validation import Label, parse_mapping


class Prompt(NamedTuple):
    """A task's templates and verbalizer. The classifier selects any that is None.

    Args:
        manual: The template that a person wrote.
        generated: The best that LM-BFF's T5 search found for seed 42: PCP's "well-designed prompt".
        label_words: The word of each label.
    """

    manual: str | None
    generated: str | None
    label_words: dict[Label, str] | None


SENTIMENT: dict[Label, str] = {"negative": "terrible", "positive": "great"}
INFERENCE: dict[Label, str] = {"entailment": "Yes", "neutral": "Maybe", "contradiction": "No"}
IT_WAS = "{text} It was [MASK]."
YES_NO = "{a}? [MASK], {b}"
QUESTION_TYPES: dict[Label, str] = {"abbreviation": "Expression"}
QUESTION_TYPES |= {word.lower(): word for word in ("Description", "Entity", "Human", "Location", "Number")}

PROMPTS = {
    "sst2": Prompt(IT_WAS, "{text} A [MASK] one.", SENTIMENT),
    "mr": Prompt(IT_WAS, "It was [MASK]! {text}", SENTIMENT),
    "cr": Prompt(IT_WAS, "{text} It's [MASK]!", SENTIMENT),
    "mpqa": Prompt(IT_WAS, "{text} is [MASK].", SENTIMENT),
    "subj": Prompt("{text} This is [MASK].", "{text} It's all [MASK].", {w: w for w in ("subjective", "objective")}),
    "trec": Prompt("[MASK]: {text}", "Q: [MASK]: {text}", QUESTION_TYPES),
    "mnli": Prompt(YES_NO, "{a}. [MASK], you are right, {b}", INFERENCE),
    "snli": Prompt(YES_NO, "{a}. [MASK], no, {b}", INFERENCE),
    "qnli": Prompt(YES_NO, "{a}? [MASK]. Yes, {b}", {"entailment": "Yes", "not entailment": "No"}),
    "mrpc": Prompt("{a} [MASK], {b}", "{a}. [MASK]! {b}", {"paraphrase": "Yes", "different": "No"}),
}

# RoBERTa-large, 16 examples a class, in the order of the tasks above. MRPC's score is F1.
SCORES = {
    method: dict(zip(PROMPTS, scores))
    for method, scores in {
        "zero-shot": (83.6, 80.8, 79.5, 67.6, 51.4, 32.0, 50.8, 49.5, 50.8, 61.9),
        "in context": (84.8, 80.5, 87.4, 63.8, 53.6, 26.2, 52.0, 47.1, 53.8, 45.7),
        "fine-tuning": (81.4, 76.9, 75.8, 72.0, 90.8, 88.8, 45.8, 48.4, 60.2, 76.6),
        "manual prompt": (92.7, 87.0, 90.3, 84.7, 91.2, 84.8, 68.3, 77.2, 64.5, 74.5),
        "LM-BFF": (93.0, 87.7, 91.0, 86.5, 91.4, 89.4, 70.0, 77.5, 68.5, 78.1),
        "fine-tuning, full data": (95.0, 90.8, 89.4, 87.8, 97.0, 97.4, 89.8, 92.6, 93.3, 91.4),
    }.items()
}


def get_prompt(data: str, template: str = "", label_words: str = "") -> Prompt:
    """Return a task's published prompt, with the parts that the user gave in their place.

    Args:
        data: A task's name, or a file, which has no published prompt.
        template: A template, or "" for the published ones.
        label_words: A string such as "negative=terrible, positive=great", or "" for the published words.
    """
    published = PROMPTS.get("sst2" if data == "bundled" else data, Prompt(None, None, None))
    words = parse_mapping("label_words", label_words, "negative=terrible, positive=great")
    return Prompt(template or published.manual, template or published.generated, words or published.label_words)
