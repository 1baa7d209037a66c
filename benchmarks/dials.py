"""Three ways to get a brevity dial from one prompt: ControlPE, activation steering, and mixing logits.

    make bench-dials      # repeng needs numpy 1, so make installs it in a directory of its own

All three decode with transformers' `generate` on the same questions, so their costs per token can be compared.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from repeng import ControlModel, ControlVector, DatasetEntry
from torch import Tensor

import promptlab as pl
from benchmarks import peers
from benchmarks.controlpe_speed import DIAL_SETTINGS, SHORT_PROMPT
from benchmarks.peers import ReferenceModel
from benchmarks.results import FORMAT_VERSION
from promptlab.controlpe.data import load_instructions
from promptlab.controlpe.templates import PLAIN_TEMPLATE, format_messages
from promptlab.core import devices
from promptlab.core.files import write_json
from promptlab.evaluation.metrics import compute_fact_recall, compute_repetition

STRENGTHS = (0.25, 0.5, 0.75, 1.0)
MAX_NEW_TOKENS = 80
TEST_COUNT = 32
TUNING_COUNT = 12
Answers = list[list[int]]


def encode_questions(reference: ReferenceModel, questions: pd.DataFrame, prompt: str = "") -> list[list[int]]:
    return peers.encode_chat(reference.tokenizer, format_messages(questions, PLAIN_TEMPLATE, prompt))


def generate_with_mixed_logits(
    reference: ReferenceModel, questions: pd.DataFrame, strength: float, max_new_tokens: int = MAX_NEW_TOKENS
) -> Answers:
    """z = z_plain + λ·(z_prompted − z_plain). Each answer takes two rows, which are fed the same tokens."""

    def mix_logits(_: Tensor, logits: Tensor) -> Tensor:
        plain, prompted = logits.chunk(2)
        return plain.lerp(prompted, strength).repeat(2, 1)

    both = encode_questions(reference, questions) + encode_questions(reference, questions, SHORT_PROMPT)
    return peers.generate_ids(reference, both, max_new_tokens, logits_processor=[mix_logits])[: len(questions)]


def generate_with_steering(
    reference: ReferenceModel,
    vector: Any,
    layers: range,
    scale: float,
    questions: pd.DataFrame,
    strength: Any,
    max_new_tokens: int = MAX_NEW_TOKENS,
) -> Answers:
    """Add the vector to these layers' outputs. `strength` is one number, or one for each question."""
    control = ControlModel(reference.model, list(layers))
    per_row = scale * np.reshape(strength, (-1, 1, 1))
    control.set_raw_control(
        {n: reference.model.lm_head.weight.new_tensor(per_row * vector.directions[n]) for n in layers}
    )
    try:
        return peers.generate_ids(reference, encode_questions(reference, questions), max_new_tokens)
    finally:
        control.unwrap()


