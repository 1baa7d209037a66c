"""ControlPE against transformers, peft and TRL: distilling, training, a sweep of one dial and a grid of two.

python -m benchmarks.controlpe_speed

`--data` names the instructions. The grid always uses the bundled questions about passages.
"""

import dataclasses
import functools
import json
import math
import sys
from functools import partial
from typing import Any

import pandas as pd
import peft
import torch
import transformers

from benchmarks import peers, roofline
from benchmarks.harness import Contender, Options, Workload, run_benchmarks
from benchmarks.real_shapes import has_random_weights
from benchmarks.timing import Row, Run
from promptlab.controlpe import ControlPE
from promptlab.controlpe.data import load_document_questions, load_instructions
from promptlab.controlpe.pairs import collate_examples, tokenize_pairs
from promptlab.controlpe.templates import PLAIN_TEMPLATE, format_messages
from promptlab.core import paths
from promptlab.core.batching import move_batch
from promptlab.core.files import write_file
from promptlab.course.notebooks import find_notebooks, read_parameters
from promptlab.experiments.profiles import get_profile

CPU_MODEL = get_profile("cpu").controlpe.chat_model
GPU_MODEL = get_profile("gpu").controlpe.chat_model
DATA = "bundled"
SIZES = {  # questions
    "one": {"distill": 1, "train": 1, "sweep": 1},
    "small": {"distill": 16, "train": 16, "sweep": 3, "grid": 2},
    "large": {"distill": 160, "train": 160, "sweep": 30},
    "gpu": {"distill": 768, "train": 768, "sweep": 64, "grid": 12},
    "equality": {"distill": 16, "sweep": 4},
}
# For the dials that the sweep, the grid and `benchmarks.dials` use.
DIAL_SETTINGS = dataclasses.replace(get_profile("cpu").controlpe, n_train=320, batch_size=16)
FUSION = read_parameters(find_notebooks(["06"])[0])  # the course's own prompts and template
SHORT_PROMPT = FUSION["short_prompt"]
MAX_NEW_TOKENS = {"distill": 128, "sweep": 128, "grid": 48}
GRIDS = {
    "sweep": {"short": [0, 0.2, 0.4, 0.6, 0.8, 1]},
    "grid": dict.fromkeys(["short", "refuse"], [0, 1 / 3, 2 / 3, 1]),
}
BATCH_SIZE = 16
LEARNING_RATE = 1e-3
LORA = {"task_type": "CAUSAL_LM", "r": 16, "lora_alpha": 32}  # ControlPE's defaults


def load_questions(work: str, options: Options) -> pd.DataFrame:
    count = SIZES[options.size][work]
    if work != "grid":
        splits = load_instructions(options.data)
        return (splits.test if work == "sweep" else splits.train).head(count)
    test = load_document_questions("bundled").test
    # The small size is our worst case: no two questions share a passage.
    return (test.drop_duplicates("passage") if options.size == "small" else test).head(count)


def list_messages(work: str, options: Options) -> list[str]:
    template = FUSION["template"] if work == "grid" else PLAIN_TEMPLATE
    return format_messages(load_questions(work, options), template, SHORT_PROMPT if work == "distill" else "")


def write_inputs(options: Options) -> None:
    """Write the training pairs, and the adapters "short" and "refuse"."""
    if has_random_weights(options.model):
        write_random_inputs(options)
        return
    settings = DIAL_SETTINGS
    dial = ControlPE(options.model, dtype=options.dtype, cache=paths.USER_CACHE / "benchmarks")
    questions = load_instructions(options.data).train.head(max(settings.n_train, SIZES[options.size].get("train", 0)))
    pairs = dial.distill(questions, SHORT_PROMPT, max_new_tokens=settings.max_new_tokens)
    write_file(options.input_directory / "pairs.json", pairs.to_json(orient="records"))
    dial.train("short", pairs.head(settings.n_train), **settings.training)
    questions = load_document_questions("bundled").train.head(24)
    pairs = dial.distill(questions, FUSION["refuse_prompt"], template=FUSION["template"], max_new_tokens=48)
    dial.train("refuse", pairs, **settings.brief_training)
    for name in dial.dials:
        dial.export(options.input_directory / name, {name: 1})


