"""Each feature on the usual number of rows and on ten times as many: time should grow tenfold, and memory hardly.

python -m benchmarks.tenfold

The models are small and random, so that a cost of promptlab's own which grows too fast is not hidden behind theirs.
"""

import argparse
import random
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

import promptlab as pl
from benchmarks.random_model import write_masked_model, write_model, write_seq2seq_model
from benchmarks.results import describe_run
from benchmarks.timing import get_peak_mb, time_call
from benchmarks.workers import WorkerPool
from promptlab.core.files import write_json
from promptlab.data.sources import load_bundled

Work = Callable[[], Any]
SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 514,
}
VOCAB_SIZE = 4000


def generate_texts(row_count: int, length: int = 20) -> list[str]:
    words = " ".join(load_bundled("reviews")["text"]).split()
    rng = random.Random(length)
    return [" ".join(rng.choices(words, k=length)) for _ in range(row_count)]


def generate_labelled_texts(row_count: int) -> tuple[list[str], list[str]]:
    return generate_texts(row_count), ["bad", "good"] * (row_count // 2)


def generate_questions(row_count: int) -> list[dict[str, Any]]:
    return [
        {"question": q, "passages": [p], "answers": p.split()[:1]}
        for q, p in zip(generate_texts(row_count, 8), generate_texts(row_count, 100))
    ]


def prepare_reading(directory: Path, row_count: int) -> Work:
    pl.write_table(
        directory / "rows.csv", pd.DataFrame(zip(*generate_labelled_texts(row_count)), columns=["text", "label"])
    )
    return lambda: pl.load_task(directory / "rows.csv", None)


def prepare_controlpe(directory: Path, row_count: int) -> Work:
    dial = pl.ControlPE(directory / "llama")
    prompts = generate_texts(row_count)

    def work() -> None:
        dial.train("short", dial.distill(prompts, "Be brief.", max_new_tokens=16), epochs=1)
        dial.sweep(prompts, {"short": [0, 1]}, max_new_tokens=16)

    return work


def build_classifier_preparation(kind: Any, model: str) -> Callable[[Path, int], Work]:
    def prepare(directory: Path, row_count: int) -> Work:
        classifier = kind(directory / model, steps=row_count // 16, batch_size=16)
        rows = generate_labelled_texts(row_count)
        return lambda: classifier.fit(*rows).predict(rows[0])

    return prepare


def prepare_udg(directory: Path, row_count: int) -> Work:
    generator = pl.LocalGenerator(directory / "llama")
    student = pl.ManualPrompt(directory / "roberta", steps=1)
    settings = {"task": "Reviews.", "labels": {"bad": "Bad:", "good": "Good:"}, "max_new_tokens": 16}
    method = pl.UDG(generator, **settings, n_per_class=row_count // 2, classifier=student)
    unlabelled_texts = generate_texts(row_count)
    return lambda: method.fit(unlabelled_texts)


def prepare_prca(directory: Path, row_count: int) -> Work:
    adapter = pl.PRCA(directory / "t5")
    rows = generate_questions(row_count)

    def work() -> None:
        adapter.fit_extraction(rows, rows[: row_count // 10], epochs=1)
        adapter.fit_reward(rows, lambda prompts: prompts, rows[: row_count // 10], max_tokens=16)
        adapter.compress([row["question"] for row in rows], [row["passages"] for row in rows])

    return work


FEATURES = {
    "read and split a file": (prepare_reading, 10_000),
    "ControlPE: distil, train, sweep": (prepare_controlpe, 320),
    "PCP: fit, predict": (build_classifier_preparation(pl.PCP, "roberta"), 480),
    "prompt tuning: fit, predict": (build_classifier_preparation(pl.PromptTuning, "t5"), 480),
    "UDG: generate, fit": (prepare_udg, 400),
    "PRCA: both stages, compress": (prepare_prca, 80),
}


def measure_feature(feature: str, directory: Path, row_count: int) -> tuple[float, int]:
    with warnings.catch_warnings(action="ignore"):  # that a random model learns nothing
        seconds, _ = time_call(FEATURES[feature][0](directory, row_count))
    return seconds, get_peak_mb()


def write_models(directory: Path) -> None:
    write_model(directory / "llama", "llama", VOCAB_SIZE, **SHAPE)
    write_masked_model(directory / "roberta", "roberta", VOCAB_SIZE, **SHAPE)
    write_seq2seq_model(directory / "t5", "t5", VOCAB_SIZE, d_model=128, d_ff=512, d_kv=32, num_layers=2, num_heads=4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    output_directory = parser.parse_args().out
    rows = []
    with tempfile.TemporaryDirectory() as directory, WorkerPool() as pool:
        pool.run(write_models, Path(directory))
        for feature, (_, row_count) in FEATURES.items():
            seconds, peaks = zip(
                *(pool.run(measure_feature, feature, Path(directory), size) for size in (row_count, 10 * row_count))
            )
            rows.append(
                {"feature": feature, "rows": row_count, "seconds": [round(s, 2) for s in seconds], "peak_mb": peaks}
            )
    header = describe_run("python -m benchmarks.tenfold", "small random models")
    write_json(output_directory / "tenfold.json", header | {"rows": rows})
    print(pd.DataFrame(rows).to_string(index=False))
