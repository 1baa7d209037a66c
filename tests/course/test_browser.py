"""The static site and the live slider, in headless Chromium."""

import os
import shutil
import subprocess
import sys

import nbformat
import pytest

from promptlab.core.paths import COURSE
from promptlab.course.notebooks import find_notebooks
from promptlab.data.tables import read_rows

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="no Chromium on the PATH")]


@pytest.fixture(scope="module")
def page():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"]).new_page()
        page.set_default_timeout(180_000)
        yield page


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, COURSE / "scripts/build_site.py", directory], check=True)
    return directory.as_uri()


@pytest.mark.parametrize("path", find_notebooks(), ids=lambda path: path.stem)
def test_equations_and_figures_render(page, site, path):
    cells = nbformat.read(path, 4).cells
    equations = sum(cell.source.count("$$") for cell in cells if cell.cell_type == "markdown") // 2
    image_count = sum("image/png" in output.get("data", {}) for cell in cells for output in cell.get("outputs", []))
    page.goto(f"{site}/notebooks/{path.stem}.html")
    count_rendered = "all => all.filter(one => one.naturalWidth ?? one.getBoundingClientRect().height).length"
    assert page.locator(".equation math").evaluate_all(count_rendered) == equations
    assert page.locator(".cell_output img").evaluate_all(count_rendered) == image_count
    assert "\\" not in "".join(page.locator("math").all_text_contents())  # a command that was not understood


def test_the_recorded_slider_shows_the_recorded_answers(page, site):
    rows = read_rows(COURSE / "docs/brevity.jsonl")
    last = [row for row in rows if row["question"] == rows[1]["question"]][-1]
    page.goto(f"{site}/slider.html")
    assert page.text_content("#answer") == rows[0]["answer"]
    page.select_option("#question", label=last["question"])
    page.press("#strength", "End")
    assert page.text_content("#answer") == last["answer"]


def test_search_finds_a_chapter(page, site):
    page.goto(f"{site}/search.html?q=annealing")
    assert "UDG" in page.locator("#search-results a[href*='10_udg']").first.text_content()


def test_the_live_slider_in_jupyterlab_changes_the_answer(page, make_dial, serve, tmp_path):
    make_dial().save(tmp_path / "dial")
    code = """import promptlab as pl
from promptlab.course import show_sliders
show_sliders(pl.ControlPE.load("dial"), {"question": "Why?"}, {"b": (0, 2)}, max_new_tokens=12)"""
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)], metadata=kernel), tmp_path / "a.ipynb"
    )
    token = os.urandom(16).hex()
    options = ["--ip=127.0.0.1", "--no-browser", "--allow-root", "--LabApp.news_url=None"]
    options += [
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    variables = {"JUPYTER_TOKEN": token, "JUPYTER_CONFIG_DIR": str(tmp_path / "config")}
    lab = serve([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=os.environ | variables)
    page.goto(f"{lab}/lab/tree/a.ipynb?token={token}")
    page.get_by_text("| Idle").wait_for()
    page.click(".jp-Notebook .cm-content")
    page.keyboard.press("Shift+Enter")
    answer = ".widget-html td:nth-child(2)"
    before = page.text_content(answer)
    page.locator(".noUi-handle").drag_to(page.locator(".widget-readout"))
    page.wait_for_function("([at, before]) => document.querySelector(at).textContent != before", arg=[answer, before])
    assert page.text_content(".widget-readout") == "2.00"
