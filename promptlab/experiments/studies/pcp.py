"""The tables of the PCP-tuning paper, as studies."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from promptlab.classification import EmbeddingClassifier, FineTuning, ManualPrompt
from promptlab.data.sources import get_data_origin
from promptlab.experiments.profiles import ROBERTA_LARGE, Profile
from promptlab.experiments.reproduce import Row, Settings, Study, Trial
from promptlab.experiments.scoring import fit_and_score, identify_inputs, load_trial_task
from promptlab.pcp import CALIBRATIONS, DART, LMBFF, PCP, Demonstrations, PTuning, get_prompt
from promptlab.pcp.published import PROMPTS

Variants = dict[str, tuple[str, dict[str, Any]]]  # by the table's row: a name in METHODS, and changes to its settings

CLASSES = {
    cls.__name__: cls
    for cls in (EmbeddingClassifier, FineTuning, ManualPrompt, Demonstrations, LMBFF, PTuning, DART, PCP)
}
METHODS: dict[str, tuple[type, dict[str, Any]]] = {
    "zero-shot": (ManualPrompt, {"steps": 0}),
    "in context": (Demonstrations, {"steps": 0, "per_class": 16, "draws": 1}),
    "fine-tuning": (FineTuning, {}),
    "manual prompt": (ManualPrompt, {}),
    "LM-BFF": (LMBFF, {}),
    "P-tuning": (PTuning, {}),
    "DART": (DART, {}),
    "PCP": (PCP, {"probe": False}),
    "fine-tuning, full data": (FineTuning, {"k": None, "batch_size": 32, "steps": None, "epochs": 1}),
    # As a user calls it, and as SetFit is called: with no template and no validation set.
    "PCP + probe": (PCP, {"template": None, "dev": False}),
    # The control for the prompt generator: PCP's template as plain words.
    "no generator": (ManualPrompt, {"template": "generated"}),
}
SINGLE_SEED_METHODS = {"zero-shot", "fine-tuning, full data"}  # they use no training example, or all of them
BASELINES = [name for name in METHODS if name not in ("PCP + probe", "no generator")]


def _list_trials(
    variants: Variants, cpu_tasks: Sequence[str], gpu_tasks: Sequence[str], cpu_seed_count: int, profile: Profile
) -> list[Trial]:
    """List every variant on every task, seed by seed, so that an interrupted study has even seed counts."""
    tasks = {"smoke": ["bundled"], "cpu": cpu_tasks}.get(profile.name, gpu_tasks)
    seeds = profile.get_seeds(cpu_seed_count)
    return [
        Trial(name, task, _build_settings(profile, task, seed, *variants[name]))
        for seed, task, name in itertools.product(seeds, tasks, variants)
        if seed == seeds[0] or name not in SINGLE_SEED_METHODS
    ]


def _build_settings(profile: Profile, task: str, seed: int, method: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the data's settings and the classifier's, defaults included."""
    size = profile.pcp
    cls, method_settings = METHODS[method]
    prompt = get_prompt(task)
    shared = {
        "steps": size.steps,
        "seed": seed,
        "template": prompt.generated if cls is PCP else prompt.manual,
        "label_words": prompt.label_words,
        "proposer": size.proposer,
        "translators": size.translators,
    }
    options = {name: shared.get(name, default) for name, default in cls(size.model).get_params().items()}
    data = {"k": size.k, "n_test": size.n_test, "dev": True}
    for name, value in {**method_settings, **changes}.items():
        (data if name in data else options)[name] = value
    if options.get("template") == "generated":
        options["template"] = prompt.generated
    grid = size.grid if options.get("steps", 0) != 0 and data["k"] and data["dev"] else []
    classifier = {"class": cls.__name__, "options": options, "grid": grid}
    return {"task": task, **data, "seed": seed, "source": get_data_origin(), **classifier}


def _measure(settings: Settings) -> Row:
    classifier = CLASSES[settings["class"]](**settings["options"])
    return fit_and_score(classifier, load_trial_task(settings), settings["grid"], settings["dev"])


def _select_methods(methods: Iterable[str], **changes: Any) -> Variants:
    return {method: (method, changes) for method in methods}


def _vary_parameter(name: str, values: Iterable[float], **changes: Any) -> Variants:
    return {f"{name} = {value:g}": ("PCP", {name: value, **changes}) for value in values}


def _list_large_trials(profile: Profile) -> list[Trial]:
    """List RoBERTa-large where LM-BFF reports it. Zero-shot tests the templates and label words without training."""
    is_smoke = profile.name == "smoke"
    large: dict[str, Any] = {} if is_smoke else {"model": ROBERTA_LARGE, "n_test": 1000}
    zero_shot = _select_methods(["zero-shot"], **large)
    trained = _select_methods(["manual prompt", "PCP"], **large)
    # Nearer to LM-BFF's hyperparameters.
    schedule = {"learning_rate": 1e-5, "steps": 2 if is_smoke else 100}
    trained["manual prompt, slowly"] = ("manual prompt", large | schedule)
    tasks = ["sst2", "mnli", "snli"]
    return _list_trials(zero_shot, tasks, tasks, 3, profile) + _list_trials(trained, ["sst2"], ["sst2"], 3, profile)


ABLATIONS = _select_methods(["no generator"]) | {
    f"{prefix}{calibration}".replace("+none", ""): ("PCP", {"calibration": calibration, **changes})
    for prefix, changes in [("", {"beta": 0.0}), ("D+", {})]
    for calibration in CALIBRATIONS
}
BY_K = {f"{method}, K = {k}": (method, {"k": k}) for k in (8, 16, 32) for method in ("manual prompt", "PCP")}
ALL_TASKS = list(PROMPTS)  # the paper's ten
# By study: the variants, the tasks at `cpu`, the tasks at the larger profiles, and the number of seeds at `cpu`.
DESIGNS: dict[str, tuple[Variants, list[str], list[str], int]] = {
    "pcp-main": (_select_methods(["fine-tuning", "manual prompt", "PCP"]), ALL_TASKS, ALL_TASKS, 5),
    "pcp-baselines": (_select_methods(BASELINES), ["sst2", "qnli"], ALL_TASKS, 3),
    "pcp-default": (_select_methods(["PCP + probe"]), ALL_TASKS, ALL_TASKS, 1),  # as SetFit is recorded
    "pcp-ablation": (ABLATIONS, ["sst2", "qnli"], ["sst2", "mr", "cr", "qnli", "mrpc"], 3),
    "pcp-length": (_vary_parameter("prompt_length", [1, 3, 5, 10], calibration="SO"), ["sst2"], ["sst2", "mr"], 3),
    "pcp-lambda": (_vary_parameter("lam", [0.1, 1.0, 10.0]), ["qnli"], ["qnli"], 3),
    "pcp-beta": (_vary_parameter("beta", [0.0, 1.0, 10.0, 100.0]), ["qnli"], ["qnli"], 3),
    "pcp-k": (BY_K, ["subj"], ["subj", "qnli", "mrpc"], 3),
}
STUDIES = {name: Study(partial(_list_trials, *design), _measure, identify_inputs) for name, design in DESIGNS.items()}
STUDIES["pcp-large"] = Study(_list_large_trials, _measure, identify_inputs)
