"""PRCA's two stages against their baselines, free writing, a change of generator and the supervised recipe."""

import dataclasses
import itertools
import time
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from promptlab import prca
from promptlab.core import devices, paths
from promptlab.core.cache import compute_digest
from promptlab.data.sources import get_data_origin
from promptlab.experiments.profiles import FLAN_BASE, RANKER, Profile
from promptlab.experiments.reproduce import Row, Settings, Study, Trial
from promptlab.generation.local import LocalGenerator
from promptlab.models.loading import get_revision
from promptlab.prca import PRCA, Example, Questions, RewardSettings, validate_examples

Variants = Mapping[str, Mapping[str, Any]]  # by the table's row: changes to the settings
Cell = tuple[str, int]  # a column: a data set, and an index into the profile's `readers`

MAX_TOKENS = 64  # in a context
MAX_ANSWER_TOKENS = 16
SMALL_T5, CHAT_MODEL, LARGE_T5 = range(3)
SELECTING = {"point": False, "abbreviate": True}  # the adapter of notebooks 11 and 12
RANDOM_TARGETS = {"targets": "random", "sentences": 2}
PPO = {"method": "ppo", "train_encoder": True}
LESSON_ROWS = ("stage 1", "stage 2")  # compared in notebooks 11 and 12
WRITING = {"options": {"copy": False}, "extraction": RANDOM_TARGETS | {"sentences": 1}}
POINTING = {"options": {"ranker": RANKER}, "extraction": {}}

BASELINES = ["no context", "raw passages", "truncation", "BM25 sentences", "gold sentences", "untrained"]
RECIPE = "stage 1, flan-t5-base, 64 tokens"
ABLATIONS: Variants = {
    "stage 1": {},
    "stage 2": {"reward": PPO},
    "stage 1, writing freely": WRITING,
    "stage 2, writing freely": WRITING | {"reward": PPO},
}
TRANSFER: Variants = {
    "stage 1": {},
    "stage 2": {"reward": PPO, "against": [SMALL_T5]},
    "stage 2, against both": {"reward": PPO, "against": [SMALL_T5, CHAT_MODEL]},
}


def list_trials(profile: Profile, variants: Variants, cells: Sequence[Cell]) -> list[Trial]:
    """List each variant in each cell. An untrained baseline is deterministic, and gets one seed.

    At `cpu` size, only `LESSON_ROWS` have three seeds. The chat model answers half of the test questions.

    Args:
        profile: The size of the runs.
        variants: Changes to the settings, by the table's row.
        cells: The table's columns.
    """
    size = profile.prca
    seeds = profile.get_seeds()
    defaults = {name: getattr(size, name) for name in ("k", "window", "n_extraction", "n_reward", "n_dev", "n_test")}
    defaults |= {"source": get_data_origin(), "model": size.adapter, "options": SELECTING, "max_tokens": MAX_TOKENS}
    defaults |= {"extraction": RANDOM_TARGETS, "n_examples": size.n_random, "contexts": None, "reward": None}
    cells = [("bundled", SMALL_T5)] if profile.name == "smoke" else cells
    trials = []
    for seed, (data, reader_index), (name, variant) in itertools.product(seeds, cells, variants.items()):
        reader = size.readers[reader_index]
        settings = {**defaults, **variant, "data": data, "reader": reader, "seed": seed, "against": []}
        settings["extraction"] = (PRCA.fit_extraction.__kwdefaults__ or {}) | settings["extraction"]
        if "reward" in variant:
            reward = RewardSettings(learning_rate=size.learning_rate, **variant["reward"])
            settings["reward"] = dataclasses.asdict(reward)
            settings["against"] = [size.readers[index] for index in variant.get("against", [reader_index])]
        if reader_index == CHAT_MODEL:
            settings["n_test"] //= 2
        row_seeds = seeds[:1] if settings["contexts"] else profile.get_seeds(3 if name in LESSON_ROWS else 1)
        if seed in row_seeds:
            trials.append(Trial(name, f"{data}, {reader.rpartition('/')[2]}", settings))
    return trials


def _list_main_trials(profile: Profile) -> list[Trial]:
    """HotpotQA has half as many questions for stage 2, so it gets two epochs."""
    variants: dict[str, Mapping[str, Any]] = {
        **{name: {"contexts": name} for name in BASELINES},
        "stage 1": {},
        "stage 2": {"reward": PPO},
    }
    trials = list_trials(profile, variants, [("squad", SMALL_T5)])
    if profile.name == "smoke":
        return trials
    variants["stage 2"] = {"reward": PPO | {"epochs": 2}}
    return trials + list_trials(profile, variants, [("hotpotqa", SMALL_T5)])


