"""Build the docs and the notebooks, as they are stored, into a static site: python scripts/build_site.py [DIR]"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from sphinx.cmd.build import build_main

from promptlab.core.paths import COURSE
from promptlab.data.tables import read_rows

TEMPLATE_DIRECTORY = COURSE / "scripts" / "site"
PAGES = [
    "docs/*.md",
    "docs/*.png",
    "notebooks/[0-9]*.ipynb",
    "notebooks/assignments/*.ipynb",
    "data/README.md",
    "CHANGELOG.md",
]
SOURCES = "promptlab/**/*.py"  # those that a page links to become downloads
CONTENTS = {
    "The course": ["slider", "notebooks/*"],
    "Assignments": ["notebooks/assignments/*"],
    "Docs": ["docs/*", "data/README", "CHANGELOG", "reference"],
}


def build_sweep_script() -> str:
    """Return a script that defines notebook 03's recorded answers: by question, then by strength."""
    sweep: dict[str, list] = {}
    for row in read_rows(COURSE / "docs" / "brevity.jsonl"):
        sweep.setdefault(row["question"], []).append({name: row[name] for name in ("short", "tokens", "answer")})
    return f"const SWEEP = {json.dumps(list(sweep.items()))};\n"


with tempfile.TemporaryDirectory() as directory:
    source = Path(directory, "source")
    html = Path(directory, "html")  # myst-nb leaves scratch files beside the output
    shutil.copytree(TEMPLATE_DIRECTORY, source)
    for page in (page for pattern in [*PAGES, SOURCES] for page in COURSE.glob(pattern)):
        copy = source / page.relative_to(COURSE)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(page, copy)
    trees = [
        "\n".join(["```{toctree}", ":hidden:", ":glob:", f":caption: {caption}", "", *names, "```"])
        for caption, names in CONTENTS.items()
    ]
    readme = (COURSE / "README.md").read_text(encoding="utf-8")
    (source / "index.md").write_text("\n\n".join([readme, *trees]), encoding="utf-8")
    (source / "static" / "sweep.js").write_text(build_sweep_script(), encoding="utf-8")
    status = build_main(["--quiet", "--fail-on-warning", "-d", str(source / ".doctrees"), str(source), str(html)])
    shutil.copytree(html, sys.argv[1] if sys.argv[1:] else "site", dirs_exist_ok=True)
    sys.exit(status)
