"""What the docs tell a reader to type."""

import os
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.results import CPU_SIZES
from benchmarks.table import format_table
from promptlab import cli
from promptlab.core.paths import COURSE
from promptlab.experiments.reproduce import find_study

PAGES = {path.name: path.read_text(encoding="utf-8") for path in [COURSE / "README.md", *COURSE.glob("docs/*.md")]}
ALL_TEXT = "\n".join(PAGES.values())


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def find_commands(page):
    """Return the shell commands of a page, except make's, which would install into the checkout."""
    lines = "".join(find_code_blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True) for line in lines if not line.startswith("make ")]


def test_every_target_module_study_and_link_that_is_named_exists():
    targets = re.findall(r"^([a-z-]+):", (COURSE / "Makefile").read_text(encoding="utf-8"), re.MULTILINE)
    assert {"run", "test"} <= set(re.findall(r"(?:`|\n)make ([a-z-]+)", ALL_TEXT)) <= set(targets)
    assert [name for name in re.findall(r"python -m ([\w.]+)", ALL_TEXT) if not find_spec(name)] == []
    for study in re.findall(r"`((?:controlpe|pcp|tuning|udg|prca)-[a-z0-9]+)`", ALL_TEXT):
        find_study(study)
    for page, text in PAGES.items():
        directory = COURSE if page == "README.md" else COURSE / "docs"
        links = re.findall(r"\]\((?!http)([^)#]+)", text)
        assert [link for link in links if not (directory / link).exists()] == []


def test_the_syllabus_has_the_minutes_of_each_notebooks_exercises():
    minutes = {
        path.name: sum(map(int, re.findall(r"\*\* \((\d+) minutes\)", path.read_text(encoding="utf-8"))))
        for path in COURSE.glob("notebooks/*.ipynb")
    }
    rows = re.findall(r"/(\d\w+\.ipynb)\) \|[^|]+\| (\d+) \|", PAGES["syllabus.md"])
    assert {name: int(count) for name, count in rows} == minutes
    assert f"{round(sum(minutes.values()) / 30) / 2:g} hours of exercises" in PAGES["syllabus.md"]


def test_the_commands_inside_sentences_parse():
    commands = re.findall(r"`promptlab (\w+ [^`]+)`", ALL_TEXT)
    assert [cli.build_parser().parse_args(shlex.split(words)).command for words in commands]


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(page for page in PAGES if find_code_blocks(page, "python")))
def test_the_python_runs(page, tmp_path):
    subprocess.run([sys.executable, "-c", "\n".join(find_code_blocks(page, "python"))], cwd=tmp_path, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(filter(find_commands, PAGES)))
def test_the_commands_run_at_the_smoke_profile(page, tmp_path):
    (tmp_path / "notebooks").symlink_to(COURSE / "notebooks")
    (tmp_path / "mine.csv").write_text("Question\n" + "".join(f"Is {i} odd?\n" for i in range(12)), encoding="utf-8")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for words in find_commands(page):
        words = ["smoke" if word == "cpu" else word for word in words]
        words += ["--profile", "smoke"] * (words[1] in ("run", "reproduce"))
        subprocess.run(words, cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)


@pytest.mark.parametrize("sizes", [CPU_SIZES, ["gpu"]])
def test_the_speed_table_is_that_of_the_recorded_rows(sizes):
    assert format_table(COURSE / "data" / "benchmarks", sizes) in PAGES["speed.md"]
