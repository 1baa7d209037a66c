"""SetFit, the usual few-shot classifier, on the splits of `promptlab reproduce pcp-main`. One seed a task.

python -m benchmarks.setfit_study --out data
"""

import tempfile
import time
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any

import pandas as pd

from benchmarks.studies import run_study
from promptlab.core import devices
from promptlab.data.sources import get_data_origin
from promptlab.data.tasks import Task, load_task
from promptlab.experiments.profiles import MPNET, SEEDS, Profile
from promptlab.experiments.reproduce import Row, Study, Trial
from promptlab.models.loading import get_revision
from promptlab.pcp.published import PROMPTS

MODEL = MPNET
PAPER_PAIRS = 20  # its paper's R: the number of similar and dissimilar pairs for each text


def join_pairs(texts: Iterable[Any]) -> list[str]:
    """SetFit reads one text, so a pair is joined by the model's separator."""
    return [text if isinstance(text, str) else " </s> ".join(text) for text in texts]


def fit_setfit(train: pd.DataFrame, seed: int, dtype: str | None = None, use_paper_pairs: bool = False) -> Any:
    """By default the library pairs every two texts. The paper's R is used where that is less work, or if requested."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    device = devices.choose_device()
    text_count = len(train)
    pair_count = text_count**2 - (train["label"].value_counts() ** 2).sum()
    model = SetFitModel.from_pretrained(MODEL, device=device)
    rows = Dataset.from_dict({"text": join_pairs(train["text"]), "label": list(train["label"])})
    with tempfile.TemporaryDirectory() as directory:
        arguments = TrainingArguments(
            output_dir=directory,
            num_iterations=PAPER_PAIRS if use_paper_pairs or pair_count > 2 * PAPER_PAIRS * text_count else None,
            seed=seed,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            show_progress_bar=False,
        )
        trainer = Trainer(model=model, args=arguments, train_dataset=rows)
        encoder = model.model_body[0].auto_model  # SetFit has no switch for bfloat16, so its forward pass is wrapped
        encoder.forward = devices.autocast(device, devices.choose_autocast_dtype(device, dtype))(encoder.forward)
        trainer.train()
    return model


def load_trial_task(settings: Mapping[str, Any]) -> Task:
    return load_task(settings["task"], settings["k"], settings["seed"], settings["n_test"])


def identify_inputs(settings: Mapping[str, Any]) -> list[str]:
    return [load_trial_task(settings).fingerprint, get_revision(MODEL), version("setfit")]


def measure_trial(settings: Mapping[str, Any]) -> Row:
    task = load_trial_task(settings)
    start_time = time.monotonic()
    model = fit_setfit(task.train, settings["seed"])
    seconds = time.monotonic() - start_time
    return {
        "score": task.score(list(model.predict(join_pairs(task.test["text"])))),
        "metric": task.metric,
        "dev_accuracy": float((model.predict(join_pairs(task.dev["text"])) == task.dev["label"].to_numpy()).mean()),
        "training_seconds": round(seconds, 1),
        "trained_parameters": sum(tensor.numel() for tensor in model.model_body.parameters()),
        "data_fingerprint": task.fingerprint,
        "model_revision": get_revision(MODEL),
        "setfit": version("setfit"),
        "dtype": str(devices.choose_autocast_dtype(model.device)),
        "hardware": devices.describe_device(model.device),
    }


def list_trials(profile: Profile) -> list[Trial]:
    size = profile.pcp
    shared = {"model": MODEL, "k": size.k, "n_test": size.n_test, "seed": SEEDS[0], "source": get_data_origin()}
    tasks = ["bundled"] if profile.name == "smoke" else PROMPTS
    return [Trial("SetFit", task, {"task": task, **shared}) for task in tasks]


STUDY = Study(list_trials, measure_trial, identify_inputs, "python -m benchmarks.setfit_study")

if __name__ == "__main__":
    run_study("setfit", __doc__, STUDY)
