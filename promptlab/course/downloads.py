"""Fetching the notebooks' models and data ahead of time, so that they run offline."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub
import pandas as pd

from promptlab.core.errors import PromptlabError, build_name_error
from promptlab.core.files import write_directory
from promptlab.course.notebooks import read_parameters
from promptlab.data.sources import load_public
from promptlab.data.tasks import TASKS
from promptlab.experiments.profiles import EMBEDDER, RANKER, Profile
from promptlab.models.loading import fetch_model_files, get_converted_directory, load_pretrained
from promptlab.models.sentence import CONFIG_FILES

MODEL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "model*.safetensors"]
# By short name: the repository, the splits, the configuration, and the file of a set that has no loader.
PUBLIC_SETS = {
    **{name: (source.repository, ["train", source.test], source.config, "") for name, source in TASKS.items()},
    "alpaca": ("tatsu-lab/alpaca", ["train"], None, ""),
    "squad_v2": ("rajpurkar/squad_v2", ["train", "validation"], None, ""),
    "squad": ("rajpurkar/squad", ["train", "validation"], None, ""),
    "squad_easy": ("rajpurkar/squad", ["train", "validation"], None, ""),
    "gsm8k": ("openai/gsm8k", ["train", "test"], "main", ""),
    "hotpotqa": ("hotpotqa/hotpot_qa", ["train", "validation"], "distractor", ""),
    "topiocqa": ("McGill-NLP/TopiOCQA", ["train", "valid"], None, "data/topiocqa_{}.jsonl"),
}


def get_notebook_models(notebook: Path, profile: Profile) -> list[str]:
    """Return the names of the hub models that a notebook of the course loads.

    Args:
        notebook: The notebook's path.
        profile: The profile that it runs at.
    """
    prca = profile.prca
    models = {
        "05": [profile.controlpe.reasoning_model],
        "07": [profile.pcp.model, *profile.pcp.translators, EMBEDDER],
        "08": [profile.pcp.model, *profile.pcp.translators],
        "09": [profile.tuning.models[0], profile.tuning.span_corrupted],
        "10": [profile.udg.generator, profile.udg.classifier],
        "11": [prca.adapter, RANKER, prca.readers[0]],
        "12": [prca.adapter, *prca.readers[:2]],
        "13": [profile.pcp.model, profile.pcp.embedder, profile.tuning.models[0], profile.udg.generator],
    }
    return models.get(notebook.stem[:2], [profile.controlpe.chat_model])


def download_inputs(notebooks: Sequence[Path], profile: Profile) -> Iterator[tuple[str, int | PromptlabError]]:
    """Fetch each model and default data set, and yield its name with its size in bytes or with its error.

    Args:
        notebooks: The notebooks' paths.
        profile: The profile that they will run at.
    """
    models = dict.fromkeys(name for notebook in notebooks for name in get_notebook_models(notebook, profile))
    data_sets = dict.fromkeys(read_parameters(notebook).get("data", "bundled") for notebook in notebooks)
    for name in [*models, *(name for name in data_sets if name != "bundled" and not Path(name).suffix)]:
        try:
            if name in models:
                yield name, download_model(name)
            else:
                yield name, sum(int(split.memory_usage(deep=True).sum()) for split in load_public_splits(name))
        except PromptlabError as error:
            yield name, error


def download_model(name: str) -> int:
    """Fetch a model so that `load_pretrained` finds it offline, and return its size in bytes.

    Args:
        name: The model's hub name.
    """
    try:
        directory = Path(huggingface_hub.snapshot_download(name, allow_patterns=MODEL_FILES, ignore_patterns=["*/*"]))
    except Exception as error:  # the HTTP client's errors share no base class with the hub's
        raise PromptlabError(
            "Check the connection. If the model is gated, accept its terms and run `hf auth login`."
        ) from error
    if (directory / "modules.json").is_file():  # a sentence encoder's pooling is configured in a subdirectory
        fetch_model_files(name, directory.name, CONFIG_FILES)
    if not any(directory.glob("*.safetensors")):
        # transformers finds an older model's safetensors on another branch, but only online.
        directory = get_converted_directory(name)
        if not (directory / "config.json").is_file():
            model, _ = load_pretrained(None, name, "cpu")
            with write_directory(directory) as staging:
                model.save_pretrained(staging)
    return sum(file.stat().st_size for file in directory.iterdir())


def load_public_splits(name: str) -> list[pd.DataFrame]:
    """Return the splits of a public set that the course reads, as they are published.

    Args:
        name: The set's short name.
    """
    if name not in PUBLIC_SETS:
        raise build_name_error("data set", name, PUBLIC_SETS)
    repository, splits, config, file = PUBLIC_SETS[name]
    return [load_public(repository, split, config, file.format(split)) for split in splits]
