"""Prompt tuning on a T5 against peft: training, prediction, and prediction with five prompts.

python -m benchmarks.prompt_speed

Training includes loading the model, except in a compiled peer's warm call. peft predicts with `generate`, for as many
tokens as the longest label has.
"""

import functools
import math
import sys
from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import peft
import torch
import transformers

from benchmarks import peers, roofline
from benchmarks.harness import Contender, Options, Workload, run_benchmarks
from benchmarks.real_shapes import has_random_weights
from benchmarks.timing import Row, Run
from promptlab.core import devices
from promptlab.core.batching import IGNORE_INDEX, pad_sequences
from promptlab.data.tasks import Task, load_task
from promptlab.experiments.profiles import get_profile
from promptlab.training.trainer import TrainingArguments, sample_batches
from promptlab.tuning import PromptTuning

CPU_MODEL = get_profile("cpu").tuning.models[0]
GPU_MODEL = get_profile("gpu").tuning.models[0]
DATA = "subj"
SIZES = {  # training steps, texts to predict
    "one": (1, 1),
    "small": (2, 32),
    "large": (20, 320),
    "gpu": (200, 2000),
    "equality": (3, 0),
}
BATCH_SIZE = 16
PROMPT_LENGTH = 20
MEMBER_COUNT = 5
PRETRAINING_STEPS = 12  # enough for a prompt to generate a valid label


def load_sized_task(options: Options) -> Task:
    return load_task(options.data, None, n_test=SIZES[options.size][1] or 1)


def fit_prompts(task: Task, options: Options, step_count: int, prompt_count: int = 1) -> PromptTuning:
    train = task.head(max(step_count, 1) * BATCH_SIZE).train
    classifier = PromptTuning(
        options.model,
        steps=step_count,
        batch_size=BATCH_SIZE,
        prompt_length=PROMPT_LENGTH,
        n_prompts=prompt_count,
        dtype=options.dtype,
    )
    return classifier.fit(train["text"], train["label"])


def write_inputs(options: Options) -> None:
    """Write the prompt that training starts from, and the prompts that both sides predict with."""
    task = load_sized_task(options)
    directory = options.input_directory
    single = fit_prompts(task, options, 0)
    single.export(directory / "start")
    ensemble = fit_prompts(task, options, 0 if has_random_weights(options.model) else PRETRAINING_STEPS, MEMBER_COUNT)
    ensemble.save(directory / f"prompts-{MEMBER_COUNT}")
    for member in range(MEMBER_COUNT):
        ensemble.export(directory / f"member-{member}", member)
    single.prompts_.data.copy_(ensemble.prompts_[:1])
    single.save(directory / "prompts-1")


def count_tokens(options: Options, texts: Any) -> int:
    return sum(map(len, transformers.AutoTokenizer.from_pretrained(options.model)(list(texts))["input_ids"]))


def summarize_training(losses: list[float], task: Task, options: Options) -> Row:
    train = task.head(len(losses) * BATCH_SIZE).train
    input_tokens = count_tokens(options, train["text"]) + PROMPT_LENGTH * len(train)
    label_tokens = count_tokens(options, train["label"])
    cost = roofline.estimate_training(
        options.model, options.dtype, len(losses), input_tokens, label_tokens, frozen=True
    )
    return {"first loss": round(losses[0], 3), "last loss": round(losses[-1], 3)} | cost


def prepare_our_training(options: Options) -> Run:
    task = load_sized_task(options)
    return lambda: partial(
        summarize_training, fit_prompts(task, options, SIZES[options.size][0]).losses_, task, options
    )


