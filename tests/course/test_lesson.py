import pandas as pd
import pytest

import promptlab as pl
from promptlab.course.lesson import format_intervals, import_peft, render_html


def test_cells_are_escaped():
    page = render_html(pd.DataFrame({"<b>": ["<script>alert(1)</script> $5 or $6"]}))
    assert "<script>" not in page
    assert "<b>" not in page
    assert "$5 or $6" not in page


def test_intervals_are_formatted_by_group():
    table = pd.DataFrame({"group": ["a", "a", "b", "b"], "tokens": [2.5, 2.5, 4.5, 4.5]})
    expected = {"a": "2.5 (2.5 to 2.5)", "b": "4.5 (4.5 to 4.5)"}
    assert format_intervals(table, "group", {"tokens": ".1f"})["tokens"].to_dict() == expected


def test_old_torchao_is_named_with_the_remedy(monkeypatch):
    """Some releases of peft raise this beside the torchao that Colab preinstalls."""

    def raise_import_error(*_):
        raise ImportError("Found an incompatible version of torchao. Found version 0.10.0")

    assert import_peft().__name__ == "peft"
    monkeypatch.setattr("peft.get_peft_model", raise_import_error)
    with pytest.raises(pl.PromptlabError, match=r"(?s)version 0\.10\.0.*pip uninstall -y torchao"):
        import_peft()
