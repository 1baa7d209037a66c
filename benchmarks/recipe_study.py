"""The recommended few-shot recipe beside SetFit and embeddings, with 8 examples a class and no validation set.

python -m benchmarks.recipe_study --out data
"""

import itertools
import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import promptlab as pl
from benchmarks.setfit_study import MODEL, fit_setfit
from benchmarks.studies import run_study
from promptlab.data.sources import get_data_origin
from promptlab.experiments.profiles import Profile
from promptlab.experiments.reproduce import Row, Study, Trial
from promptlab.experiments.scoring import load_trial_task, score_predictions
from promptlab.models.loading import get_revision
from promptlab.pcp import get_prompt

PAPER_SETFIT = "SetFit, R = 20"  # with two classes, the library's default takes 9 steps and its paper's R takes 40
METHODS = ["embeddings", "PCP + embeddings", "SetFit", PAPER_SETFIT]
MULTICLASS_TASKS = ("trec", "banking77")  # on these, "SetFit" already takes the paper's number of steps
TASKS = {"sst2": None, "mr": None, "cr": None, "mpqa": None, "subj": None, "trec": None, "banking77": 15}  # classes


def list_trials(profile: Profile) -> list[Trial]:
    """The methods of one split are adjacent, so that their times are measured under the same load."""
    size = profile.pcp
    tasks = {"bundled": None} if profile.name == "smoke" else TASKS
    shared = {"model": size.model, "k": min(8, size.k), "n_test": size.n_test, "source": get_data_origin()}
    return [
        Trial(method, task, {"method": method, "task": task, "classes": tasks[task], "seed": seed, **shared})
        for seed, task, method in itertools.product(profile.get_seeds(), tasks, METHODS)
        if not (method == PAPER_SETFIT and task in MULTICLASS_TASKS)
    ]


def identify_inputs(settings: Mapping[str, Any]) -> list[str]:
    revisions = map(get_revision, [MODEL, settings["model"]])
    return [load_trial_task(settings).fingerprint, *revisions, version("setfit")]


def measure_trial(settings: Mapping[str, Any]) -> Row:
    task = load_trial_task(settings)
    embeddings = pl.EmbeddingClassifier(MODEL)
    pcp = pl.PCP(settings["model"], label_words=get_prompt(task.name).label_words, seed=settings["seed"])
    start_time = time.monotonic()
    if settings["method"] in ("SetFit", PAPER_SETFIT):
        classifier = fit_setfit(task.train, settings["seed"], use_paper_pairs=settings["method"] == PAPER_SETFIT)
    else:
        classifier = embeddings if settings["method"] == "embeddings" else pl.Ensemble([pcp, embeddings])
        classifier.fit(task.train["text"], task.train["label"])
    seconds = round(time.monotonic() - start_time, 1)
    return score_predictions(task, classifier.predict(list(task.test["text"]))) | {"training_seconds": seconds}


STUDY = Study(list_trials, measure_trial, identify_inputs, "python -m benchmarks.recipe_study")

if __name__ == "__main__":
    run_study("recipe", __doc__, STUDY)