def list_steering_candidates(
    reference: ReferenceModel, pairs: pd.DataFrame, tune: pd.DataFrame
) -> Iterator[tuple[Any, dict]]:
    """repeng's recipe: contrast the same answer's start with and without the prompt. Then try layers and scales."""
    contrasts = []
    for i, (plain, short, answer) in enumerate(
        zip(encode_questions(reference, pairs), encode_questions(reference, pairs, SHORT_PROMPT), pairs["answer"])
    ):
        ids = reference.tokenizer.encode(answer, add_special_tokens=False)
        start = ids[: len(ids) * (i % 4 + 1) // 4]
        contrasts.append(DatasetEntry(*(reference.tokenizer.decode(prompt + start) for prompt in (short, plain))))
    depth = reference.model.config.num_hidden_layers
    scales = [1, 2, 4, 8]
    for method in ("pca_diff", "pca_center"):
        vector = ControlVector.train(reference.model, reference.tokenizer, contrasts, method=method)
        for layers in (range(depth // 3, 2 * depth // 3), range(depth // 2, depth - 2)):
            answers = generate_with_steering(
                reference, vector, layers, 1, pd.concat([tune] * len(scales)), np.repeat(scales, len(tune))
            )
            for i, scale in enumerate(scales):
                scores = score_answers(reference, tune, answers[i * len(tune) : (i + 1) * len(tune)]).mean()
                settings = {"method": method, "layers": [layers[0], layers[-1]], "scale": scale, **scores.round(3)}
                yield partial(generate_with_steering, reference, vector, layers, scale), settings


def score_answers(reference: ReferenceModel, questions: pd.DataFrame, answers: Answers) -> pd.DataFrame:
    texts = [reference.decode_tokens(ids) for ids in answers]
    facts = map(compute_fact_recall, texts, questions["facts"])
    return pd.DataFrame(
        {"tokens": map(len, answers), "facts_kept": facts, "repetition": map(compute_repetition, texts)}
    )


def measure_token_cost(answer: Callable[..., Answers], questions: pd.DataFrame) -> float:
    """Milliseconds for one more token in one row: 33 steps less 1, at a strength so low that the batch runs on."""

    def time_generation(max_new_tokens: int) -> float:
        start_time = time.perf_counter()
        assert max(map(len, answer(questions, 0.01, max_new_tokens=max_new_tokens))) == max_new_tokens
        return time.perf_counter() - start_time

    return 1000 * (time_generation(33) - time_generation(1)) / 32 / len(questions)


def select_rows_with_facts(table: pd.DataFrame, row_count: int) -> pd.DataFrame:
    return table[table["facts"].map(bool)].head(row_count).reset_index(drop=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs"))
    output_directory = parser.parse_args(arguments).out
    size = DIAL_SETTINGS
    splits = load_instructions()
    test = select_rows_with_facts(splits.test, TEST_COUNT)
    tune = select_rows_with_facts(splits.calibration, TUNING_COUNT)
    dial = pl.ControlPE(size.chat_model, cache=output_directory / "cache")
    pairs = dial.distill(splits.train, SHORT_PROMPT, max_new_tokens=size.max_new_tokens)
    dial.train("short", pairs, **size.training)
    reference = ReferenceModel(size.chat_model)
    with_peft = ReferenceModel(size.chat_model)
    peers.load_adapters(with_peft, {"short": dial.export(output_directory / "bench" / "dials", {"short": 1})})

    def generate_with_lora(questions: pd.DataFrame, strength: float, max_new_tokens: int = MAX_NEW_TOKENS) -> Answers:
        peers.set_strengths(with_peft.model, {"short": strength})
        return peers.generate_ids(with_peft, encode_questions(reference, questions), max_new_tokens)

    # Steering has no natural "full strength". Take the setting with the shortest answers that still keep half
    # of the facts that the best setting keeps, on calibration questions.
    tried = list(list_steering_candidates(reference, pairs.head(64), tune))
    floor = max(settings["facts_kept"] for _, settings in tried) / 2
    steer, chosen = min((c for c in tried if c[1]["facts_kept"] >= floor), key=lambda c: c[1]["tokens"])

    plain = score_answers(
        reference, test, peers.generate_ids(reference, encode_questions(reference, test), MAX_NEW_TOKENS)
    )
    methods = {
        "ControlPE": generate_with_lora,
        "activation steering": steer,
        "mixing logits": partial(generate_with_mixed_logits, reference),
    }
    scores = {}
    costs = {}
    for name, answer in methods.items():
        scores[name, 0.0] = plain
        scores |= {(name, strength): score_answers(reference, test, answer(test, strength)) for strength in STRENGTHS}
        costs[name] = round(measure_token_cost(answer, test.head(32)), 2)
    table = pd.concat(scores, names=["method", "strength", "row"]).reset_index().round(3)
    table.to_csv(output_directory / "bench" / "dials.csv", index=False, encoding="utf-8")
    about = {
        "format_version": FORMAT_VERSION,
        "command": "make bench-dials",
        "model": size.chat_model,
        "hardware": devices.describe_device(reference.model.device),
        "max_new_tokens": MAX_NEW_TOKENS,
        "ms_per_token": costs,
        "steering_chosen": chosen,
        "steering_tried": [settings for _, settings in tried],
    }
    write_json(output_directory / "bench" / "dials.json", about)
    print(table.drop(columns="row").groupby(["method", "strength"]).mean().round(2), costs, chosen, sep="\n")


if __name__ == "__main__":
    main()