def prepare_peft_training(options: Options, compiled: bool = False) -> Run:
    """A bare loop, which is faster than `Trainer`, with our initial prompt, batches, schedule and gradient scaling."""
    task = load_sized_task(options)
    step_count = SIZES[options.size][0]
    train = task.head(step_count * BATCH_SIZE).train
    arguments = TrainingArguments(step_count, BATCH_SIZE, PromptTuning.learning_rate)
    warmup_steps = math.ceil(step_count / 10)
    device = devices.choose_device()

    @functools.cache
    def load_model() -> tuple[peft.PeftModel, Any]:
        reference = peers.ReferenceModel(options.model, options.dtype)
        model = peft.PeftModel.from_pretrained(reference.model, options.input_directory / "start")
        if compiled:
            model.compile(backend=options.compile_backend, mode=peers.get_compile_mode(options))
        return model, reference.tokenizer

    def get_lr_multiplier(step: int) -> float:
        return min((step + 1) / warmup_steps, (step_count - step) / max(1, step_count - warmup_steps))

    def run() -> Any:
        model, tokenizer = load_model()
        sequences = tokenizer(list(train["text"]))["input_ids"]
        labels = pad_sequences(tokenizer(list(train["label"]))["input_ids"], IGNORE_INDEX)
        length = max(map(len, sequences)) if compiled else 0  # one shape, so one compilation and one CUDA graph
        prompt = model.prompt_encoder["default"].embedding.weight.requires_grad_()
        optimizer = torch.optim.AdamW([prompt], arguments.learning_rate, weight_decay=0.0, fused=True)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, get_lr_multiplier)
        losses = []
        for indices in sample_batches(range(len(train)), arguments):
            inputs = peers.pad_batch(tokenizer, [sequences[index] for index in indices], device, length=length)
            loss = model(**inputs, labels=labels[indices].to(device)).loss
            loss.backward()
            losses.append(loss.detach().clone())
            prompt.grad = prompt.grad / prompt.grad.norm()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        return partial(summarize_training, torch.stack(losses).tolist(), task, options)

    return run


def summarize_prediction(labels: list[str], task: Task, options: Options, member_count: int) -> Row:
    input_tokens = member_count * (count_tokens(options, task.test["text"]) + PROMPT_LENGTH * len(labels))
    label_tokens = member_count * count_tokens(options, task.test["label"])
    cost = roofline.estimate_prediction(options.model, options.dtype, input_tokens, label_tokens)
    return cost if has_random_weights(options.model) else cost | {"outputs": labels}  # peft then writes no valid label


def prepare_our_prediction(options: Options, member_count: int) -> Run:
    task = load_sized_task(options)
    classifier = PromptTuning.load(options.input_directory / f"prompts-{member_count}")
    texts = list(task.test["text"])
    return lambda: partial(summarize_prediction, classifier.predict(texts).tolist(), task, options, member_count)


def prepare_peft_prediction(options: Options, member_count: int, batch_size: int, compiled: bool = False) -> Run:
    task = load_sized_task(options)
    reference = peers.ReferenceModel(options.model, options.dtype)
    tokenizer = reference.tokenizer
    model = peft.PeftModel.from_pretrained(reference.model, options.input_directory / "member-0", "0")
    for member in range(1, member_count):
        model.load_adapter(options.input_directory / f"member-{member}", str(member))
    if compiled:  # a label has two or three tokens, so the encoder does most of the work
        reference.model.get_encoder().compile(backend=options.compile_backend, dynamic=True)
    max_new_tokens = max(map(len, tokenizer(sorted(set(task.train["label"])))["input_ids"]))

    @torch.no_grad()
    def run() -> Any:
        sequences = tokenizer(list(task.test["text"]))["input_ids"]
        votes = np.empty((len(sequences), member_count), object)
        for member in range(member_count):
            model.set_adapter(str(member))
            for indices in peers.batch_by_length(sequences, batch_size):
                inputs = peers.pad_batch(tokenizer, [sequences[index] for index in indices], reference.model.device)
                output = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
                votes[indices, member] = tokenizer.batch_decode(output, skip_special_tokens=True)
        labels = [Counter(row).most_common(1)[0][0] for row in votes]
        return partial(summarize_prediction, labels, task, options, member_count)

    return run


def list_workloads(options: Options) -> list[Workload]:
    step_count, max_text_count = SIZES[options.size]
    training = [
        Contender("promptlab", partial(prepare_our_training, options), is_peer=False),
        Contender("peft", partial(prepare_peft_training, options)),
    ]
    if options.size == "gpu":
        training.append(Contender("peft, compiled", partial(prepare_peft_training, options, True), compiled=True))
    workloads = [Workload("train", step_count * BATCH_SIZE, training)]
    if not max_text_count:
        return workloads
    text_count = len(load_sized_task(options).test)
    batch_sizes = sorted({min(text_count, size) for size in ([512] if options.size == "gpu" else [16, 64])})
    for work, member_count in {"predict": 1, "ensemble": MEMBER_COUNT}.items():
        peer = partial(prepare_peft_prediction, options, member_count)
        contenders = [Contender("promptlab", partial(prepare_our_prediction, options, member_count), is_peer=False)]
        contenders += [Contender(f"peft, batch {size}", partial(peer, size)) for size in batch_sizes]
        if options.size == "gpu":
            contenders.append(Contender("peft, compiled", partial(peer, batch_sizes[-1], True), compiled=True))
        workloads.append(Workload(work, text_count, contenders))
    return workloads


if __name__ == "__main__":
    sys.exit(run_benchmarks(["prompt"], __doc__))
