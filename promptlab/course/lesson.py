"""Helpers for the notebooks: tables of text, tables of confidence intervals, and expected warnings."""

import html
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType

import pandas as pd
from IPython.display import HTML, display

from promptlab.core.errors import PromptlabError
from promptlab.evaluation.intervals import Interval, summarize_groups


def render_html(table: pd.DataFrame, max_characters: int = 400) -> str:
    """Render a table whose cells are shown as text, never as HTML or mathematics.

    Args:
        table: The table. Its index is not shown.
        max_characters: Longer cells are truncated.
    """

    def render_cell(tag: str, value: object) -> str:
        text = f"{value:.4g}" if isinstance(value, float) else str(value)
        if len(text) > max_characters:
            text = text[:max_characters] + " …"
        text = html.escape(text).replace("$", "<span>$</span>")
        return f'<{tag} style="text-align:left;vertical-align:top;white-space:pre-line">{text}</{tag}>'

    head = "".join(render_cell("th", name) for name in table.columns)
    rows = ("".join(render_cell("td", value) for value in row) for row in table.itertuples(index=False))
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table class="tex2jax_ignore mathjax_ignore"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def show_table(table: pd.DataFrame, max_characters: int = 400) -> None:
    """Display a table in a notebook.

    Args:
        table: The table. Its index is shown if it has a name.
        max_characters: Longer cells are truncated.
    """
    display(HTML(render_html(table.reset_index() if any(table.index.names) else table, max_characters)))


def format_intervals(table: pd.DataFrame, by: str | list[str], formats: Mapping[str, str]) -> pd.DataFrame:
    """Return "mean (low to high)", with a 95% confidence interval, for each group and column.

    Args:
        table: One row for each example.
        by: The columns to group by.
        formats: The columns to summarize, each with its format specification, such as ".1%".
    """
    columns = {}
    for name, specification in formats.items():
        summary = summarize_groups(table, by, name)
        columns[name] = pd.Series([format(Interval(*row), specification) for row in summary.to_numpy()], summary.index)
    return pd.DataFrame(columns)


def import_peft() -> ModuleType:
    """Return peft, after checking that it can build a LoRA. It cannot beside some of Colab's preinstalled packages."""
    try:
        import peft
        from torch import nn

        peft.get_peft_model(nn.Sequential(nn.Linear(2, 2)), peft.LoraConfig(r=1, target_modules=["0"]))
    except ImportError as error:
        raise PromptlabError(
            f"peft conflicts with an installed package: {error}\npromptlab does not use that package. Remove it (on "
            "Colab usually `%pip uninstall -y torchao`), and restart the kernel."
        ) from error
    return peft


@contextmanager
def print_warnings() -> Iterator[None]:
    """Print the block's warnings as plain lines, where a warning is an outcome that the lesson expects."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        yield
    for warning in caught:
        print("Note:", warning.message)