def list_recipe_variants(profile: Profile) -> Variants:
    """Return the rows of `prca-sizes`: the supervised, pointing adapter that the docs recommend, and its baselines.

    Args:
        profile: The size of the runs.
    """
    larger_model = profile.prca.adapter if profile.name == "smoke" else FLAN_BASE
    return {
        "raw passages": {"contexts": "raw passages"},
        "BM25, 64 tokens": {"contexts": "BM25 sentences"},
        "cross-encoder, 64 tokens": POINTING | {"contexts": "ranked sentences"},
        RECIPE: POINTING | {"model": larger_model, "n_examples": max(2, profile.prca.n_extraction // 4)},
    }


def _list_size_trials(profile: Profile) -> list[Trial]:
    return list_trials(profile, list_recipe_variants(profile), [("squad", LARGE_T5), ("squad", CHAT_MODEL)])


def load_study_questions(settings: Settings) -> Questions:
    """Load a trial's questions, with their retrieved passages.

    Args:
        settings: The trial's settings.
    """
    sizes = (settings["n_extraction"] + settings["n_reward"], settings["n_dev"], settings["n_test"])
    return prca.load_questions(settings["data"], settings["k"], sizes)


def identify_inputs(settings: Settings) -> list[object]:
    """Return the digest of a trial's questions, and the revisions of the models that it loads.

    Args:
        settings: The trial's settings.
    """
    models = [settings["model"], settings["options"].get("ranker"), settings["reader"], *settings["against"]]
    digest = compute_digest([validate_examples(split) for split in load_study_questions(settings) if split])
    return [digest, [get_revision(name) for name in models if name]]


def _load_generator(name: str, cache: Path | None = None) -> LocalGenerator:
    """Answering is much of a study's work, so a CPU that is faster in bfloat16 uses that."""
    device = devices.choose_device()
    use_bfloat16 = device.type == "cpu" and devices.choose_autocast_dtype(device) == torch.bfloat16
    dtype = "bfloat16" if use_bfloat16 else None
    return LocalGenerator(name, max_new_tokens=MAX_ANSWER_TOKENS, dtype=dtype, cache=cache)


def train_adapter(settings: Settings) -> PRCA:
    """Return a trial's adapter, untrained for a baseline. Stages are kept in the user's cache, so trials share them.

    Args:
        settings: The trial's settings.
    """
    cache = paths.USER_CACHE / "studies"
    options = {"window": settings["window"], "seed": settings["seed"], **settings["options"]}
    adapter = PRCA(settings["model"], cache=cache, **options)
    if settings["contexts"]:
        return adapter
    questions = load_study_questions(settings)
    extraction_records, reward_records = questions.split_stages(settings["n_examples"], settings["n_reward"])
    adapter.fit_extraction(extraction_records, questions.dev, **settings["extraction"])
    if settings["reward"]:
        generators = [_load_generator(name, cache) for name in settings["against"]]
        with warnings.catch_warnings(action="ignore"):  # the log shows whether it improved
            adapter.fit_reward(reward_records, generators, questions.dev, **settings["reward"])
    return adapter


def build_contexts(settings: Settings, examples: list[Example], adapter: PRCA) -> list[str]:
    """Return a trial's context for each example.

    Args:
        settings: The trial's settings.
        examples: The test questions.
        adapter: The output of `train_adapter`.
    """
    max_tokens = settings["max_tokens"]
    match settings["contexts"]:
        case "no context":
            return [""] * len(examples)
        case "raw passages":
            return prca.join_passages(examples)
        case "truncation":
            return prca.truncate_passages(examples, adapter.tokenizer, max_tokens)
        case "BM25 sentences" | "ranked sentences":
            return prca.select_top_sentences(examples, adapter.processor.ranker, adapter.tokenizer, max_tokens)
        case "gold sentences":
            return prca.select_gold_sentences(examples)
        case "untrained":
            return adapter.run_policy(examples, max_tokens)
    questions = [example.question for example in examples]
    return adapter.compress(questions, [example.passages for example in examples], max_tokens)


def _measure(settings: Settings) -> Row:
    adapter = train_adapter(settings)
    test = validate_examples(load_study_questions(settings).test)
    start_time = time.monotonic()
    contexts = build_contexts(settings, test, adapter)
    details = {"compress_seconds": (time.monotonic() - start_time) / len(test), "log": adapter.log["reward"]}
    return score_contexts(test, contexts, settings["reader"], adapter) | details


def score_contexts(test: list[Example], contexts: list[str], reader: str, adapter: PRCA) -> Row:
    """Return a trial's row. `score` is the mean F1, and `each` has every question's, for paired intervals.

    Args:
        test: The test questions.
        contexts: A context for each.
        reader: The name of the model that answers.
        adapter: Its tokenizer counts the contexts' tokens.
    """
    table = prca.compare_contexts(test, {"": contexts}, _load_generator(reader), adapter.count_tokens)
    return {
        "score": table["F1"].mean(),
        "each": table["F1"].round(3).tolist(),
        "each_containment": table["containment"].tolist(),
        **table[["EM", "ROUGE-L", "containment", "answer kept", "tokens"]].mean().to_dict(),
        "reading_seconds": table["seconds"].mean(),
        "invented": sum(map(prca.has_hallucination, test, contexts)) / len(test),
        "data_fingerprint": compute_digest(test),
        "dtype": str(adapter.policy.dtype).removeprefix("torch."),
    }


def _create_study(variants: Variants, cells: Sequence[Cell]) -> Study:
    return Study(partial(list_trials, variants=variants, cells=cells), _measure, identify_inputs)


STUDIES = {
    "prca-main": Study(_list_main_trials, _measure, identify_inputs),
    "prca-ablation": _create_study(ABLATIONS, [("squad", SMALL_T5)]),
    "prca-sizes": Study(_list_size_trials, _measure, identify_inputs),
    "prca-transfer": _create_study(TRANSFER, [("squad", SMALL_T5), ("squad", CHAT_MODEL)]),
}