def write_random_inputs(options: Options) -> None:
    """Training would undo a random model's calibrated lengths, so its adapters are random too."""
    reference = peers.ReferenceModel(options.model, options.dtype)
    if "train" in SIZES[options.size]:
        questions = load_questions("train", options)[["question"]]
        prompts = peers.encode_chat(reference.tokenizer, list(questions["question"]))
        config = peers.build_generation_config(reference, MAX_NEW_TOKENS["distill"])
        outputs = peers.generate_in_batches(reference, prompts, config, 384)
        pairs = questions.assign(answer=list(map(reference.decode_tokens, outputs)))
        write_file(options.input_directory / "pairs.json", pairs.to_json(orient="records"))
    for seed, name in enumerate(GRIDS["grid"]):
        torch.manual_seed(seed)
        model = peft.get_peft_model(reference.model, peft.LoraConfig(**LORA, init_lora_weights=False))
        model.save_pretrained(options.input_directory / name, save_embedding_layers=False)
        model.unload()
        vars(reference.model).pop("peft_config", None)


def summarize_answers(work: str, options: Options, answers: list[str], lengths: list[int]) -> Row:
    prompts = peers.encode_chat(transformers.AutoTokenizer.from_pretrained(options.model), list_messages(work, options))
    prompts *= len(answers) // len(prompts)
    quartiles = pd.Series(lengths).quantile([0.25, 0.5, 0.75]).round().astype(int).tolist()
    row = {"outputs": answers, "tokens": sum(lengths), "length quartiles": quartiles}
    return row | roofline.estimate_generation(options.model, options.dtype, prompts, lengths)


def prepare_our_generation(work: str, options: Options) -> Run:
    dial = ControlPE(options.model, dtype=options.dtype)
    questions = load_questions(work, options)
    for name in GRIDS.get(work, ()):
        dial.load_adapter(name, options.input_directory / name)
    settings = {"max_new_tokens": MAX_NEW_TOKENS[work]}
    settings["template"] = FUSION["template"] if work == "grid" else PLAIN_TEMPLATE

    def run() -> Any:
        if work == "distill":
            table = dial.distill(questions, SHORT_PROMPT, **settings)
        else:
            table = dial.sweep(questions, GRIDS[work], **settings)
        return lambda: summarize_answers(work, options, table["answer"].tolist(), table["tokens"].tolist())

    return run


def prepare_peer_generation(work: str, options: Options, generate: peers.Generate | None) -> Run:
    """Without `generate`, the sweep uses peft's mixed-adapter batches."""
    reference = peers.ReferenceModel(options.model, options.dtype)
    messages = list_messages(work, options)
    grid = GRIDS.get(work)
    model = grid and peers.load_adapters(reference, {name: options.input_directory / name for name in grid})

    def run() -> Any:
        prompts = peers.encode_chat(reference.tokenizer, messages)
        config = peers.build_generation_config(reference, MAX_NEW_TOKENS[work])
        if generate is None:
            outputs = peers.sweep_mixed(model, reference, prompts, grid, config, get_peer_batch_size(options))
        elif grid:
            outputs = peers.sweep_merged(model, reference, prompts, grid, config, generate)
        else:
            outputs = generate(reference, prompts, config)
        answers = list(map(reference.decode_tokens, outputs))
        return lambda: summarize_answers(work, options, answers, list(map(len, outputs)))

    return run


def load_pairs(options: Options) -> pd.DataFrame:
    pairs = json.loads((options.input_directory / "pairs.json").read_bytes())
    return pd.DataFrame(pairs[: SIZES[options.size]["train"]])


