"""The experiments of the prompt tuning paper, as studies. Each run scores its last checkpoint."""

import itertools
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from promptlab.classification.text_to_text import TextToTextClassifier
from promptlab.core import paths
from promptlab.data.sources import get_data_origin
from promptlab.data.tasks import Task
from promptlab.experiments.profiles import FLAN_LARGE, Profile
from promptlab.experiments.reproduce import Row, Settings, Study, Trial
from promptlab.experiments.scoring import fit_and_score, identify_inputs, load_trial_task
from promptlab.tuning import INITIALIZATIONS, FullTuning, PromptTuning, adapt

CLASSES = {"PromptTuning": PromptTuning, "FullTuning": FullTuning}
SUBJ = {"task": "subj"}
INTENTS = {"task": "banking77", "classes": 10}  # Subj is too easy to leave a gap between the methods


class _Variant(NamedTuple):
    changes: Mapping[str, Any]  # to the classifier's settings
    class_name: str = "PromptTuning"
    adaptation_steps: int = 0
    has_one_seed: bool = False


def _list_trials(
    variants: Mapping[str, _Variant], metrics: str, profile: Profile, data: Mapping[str, Any] = SUBJ
) -> list[Trial]:
    """`metrics` is a name in EXTRA_METRICS, or empty."""
    size = profile.tuning
    data = {"task": "bundled"} if profile.name == "smoke" else data
    seeds = profile.get_seeds()
    trials = []
    for seed, (name, variant) in itertools.product(seeds, variants.items()):
        if seed != seeds[0] and variant.has_one_seed:
            continue
        cls = CLASSES[variant.class_name]
        options = cls(size.models[0], steps=size.side_steps, batch_size=size.batch_size, seed=seed).get_params()
        options |= size.prompt if cls is PromptTuning else {}
        options |= variant.changes
        settings = {**data, "n_test": size.n_test, "seed": seed, "source": get_data_origin()}
        settings |= {"class": variant.class_name, "options": options, "adapt": variant.adaptation_steps}
        trials.append(Trial(name, data["task"], settings | {"more": metrics}))
    return trials


def _measure(settings: Settings) -> Row:
    task = load_trial_task(settings)
    options = dict(settings["options"])
    if settings["adapt"]:
        texts = task.train["text"]
        options["model"] = adapt(options["model"], texts, settings["adapt"], paths.USER_CACHE, settings["seed"])
    task = task.head(max(options["steps"] * options["batch_size"], 64))  # one epoch, if there are enough examples
    classifier = CLASSES[settings["class"]](**options)
    row = fit_and_score(classifier, task, use_dev=False, compute_metrics=EXTRA_METRICS.get(settings["more"]))
    return row | {"stored_bytes": 4 * row["trained_parameters"]}  # they are float32


def _score_free_decoding(classifier: TextToTextClassifier, task: Task) -> Row:
    labels = classifier.written(task.test["text"])
    return {
        "written_right": float((labels == task.test["label"].to_numpy()).mean()),
        "written_valid": sum(label is not None for label in labels) / len(labels),
    }


def _score_members(ensemble: PromptTuning, task: Task) -> Row:
    predictions = ensemble.classes_[ensemble.member_proba(task.test["text"]).argmax(2)]
    return {"members": (predictions == task.test["label"].to_numpy()[:, None]).mean(0).tolist()}


def _list_size_trials(profile: Profile) -> list[Trial]:
    """An untrained model is deterministic, so it gets one seed. So does FLAN_LARGE at `cpu`, for its cost."""
    variants = {}
    for model in profile.tuning.models:
        name = model.rpartition("/")[2]
        is_slow = (profile.name, model) == ("cpu", FLAN_LARGE)
        variants[f"{name}: no tuning"] = _Variant({"model": model, "steps": 0}, "FullTuning", has_one_seed=True)
        variants[f"{name}: prompt tuning"] = _Variant({"model": model}, has_one_seed=is_slow)
        variants[f"{name}: full tuning"] = _Variant({"model": model}, "FullTuning", has_one_seed=is_slow)
    return _list_trials(variants, "", profile, INTENTS)


def _list_pretraining_trials(profile: Profile) -> list[Trial]:
    size = profile.tuning
    adaptation_steps = 0 if size.lm_adapted else size.side_steps
    variants = {
        "span corruption": _Variant({"model": size.span_corrupted}),
        "with a sentinel": _Variant({"model": size.span_corrupted, "sentinel": True}),
        "LM adaptation": _Variant({"model": size.lm_adapted or size.span_corrupted}, adaptation_steps=adaptation_steps),
    }
    return _list_trials(variants, "free decoding", profile)


EXTRA_METRICS: dict[str, Any] = {"free decoding": _score_free_decoding, "members": _score_members}
BY_LENGTH = {f"length {length}": _Variant({"prompt_length": length}) for length in (1, 5, 20, 100, 150)}
BY_INITIALIZATION = {name: _Variant({"start": name}) for name in INITIALIZATIONS}
ENSEMBLE = {"ensemble": _Variant({"n_prompts": 5})}
STUDIES = {
    "tuning-size": Study(_list_size_trials, _measure, identify_inputs),
    "tuning-length": Study(partial(_list_trials, BY_LENGTH, ""), _measure, identify_inputs),
    "tuning-start": Study(partial(_list_trials, BY_INITIALIZATION, ""), _measure, identify_inputs),
    "tuning-pretraining": Study(_list_pretraining_trials, _measure, identify_inputs),
    "tuning-ensemble": Study(partial(_list_trials, ENSEMBLE, "members"), _measure, identify_inputs),
}
