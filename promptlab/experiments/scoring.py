"""Fitting a classifier on a task and scoring it once, as the notebooks and the studies both do."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone

from promptlab.classification.estimator import Classifier
from promptlab.classification.serialization import ClassifierType, restore_classifier, serialize_settings
from promptlab.core import devices
from promptlab.core.cache import ResultCache, find_cache_key
from promptlab.core.storage import load_cached_object
from promptlab.data.tasks import Task, load_task
from promptlab.models.loading import get_revision


def fit_and_score(
    classifier: ClassifierType,
    task: Task,
    grid: Sequence[Mapping[str, Any]] = (),
    use_dev: bool = True,
    compute_metrics: Callable[[ClassifierType, Task], dict[str, Any]] | None = None,
) -> dict[str, Any]:
    """Fit a clone at each point of a grid, select the best on the validation set, and score it on the test set.

    Args:
        classifier: The unfitted classifier.
        task: The data.
        grid: Hyperparameters to choose among. Empty means the classifier's own.
        use_dev: Whether `fit` is given the validation set.
        compute_metrics: Returns a method's further metrics, given the fitted classifier and the task.
    """
    start_time = time.monotonic()
    dev = task.dev if use_dev else None
    clones = (clone(classifier).set_params(**point) for point in grid or [{}])
    fitted = (candidate.fit(task.train["text"], task.train["label"], dev) for candidate in clones)
    best = max(fitted, key=lambda candidate: max(candidate.dev_scores_.values(), default=(0, 0)))
    training_seconds = time.monotonic() - start_time
    weights = best.get_trained_weights()
    return {
        **score_predictions(task, best.predict(task.test["text"])),
        "dev_accuracy": max(best.dev_scores_.values(), default=[None])[0],
        "chosen": {name: getattr(best, name) for name in (grid[0] if grid else ())},
        "template": best.metadata_.get("template"),
        "training_seconds": round(training_seconds, 1),
        "trained_parameters": sum(tensor.numel() for tensor in weights.values()),
        "model_revision": best.module_.backbone.revision,
        "dtype": str(best.dtype_).removeprefix("torch."),
        "hardware": devices.describe_device(best.device_),
        **(compute_metrics(best, task) if compute_metrics else {}),
    }


def score_predictions(task: Task, predictions: np.ndarray) -> dict[str, Any]:
    """Return what a study records of predictions. `correct` is a string with a 1 or a 0 for each example.

    Args:
        task: The data.
        predictions: A label for each test example.
    """
    return {
        "score": task.score(predictions),
        "metric": task.metric,
        "correct": "".join(str(int(is_correct)) for is_correct in predictions == task.test["label"].to_numpy()),
        "data_fingerprint": task.fingerprint,
    }


def get_model_revisions(settings: Mapping[str, Any]) -> list[str]:
    """Return the revision of every model that a classifier's settings name.

    Args:
        settings: The classifier's `get_params()`.
    """
    names = [settings["model"], settings.get("proposer"), *settings.get("translators", ())]
    return [get_revision(name) for name in names if name]


def load_trial_task(settings: Mapping[str, Any]) -> Task:
    """Load the data of a study's trial.

    Args:
        settings: The trial's `task`, `seed` and `n_test`, its `k` unless it uses every training example, and
            its `classes` unless it uses all.
    """
    arguments = (settings["task"], settings.get("k"), settings["seed"], settings["n_test"])
    return load_task(*arguments, classes=settings.get("classes"))


def identify_inputs(settings: Mapping[str, Any]) -> list[object]:
    """Return the fingerprint of a trial's data, and the revisions of its classifier's models.

    Args:
        settings: As for `load_trial_task`, with the classifier's settings as `options`.
    """
    return [load_trial_task(settings).fingerprint, get_model_revisions(settings["options"])]


def load_or_score(classifier: Classifier, task: Task, cache: Path) -> dict[str, Any]:
    """Return `fit_and_score`'s result, from the cache if possible. Here `correct` is a list of 1s and 0s.

    Args:
        classifier: The unfitted classifier. A user's subclass is cached only if it has its own `cache_key`.
        task: The data.
        cache: The cache directory.
    """
    key = _find_fit_key(classifier, task)
    scores = ResultCache(cache / "scores")
    row = scores.entries.get(key) if key else None
    if row is None:
        row = fit_and_score(classifier, task)
        if key:
            scores.add(key, row)
    return row | {"correct": [int(digit) for digit in row["correct"]]}


def load_or_fit(classifier: ClassifierType, task: Task, cache: Path) -> ClassifierType:
    """Return the classifier fitted on the task's training and validation sets, from the cache if possible.

    Args:
        classifier: The unfitted classifier. A user's subclass is cached only if it has its own `cache_key`.
        task: The data.
        cache: The cache directory.
    """
    key = _find_fit_key(classifier, task)
    directory = cache / "classifiers" / key if key else None
    saved = load_cached_object(directory, type(classifier).__name__)
    if saved:
        return restore_classifier(type(classifier), saved, device=classifier.device)
    classifier.fit(task.train["text"], task.train["label"], task.dev)
    if directory:
        classifier.save(directory)
    return classifier


def _find_fit_key(classifier: Classifier, task: Task) -> str | None:
    """A classifier's `cache_key` identifies only its code, so the settings, models and device are added."""
    device = devices.choose_device(classifier.device)
    dtypes = [choose(device, classifier.dtype) for choose in (devices.choose_dtype, devices.choose_autocast_dtype)]
    settings = serialize_settings(classifier)
    module_class = getattr(classifier, "module_class", None)
    revisions = get_model_revisions(settings)
    return find_cache_key(classifier, module_class, settings, revisions, device.type, dtypes, task.fingerprint)
