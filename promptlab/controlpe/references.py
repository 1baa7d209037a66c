"""The three reference runs that a dial is compared with."""

from functools import partial

import pandas as pd

from promptlab.controlpe.dial import ControlPE
from promptlab.controlpe.templates import Questions, convert_to_table
from promptlab.core.errors import PromptlabError


def generate_references(
    dial: ControlPE,
    name: str,
    questions: Questions,
    *,
    max_new_tokens: int = 256,
    template: str | None = None,
    system_prompt: str | None = None,
) -> pd.DataFrame:
    """Return `sweep`'s table for three values of a `run` column: "plain", "with the prompt" and "full LoRA".

    Args:
        dial: The model and its dials.
        name: The dial to compare.
        questions: As for `ControlPE.sweep`.
        max_new_tokens: The maximum length of an answer.
        template: The task's wording. The default is the dial's own.
        system_prompt: The system message of the questions that have none. The default is the dial's own.
    """
    if name in dial.dials and not dial.dials[name].prompt:
        raise PromptlabError(f"The dial {name!r} has no prompt to compare with: an imported adapter does not keep it.")
    table = convert_to_table(questions)
    sweep = partial(dial.sweep, table, max_new_tokens=max_new_tokens, template=template, system_prompt=system_prompt)
    ends = sweep({name: [0, 1]})
    prompted = sweep({name: 0}, prompt=dial.dials[name].prompt)
    runs = {"plain": ends[ends[name] == 0], "with the prompt": prompted, "full LoRA": ends[ends[name] == 1]}
    return pd.concat([answers.assign(run=run) for run, answers in runs.items()], ignore_index=True)