@torch.no_grad()
def summarize_training(dial: ControlPE, options: Options) -> Row:
    """Report the trained adapter's loss on the first pairs."""
    examples = tokenize_pairs(dial.causal_lm, load_pairs(options))
    device = dial.causal_lm.device
    batches = [move_batch(batch, device) for batch in collate_examples(examples[:32], device)]
    loss = sum(dial.dials["short"].compute_loss(batch).item() for batch in batches)
    prompt_tokens = sum(len(example.prompt_ids) for example in examples)
    answer_tokens = sum(len(example.answer_ids) for example in examples)
    step_count = math.ceil(len(examples) / BATCH_SIZE)
    cost = roofline.estimate_training(
        options.model, options.dtype, step_count, prompt_tokens, answer_tokens, frozen=True
    )
    return {"loss": round(loss, 3)} | cost


def prepare_our_training(options: Options) -> Run:
    dial = ControlPE(options.model, dtype=options.dtype)
    pairs = load_pairs(options)

    def run() -> Any:
        dial.train("short", pairs, epochs=1, batch_size=BATCH_SIZE, learning_rate=LEARNING_RATE)
        return partial(summarize_training, dial, options)

    return run


def prepare_trl_training(options: Options, compiled: bool = False, **settings: Any) -> Run:
    """`SFTTrainer` on the same tokens with the same schedule. A second call trains with the same trainer again."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    examples = tokenize_pairs(ControlPE(options.model, dtype=options.dtype).causal_lm, load_pairs(options))
    rows = [
        {"input_ids": prompt_ids + answer_ids, "completion_mask": [0] * len(prompt_ids) + [1] * len(answer_ids)}
        for prompt_ids, answer_ids, *_ in examples
    ]
    if compiled:  # one shape, so one compilation and one CUDA graph. The chunked loss has data-dependent shapes.
        settings |= {"pad_to_multiple_of": max(len(row["input_ids"]) for row in rows), "loss_type": "nll"}
    reference = peers.ReferenceModel(options.model, options.dtype)

    @functools.cache
    def build_trainer() -> SFTTrainer:
        config = SFTConfig(
            num_train_epochs=1,
            per_device_train_batch_size=BATCH_SIZE,
            learning_rate=LEARNING_RATE,
            completion_only_loss=True,
            gradient_checkpointing=False,
            max_length=None,
            **peers.build_trainer_settings(options, compiled) | settings,
        )
        model = peft.get_peft_model(reference.model, peft.LoraConfig(**LORA))
        return SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=reference.tokenizer)

    def summarize() -> Row:
        directory = options.input_directory / "trl"
        build_trainer().model.save_pretrained(directory, save_embedding_layers=False)
        dial = ControlPE(options.model, dtype=options.dtype)
        dial.load_adapter("short", directory)
        return summarize_training(dial, options)

    def run() -> Any:
        build_trainer().train()
        return summarize

    return run


def get_peer_batch_size(options: Options) -> int:
    return 384 if options.size == "gpu" else 64  # smaller batches are slower


def list_contenders(work: str, options: Options) -> list[Contender]:
    if work == "train":
        trl = partial(prepare_trl_training, options)
        contenders = [
            Contender("promptlab", partial(prepare_our_training, options), is_peer=False),
            Contender("SFTTrainer, grouped by length", partial(trl, train_sampling_strategy="group_by_length")),
            Contender("SFTTrainer, padding-free", partial(trl, padding_free=True)),
        ]
        if options.size == "gpu":
            contenders.append(Contender("SFTTrainer, compiled", partial(trl, compiled=True), compiled=True))
        return contenders
    contenders = [Contender("promptlab", partial(prepare_our_generation, work, options), is_peer=False)]
    peer = partial(prepare_peer_generation, work, options)
    if work in GRIDS:
        contenders.append(Contender("mixed adapters, generate", partial(peer, None)))
    for name, generate in peers.list_generators(options, get_peer_batch_size(options)).items():
        full_name = f"merged, {name}" if work in GRIDS else name
        contenders.append(Contender(full_name, partial(peer, generate), compiled=name.endswith("compiled")))
    return contenders


def list_workloads(options: Options) -> list[Workload]:
    return [
        Workload(work, len(load_questions(work, options)), list_contenders(work, options))
        for work in SIZES[options.size]
    ]


if __name__ == "__main__":
    sys.exit(run_benchmarks(["controlpe"], __doc__))
