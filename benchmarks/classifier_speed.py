"""Training and prediction with a cloze prompt: promptlab against `AutoModelForMaskedLM` under `Trainer`.

python -m benchmarks.classifier_speed

Training includes loading the model, except in a compiled peer's warm call. Prediction is timed on the untrained model.
The peer has no prompt generator, so PCP does more work than it. The small size times SetFit too, unless `--data`
replaces each size's own task.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from transformers import AutoModelForMaskedLM, AutoTokenizer, DataCollatorWithPadding, Trainer

from benchmarks import peers, roofline, setfit_study
from benchmarks.harness import Contender, Options, Workload, run_benchmarks
from benchmarks.timing import Row, Run
from promptlab import PCP, ManualPrompt
from promptlab.classification.template import ClozeCollator
from promptlab.core import devices
from promptlab.data.tasks import Task, load_task
from promptlab.data.validation import validate_texts
from promptlab.experiments.profiles import get_profile
from promptlab.pcp import get_prompt


class Size(NamedTuple):
    task: str
    examples_per_class: int
    epochs: int
    max_test_count: int


CPU_MODEL = get_profile("cpu").pcp.model
GPU_MODEL = get_profile("gpu").pcp.model
DATA = None
SIZES = {
    "one": Size("cr", 1, 1, 1),
    "small": Size("cr", 16, 6, 100),
    "large": Size("mnli", 107, 1, 1000),
    "gpu": Size("mnli", 16, 42, 9000),
    "equality": Size("mnli", 16, 0, 500),
}
BATCH_SIZE = 8
LEARNING_RATE = 2e-5
MAX_LENGTH = 256
Predict = Callable[[Iterable[Any]], Iterable[Any]]


def load_sized_task(options: Options) -> Task:
    size = SIZES[options.size]
    return load_task(options.data or size.task, size.examples_per_class, n_test=size.max_test_count)


class ClozeRecipe:
    """The manual prompt in transformers: SDPA, fused AdamW, padding for each batch, and test texts sorted by length."""

    def __init__(self, task: Task, options: Options, compiled: bool = False) -> None:
        self.task = task
        self.options = options
        self.compiled = compiled
        self.device = devices.choose_device()
        self.classes = sorted(set(task.train["label"]))
        self.tokenizer = AutoTokenizer.from_pretrained(options.model)
        # promptlab's collator fills the template, so that both sides read the same tokens.
        prompt = get_prompt(task.name)
        label_words = {label: prompt.label_words[label] for label in self.classes}
        backbone = SimpleNamespace(tokenizer=self.tokenizer, device=self.device, max_length=MAX_LENGTH)
        self.collator = ClozeCollator(backbone, prompt.manual, label_words, MAX_LENGTH)
        self.label_ids = torch.tensor([token_ids[0] for token_ids in self.collator.label_ids], device=self.device)

    def encode(self, texts: Iterable[Any]) -> list[list[int]]:
        """Keep only the first window of a text that exceeds `MAX_LENGTH`."""
        return [windows[0].input_ids for windows in self.collator.encode(validate_texts(texts))]

    @functools.cached_property
    def model(self) -> transformers.PreTrainedModel:
        return AutoModelForMaskedLM.from_pretrained(self.options.model, dtype=torch.float32, device_map=self.device)

    def compute_logits(self, model: torch.nn.Module, batch: Any) -> torch.Tensor:
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        mask_indices = (batch["input_ids"] == self.tokenizer.mask_token_id).int().argmax(1)
        return logits[torch.arange(len(logits), device=self.device), mask_indices][:, self.label_ids]

    @functools.cached_property
    def trainer(self) -> Trainer:
        recipe = self

        class ClozeTrainer(Trainer):
            def compute_loss(self, model: torch.nn.Module, inputs: Any, **_: Any) -> torch.Tensor:
                return F.cross_entropy(recipe.compute_logits(model, inputs), inputs["labels"])

        train = self.task.train
        sequences = self.encode(train["text"])
        rows = [{"input_ids": ids, "labels": self.classes.index(y)} for ids, y in zip(sequences, train["label"])]
        # A compiled step has one shape, so one compilation and one CUDA graph.
        padding = {"padding": "max_length", "max_length": max(map(len, sequences))} if self.compiled else {}
        arguments = transformers.TrainingArguments(
            num_train_epochs=SIZES[self.options.size].epochs,
            per_device_train_batch_size=BATCH_SIZE,
            learning_rate=LEARNING_RATE,
            **peers.build_trainer_settings(self.options, self.compiled),
        )
        trainer = ClozeTrainer(self.model, arguments, DataCollatorWithPadding(self.tokenizer, **padding), rows)
        trainer.model_accepts_loss_kwargs = False
        return trainer

    def fit(self) -> Predict:
        self.trainer.train()
        return partial(self.predict, self.model)

    @torch.no_grad()
    def predict(self, model: torch.nn.Module, texts: Iterable[Any]) -> np.ndarray:
        sequences = self.encode(texts)
        batches = peers.batch_by_length(sequences, 32 if self.device.type == "cpu" else 256)
        model.eval()
        predictions = []
        dtype = devices.DTYPES[self.options.dtype]
        with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
            for indices in batches:
                batch = peers.pad_batch(self.tokenizer, [sequences[index] for index in indices], self.device)
                predictions.append(self.compute_logits(model, batch).argmax(1))
        class_indices = torch.cat(predictions).cpu().numpy()[np.argsort(np.concatenate(batches))]
        return np.array(self.classes)[class_indices]


def fit_ours(kind: type[ManualPrompt], task: Task, options: Options, epochs: int) -> Predict:
    prompt = get_prompt(task.name)
    classifier = kind(
        options.model,
        template=prompt.manual,
        label_words=prompt.label_words,
        steps=epochs * math.ceil(len(task.train) / BATCH_SIZE),
        batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        dtype=options.dtype,
    )
    return classifier.fit(task.train["text"], task.train["label"]).predict


def count_tokens(task: Task, options: Options, texts: Iterable[Any]) -> int:
    return sum(map(len, ClozeRecipe(task, options).encode(texts)))


def summarize_fit(predict: Predict, task: Task, options: Options) -> Row:
    test = task.test.head(100)
    epochs = SIZES[options.size].epochs
    step_count = epochs * math.ceil(len(task.train) / BATCH_SIZE)
    token_count = epochs * count_tokens(task, options, task.train["text"])
    cost = roofline.estimate_training(options.model, options.dtype, step_count, token_count, frozen=False)
    return {"score": round(float(np.mean(predict(test["text"]) == test["label"])), 3)} | cost


def prepare_our_fit(kind: type[ManualPrompt], options: Options) -> Run:
    task = load_sized_task(options)
    return lambda: partial(summarize_fit, fit_ours(kind, task, options, SIZES[options.size].epochs), task, options)


def prepare_trainer_fit(options: Options, compiled: bool = False) -> Run:
    task = load_sized_task(options)
    build_recipe = functools.cache(partial(ClozeRecipe, task, options, compiled))
    return lambda: partial(summarize_fit, build_recipe().fit(), task, options)


def prepare_setfit(options: Options) -> Run:
    """With its own model and its own amount of training."""
    from setfit import SetFitModel

    SetFitModel.from_pretrained(setfit_study.MODEL)  # so that the download is not timed
    task = load_sized_task(options)

    def run() -> Any:
        model = setfit_study.fit_setfit(task.train, 0, options.dtype)
        test = task.test.head(100)
        return lambda: {"score": float(np.mean(model.predict(setfit_study.join_pairs(test["text"])) == test["label"]))}

    return run


def build_prediction_run(predict: Predict, task: Task, options: Options) -> Run:
    def summarize(labels: np.ndarray) -> Row:
        cost = roofline.estimate_prediction(
            options.model, options.dtype, count_tokens(task, options, task.test["text"])
        )
        return {"outputs": labels.tolist()} | cost

    return lambda: partial(summarize, predict(task.test["text"]))


def prepare_our_prediction(kind: type[ManualPrompt], options: Options) -> Run:
    task = load_sized_task(options)
    return build_prediction_run(fit_ours(kind, task, options, 0), task, options)


def prepare_peer_prediction(options: Options, compiled: bool = False) -> Run:
    task = load_sized_task(options)
    recipe = ClozeRecipe(task, options)
    model = recipe.model
    if compiled:  # batches this large gain nothing from CUDA graphs, and each has its own length
        model = torch.compile(model, backend=options.compile_backend, dynamic=True)
    return build_prediction_run(partial(recipe.predict, model), task, options)


def write_inputs(options: Options) -> None:
    """Download the model, or the first contender's time would include that."""
    AutoModelForMaskedLM.from_pretrained(options.model)


def list_workloads(options: Options) -> list[Workload]:
    task = load_sized_task(options)
    kinds = {"manual prompt": ManualPrompt, "PCP": PCP}
    fitting = [Contender(name, partial(prepare_our_fit, kind, options), False) for name, kind in kinds.items()]
    fitting.append(Contender("Trainer", partial(prepare_trainer_fit, options)))
    predicting = [
        Contender(name, partial(prepare_our_prediction, kind, options), False) for name, kind in kinds.items()
    ]
    predicting.append(Contender("Trainer", partial(prepare_peer_prediction, options)))
    if options.size == "small" and not options.data:
        fitting.append(Contender("SetFit", partial(prepare_setfit, options)))
    if options.size == "gpu":
        fitting.append(Contender("Trainer, compiled", partial(prepare_trainer_fit, options, True), compiled=True))
        predicting.append(
            Contender("Trainer, compiled", partial(prepare_peer_prediction, options, True), compiled=True)
        )
    workloads = [Workload("fit", len(task.train), fitting)] if SIZES[options.size].epochs else []
    return [*workloads, Workload("predict", len(task.test), predicting)]


if __name__ == "__main__":
    sys.exit(run_benchmarks(["classifier"], __doc__))
