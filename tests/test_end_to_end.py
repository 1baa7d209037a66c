"""The slow checks: an installed wheel, and plain papermill."""

import json
import os
import subprocess
import sys

import pytest

from promptlab.core.paths import COURSE

pytestmark = pytest.mark.slow


def test_a_wheel_runs_away_from_the_checkout(tmp_path):
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, COURSE], check=True)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
    course_directory = subprocess.check_output(
        [sys.executable, "-c", "import promptlab.core.paths as p; print(p.COURSE)"], **options
    )
    assert course_directory.startswith(str(site))
    assert "Distilled 8" in subprocess.check_output(
        [site / "bin/promptlab", "run", "01", "--profile", "smoke"], **options
    )


@pytest.mark.skipif(not (COURSE / ".git").exists(), reason="not a git checkout")
def test_an_install_from_a_git_url_has_the_notebooks_and_the_bundled_data(tmp_path):
    site = tmp_path / "site"
    url = f"git+{COURSE.as_uri()}"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, url], check=True)
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([site / "bin/promptlab", "init", "mine"], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "mine/00_start_here.ipynb").is_file()
    assert (site / "promptlab/_course/data/reviews.jsonl").is_file()


def test_plain_papermill_with_a_list_and_a_readers_own_dial(tmp_path):
    (tmp_path / "mine.csv").write_text(
        "Question\n" + "".join(f"What is {i}, doubled?\n" for i in range(12)), encoding="utf-8"
    )
    values = {
        "profile": "smoke",
        "lambdas": "[0, 0.5]",
        "data": "mine.csv",
        "prompt": "Cost it in $ or $$.",
        "template": "Q: {text}",
    }
    parameters = [part for name, value in values.items() for part in ("-p", name, value)]
    notebook = COURSE / "notebooks/03_controlpe_sweep.ipynb"
    subprocess.run([sys.executable, "-m", "papermill", notebook, "out.ipynb", *parameters], cwd=tmp_path, check=True)
    results = json.loads((tmp_path / "runs/03_controlpe_sweep/results.json").read_bytes())
    assert [row["short"] for row in results["figures"]["lengths"]] == [0, 0.5]
