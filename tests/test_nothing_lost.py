"""Real processes that are killed midway, or that share one directory."""

import json
import signal
import subprocess
import sys
import time

import nbformat
import pytest

from promptlab.core.cache import read_records

pytestmark = pytest.mark.slow

DIAL_SCRIPT = """
import json, sys
import promptlab as pl
from promptlab.controlpe.data import load_instructions
from promptlab.training import checkpoints

checkpoints.MIN_INTERVAL_SECONDS = 0.2
dial = pl.ControlPE(sys.argv[1], cache=sys.argv[2], device="cpu", batch_size=4)
pairs = dial.distill(load_instructions().train, "Be brief.", max_new_tokens=30)
trained = dial.train("short", pairs, epochs=8)
print(json.dumps([pairs["answer"].tolist(), trained.losses, trained.cache_key]))
"""
STUDY_SCRIPT = """
import sys
from dataclasses import replace
from promptlab import cli
from promptlab.experiments.profiles import PROFILES

smoke = PROFILES["smoke"]
PROFILES["smoke"] = replace(smoke, pcp=replace(smoke.pcp, model=sys.argv[1], k=4, n_test=40, steps=12))
sys.exit(cli.main(["reproduce", "pcp-ablation", "--profile", "smoke", "--out", sys.argv[2]]))
"""


@pytest.fixture(autouse=True)
def _isolate_subprocess_cache(tmp_path, monkeypatch):
    """Only promptlab's cache moves: these tests load no model from the hub."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def kill_when(command, condition):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while not condition():
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()


def test_dial_killed_while_distilling_and_while_training_gives_the_uninterrupted_result(tiny, tmp_path):
    command = [sys.executable, "-c", DIAL_SCRIPT, tiny()]
    killed = tmp_path / "killed"
    for pattern in ("answers/*.jsonl", "dials/*/checkpoint/promptlab.json"):
        kill_when([*command, killed], lambda pattern=pattern: list(killed.glob(pattern)))
        assert not list(killed.glob("dials/*/promptlab.json"))
    resumed = subprocess.run([*command, killed], capture_output=True, check=True)
    assert b"Resuming" in resumed.stderr
    assert json.loads(resumed.stdout) == json.loads(subprocess.check_output([*command, tmp_path / "uninterrupted"]))


def test_killed_study_keeps_its_rows_and_ends_with_the_uninterrupted_table(tiny, tmp_path):
    def read_rows(name):
        return read_records(tmp_path / name / "studies/pcp-ablation.jsonl")

    command = [sys.executable, "-c", STUDY_SCRIPT, tiny("roberta")]
    kill_when([*command, tmp_path / "killed"], lambda: len(read_rows("killed")) >= 2)
    rows_before = read_rows("killed")
    predictions = []
    for name in ("killed", "uninterrupted"):
        subprocess.run([*command, tmp_path / name], check=True, stdout=subprocess.DEVNULL)
        predictions.append({key: row["correct"] for key, row in read_rows(name).items()})
    assert rows_before.items() < read_rows("killed").items()
    assert predictions[0] == predictions[1]


def test_two_runs_that_share_a_directory_both_give_a_single_runs_result(tiny, tmp_path):
    def run_concurrently(command):
        processes = [subprocess.Popen([*command, tmp_path / "common"], stdout=subprocess.PIPE) for _ in range(2)]
        outputs = [subprocess.check_output([*command, tmp_path / "single"])]
        outputs += [process.communicate()[0] for process in processes]
        assert [process.returncode for process in processes] == [0, 0]
        return outputs

    expected, *results = map(json.loads, run_concurrently([sys.executable, "-c", DIAL_SCRIPT, tiny()]))
    assert results == [expected, expected]
    run_concurrently([sys.executable, "-c", STUDY_SCRIPT, tiny("roberta")])
    common, single = (tmp_path / name / "studies/pcp-ablation.smoke.csv" for name in ("common", "single"))
    assert common.read_bytes() == single.read_bytes()


def test_two_runs_of_one_notebook_are_serialized(tmp_path):
    cells = [
        nbformat.v4.new_code_cell('out = "runs"', metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell("import os, time; os.mkdir('busy'); time.sleep(5); os.rmdir('busy')"),
    ]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "a.ipynb")
    code = "import sys, promptlab.cli; sys.exit(promptlab.cli.main(['run', 'a.ipynb']))"
    processes = [subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]


# Each long step calls one function repeatedly. The process counts those calls, and is killed in the given one.
COUNTING_SCRIPT = """
import json, os, sys
import promptlab as pl
from promptlab.core import cache
from promptlab.training import checkpoints, trainer

checkpoints.MIN_INTERVAL_SECONDS = -1
model = sys.argv[1]
calls = []

def count_calls(function):
    def call(*arguments):
        calls.append(None)
        if len(calls) == int(sys.argv[2]):
            os.kill(os.getpid(), 9)
        return function(*arguments)
    return call
"""
LONG_STEPS = {
    "training": """
trainer.GraphRunner.__call__ = count_calls(trainer.GraphRunner.__call__)
train = pl.load_task("bundled", 4).train
classifier = pl.PCP(model, steps=12, device="cpu").fit(train["text"], train["label"], train)
result = classifier.predict_proba(train["text"]).tolist()
""",
    "generating": """
cache.append_record = count_calls(cache.append_record)
generator = pl.LocalGenerator(model, device="cpu", batch_size=4)
udg = pl.UDG(generator, task="Reviews.", labels={0: "Bad:", 1: "Good:"}, n_per_class=8, k=0, max_new_tokens=9)
result = udg.generate()["text"].tolist()
""",
    "PPO": """
cache.append_record = count_calls(cache.append_record)
examples = [{"question": f"Box {i}?", "passages": ["Rain.", "Gold.", "Owls."], "answers": ["gold"]} for i in range(12)]
answer = lambda prompts: [prompt.partition("Context: ")[2].split(".")[0] for prompt in prompts]
answer.cache_key = "v1"
adapter = pl.PRCA(model, device="cpu").fit_reward(examples, answer, method="ppo", batch_size=2, learning_rate=0.01)
result = [adapter.log, cache.compute_digest(adapter.weights)]
""",
}


@pytest.mark.parametrize(("step", "kind"), [("training", "roberta"), ("generating", "llama"), ("PPO", "t5")])
def test_killed_step_repeats_no_finished_work_and_gives_the_uninterrupted_result(step, kind, tiny):
    def run_step(fatal_call):
        code = f"{COUNTING_SCRIPT}{LONG_STEPS[step]}print(json.dumps([len(calls), result]))"
        return subprocess.run([sys.executable, "-c", code, tiny(kind), str(fatal_call)], capture_output=True)

    assert run_step(8).returncode == -signal.SIGKILL
    resumed = run_step(0)
    call_count, expected = json.loads(run_step(0).stdout)
    assert json.loads(resumed.stdout) == [call_count - 7, expected]
    assert resumed.stderr.count(b"Resuming") == 1
