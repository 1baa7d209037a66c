"""Rules for the whole library: documented signatures, working exports, and no global side effects."""

import ast
import importlib
import json
import os
import re
import subprocess
import sys

import nbformat
import pytest

from promptlab.core.paths import PACKAGE

SOURCES = sorted(PACKAGE.rglob("*.py"))
PACKAGES = [".".join(path.parent.relative_to(PACKAGE.parent).parts) for path in SOURCES if path.name == "__init__.py"]
# Their keyword arguments are a mapping with names of the caller's choice, and not a set of options.
MAPPING_ARGUMENTS = {"check_counts", "set_default_environment", "Run", "record_data", "record_metrics"}


def find_public_definitions(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
            yield node
            if isinstance(node, ast.ClassDef):
                yield from find_public_definitions(node.body)


def get_parameters(node):
    """Return a function's parameters, or a class's constructor's or own fields, with ** before a catch-all."""
    if isinstance(node, ast.ClassDef):
        for child in node.body:
            if isinstance(child, ast.FunctionDef) and child.name == "__init__":
                return get_parameters(child)
        if not re.search("dataclass|NamedTuple", " ".join(map(ast.unparse, [*node.decorator_list, *node.bases]))):
            return []
        fields = [child for child in node.body if isinstance(child, ast.AnnAssign)]
        return [field.target.id for field in fields if not re.search("ClassVar|KW_ONLY|init=False", ast.unparse(field))]
    if any(ast.unparse(decorator).endswith(".setter") for decorator in node.decorator_list):
        return []
    arguments = [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs, *filter(None, [node.args.vararg])]
    names = [argument.arg for argument in arguments if argument.arg not in ("self", "cls")]
    return names + ([f"**{node.args.kwarg.arg}"] if node.args.kwarg else [])


def find_violations(source):
    violations = []
    for node in find_public_definitions(ast.parse(source).body):
        documented = re.findall(r"^    \*{0,2}(\w+):", (ast.get_docstring(node) or "").partition("Args:\n")[2], re.M)
        for name in get_parameters(node):
            if name.startswith("**") and node.name not in MAPPING_ARGUMENTS:
                violations.append(f"{node.name} takes {name}")
            elif name.lstrip("*") not in documented and not name.startswith("_"):
                violations.append(f"{node.name} does not document {name}")
    return violations


def test_violations_are_found():
    source = '''
class Model:
    """A model.

    Args:
        size: Its size.
    """

    def __init__(self, size, seed): ...
    def fit(self, **options): ...
'''
    assert find_violations(source) == ["Model does not document seed", "fit takes **options"]


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_public_parameters_are_explicit_and_documented(path):
    assert find_violations(path.read_bytes()) == []


@pytest.mark.parametrize("name", PACKAGES)
def test_every_export_can_be_imported(name):
    package = importlib.import_module(name)
    assert [export for export in getattr(package, "__all__", []) if not hasattr(package, export)] == []


# The dependencies are imported first, since what they set on import is not promptlab's doing.
SIDE_EFFECTS = """
import importlib, json, logging, os, pkgutil, sys
import bm25s, datasets, huggingface_hub, matplotlib.pyplot, nbconvert, openai, papermill, peft, sklearn, torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

def get_state():
    loggers = {"root": logging.root, **logging.root.manager.loggerDict}
    return {
        "environment": dict(os.environ),
        "levels": {name: logger.level for name, logger in loggers.items() if getattr(logger, "level", 0)},
        "progress bars": [
            transformers.logging.is_progress_bar_enabled(),
            datasets.is_progress_bar_enabled(),
            huggingface_hub.utils.are_progress_bars_disabled(),
        ],
        "matplotlib": repr(matplotlib.rcParams),
        "torch": [torch.is_grad_enabled(), torch.get_num_threads(), torch.get_float32_matmul_precision()],
    }

before = get_state()
import promptlab as pl
for module in pkgutil.walk_packages(pl.__path__, "promptlab."):
    importlib.import_module(module.name)
from promptlab.course.notebooks import execute_notebook
from pathlib import Path

causal, masked, seq2seq, out = sys.argv[1:]
run = pl.Run("demo", "smoke", "bundled", 0, out)
train = pl.load_task("bundled", 2).train
dial = pl.ControlPE(causal)
dial.train("short", dial.distill(["Why?", "How?"], "Be brief.", max_new_tokens=3), epochs=1)
pl.PCP(masked, steps=1).fit(train["text"], train["label"]).predict(["Good."])
pl.PromptTuning(seq2seq, steps=1).fit(train["text"], train["label"]).predict(["Good."])
pl.LocalGenerator(causal, max_new_tokens=2)(["Hello."])
pl.PRCA(seq2seq).compress(["Who?"], pl.BM25(["Ann is who came.", "Rain fell."]).search(["Who came?"], 1))
run.finish("done")
execute_notebook(Path(out, "empty.ipynb"), {"out": out})
Path(out, "states.json").write_text(json.dumps([before, get_state()]))
"""


def test_importing_and_calling_changes_no_global_state(tiny, tmp_path):
    cell = nbformat.v4.new_code_cell('out = ""', metadata={"tags": ["parameters"]})
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=[cell], metadata=kernel), tmp_path / "empty.ipynb")
    # A variable that this process has already set would hide the same change in the child.
    names = [name for name in os.environ if name in ("PATH", "HOME") or name.endswith("_NUM_THREADS")]
    environment = {name: os.environ[name] for name in names} | {"XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, "-c", SIDE_EFFECTS, tiny(), tiny("roberta"), tiny("t5"), tmp_path]
    subprocess.run(command, env=environment, check=True)
    before, after = json.loads((tmp_path / "states.json").read_bytes())
    assert after == before
