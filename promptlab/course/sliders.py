"""Sliders for the dials in a live notebook."""

from collections.abc import Mapping

import ipywidgets
import pandas as pd
from IPython.display import display

from promptlab.controlpe import ControlPE
from promptlab.core.errors import PromptlabError
from promptlab.core.progress import is_live_notebook
from promptlab.course.lesson import render_html


def show_sliders(
    dial: ControlPE,
    row: Mapping[str, str],
    ranges: Mapping[str, tuple[float, float]],
    *,
    max_new_tokens: int = 256,
    template: str | None = None,
) -> None:
    """Display a text box for each field, a slider for each dial, and the answer, regenerated on any change.

    Args:
        dial: The model and its dials.
        row: The initial text of each of the template's fields.
        ranges: The minimum and maximum strength, by the dial's name.
        max_new_tokens: The maximum length of an answer.
        template: The task's wording. The default is the dials' own.
    """
    if not is_live_notebook():  # GitHub cannot render a saved widget
        print("Run this notebook in JupyterLab or Colab to get live sliders here.")
        return
    style = {"layout": {"width": "90%"}, "continuous_update": False}
    text_boxes = {name: ipywidgets.Textarea(text, description=name, **style) for name, text in row.items()}
    sliders = {
        name: ipywidgets.FloatSlider(0.5, min=low, max=high, step=0.05, description=name, **style)
        for name, (low, high) in ranges.items()
    }
    output = ipywidgets.HTML()

    def update_answer(_: object = None) -> None:
        question = {name: box.value for name, box in text_boxes.items()}
        strengths = {name: slider.value for name, slider in sliders.items()}
        try:
            result = dial.sweep([question], strengths, max_new_tokens=max_new_tokens, template=template)
            output.value = render_html(result[["tokens", "answer"]], max_characters=10_000)
        except PromptlabError as error:
            output.value = render_html(pd.DataFrame({"problem": [str(error)]}))

    controls = [*text_boxes.values(), *sliders.values()]
    for control in controls:
        control.observe(update_answer, "value")
    update_answer()
    display(ipywidgets.VBox([*controls, output]))
