import json

import matplotlib as mpl
import pandas as pd
import pytest

import promptlab as pl
from promptlab.course import parse_numbers, plots
from promptlab.evaluation.intervals import Interval


@pytest.mark.parametrize("value", ["[0, 0.5]", "0.5,0", "[0, .5]", (0.5, 0, 0)])
def test_a_list_may_arrive_as_a_string(value):
    assert parse_numbers("lambdas", value) == [0, 0.5]


@pytest.mark.parametrize("value", ["0 to 1", "[]", [float("nan")]])
def test_a_bad_list_is_refused(value):
    with pytest.raises(pl.PromptlabError, match="lambdas"):
        parse_numbers("lambdas", value)


def test_results_record_metrics_and_provenance(tmp_path, tiny):
    run = pl.Run("demo", "smoke", "bundled", 3, tmp_path, prompt="東京")
    pl.ControlPE(tiny())
    run.record_data(test=pd.DataFrame({"question": ["a"]}))
    run.record_metrics(
        length=Interval(1.5, float("nan"), 2.0), table=pd.DataFrame({"x": [1]}, pd.Index([0.5], name="s"))
    )
    with mpl.rc_context():
        plots.use_style()
        figure, ax = plots.create_figure()
        plots.set_labels(ax, r"A prompt with $\broken{ mathematics$")
        run.save_figure("plot", figure)
    run.finish("done")
    results = json.loads((tmp_path / "demo/results.json").read_bytes())
    assert results["figures"] == {"length": {"mean": 1.5, "low": None, "high": 2}, "table": [{"s": 0.5, "x": 1}]}
    assert (results["seed"], results["settings"], results["profile"]["name"]) == (3, {"prompt": "東京"}, "smoke")
    assert all([results["models"][tiny()], results["data_fingerprints"]["test"], results["versions"]["torch"]])
    assert (tmp_path / "demo/plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "methods"),
    [
        ("00_start_here", ["controlpe"]),
        ("03_controlpe_sweep", ["controlpe"]),
        ("07_pcp_tuning", ["pcp"]),
        ("09_prompt_tuning", ["tuning"]),
        ("10_udg", ["udg"]),
        ("12_prca_reward", ["prca"]),
        ("13_your_own_data", ["pcp", "tuning", "udg"]),
        ("my_pcp_notes", ["controlpe", "pcp", "tuning", "udg", "prca"]),
    ],
)
def test_results_record_the_settings_of_the_notebooks_own_methods(name, methods, tmp_path):
    run = pl.Run(name, "cpu", "bundled", 0, tmp_path)
    run.finish("done")
    settings = json.loads((tmp_path / name / "results.json").read_bytes())["profile"]
    assert list(settings) == ["name", *methods]
    assert settings[methods[0]]["n_test"] == getattr(run.profile, methods[0]).n_test


def test_a_notebook_added_to_the_course_records_every_methods_settings(tmp_path, monkeypatch):
    monkeypatch.setattr("promptlab.course.runs.find_notebooks", lambda: [tmp_path / "14_new_method.ipynb"])
    pl.Run("14_new_method", "smoke", "bundled", 0, tmp_path).finish("done")
    settings = json.loads((tmp_path / "14_new_method/results.json").read_bytes())["profile"]
    assert list(settings) == ["name", "controlpe", "pcp", "tuning", "udg", "prca"]


def test_output_never_overwrites_an_input(tmp_path, capsys):
    run = pl.Run("demo", "smoke", "bundled", 0, tmp_path)
    path = tmp_path / "demo/labelled.jsonl"
    for _ in range(2):  # an earlier output that was not read is replaced
        run.save_table("labelled", pd.DataFrame({"text": [f"text {i}" for i in range(20)], "label": ["a", "b"] * 10}))
    assert [file.name for file in path.parent.glob("labelled*")] == ["labelled.jsonl"]
    content = path.read_bytes()
    pl.load_task(path, 2)
    run.save_table("labelled", pd.DataFrame({"text": ["guess"]}))
    assert path.read_bytes() == content
    assert list(pl.read_table(path.with_name("labelled-2.jsonl"))["text"]) == ["guess"]
    assert "labelled-2.jsonl" in capsys.readouterr().out


def test_a_misspelt_profile_is_refused(tmp_path):
    with pytest.raises(pl.PromptlabError, match="Did you mean 'smoke'"):
        pl.Run("demo", "smok", "bundled", 0, tmp_path)


def test_a_later_run_replaces_its_own_output_but_not_an_edited_one(tmp_path):
    def write_output(text):
        run = pl.Run("mine", "smoke", "bundled", 0, tmp_path)
        path = run.get_output_path("labelled.csv")
        pl.write_table(path, pd.DataFrame({"text": [text]}))
        run.finish("Done.")
        return path

    path = write_output("first")
    assert write_output("second") == path
    path.write_text("text\ncorrected\n", encoding="utf-8")
    assert [write_output(text).name for text in ("third", "fourth")] == ["labelled-2.csv"] * 2
    assert path.read_text(encoding="utf-8") == "text\ncorrected\n"
