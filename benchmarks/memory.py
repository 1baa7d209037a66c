"""Each method's peak memory on a CUDA GPU, at a profile's sizes and with texts of the greatest length it reads.

python -m benchmarks.memory gpu --as-t4

Memory is limited to 80 GB. With --as-t4, any GPU is limited to a T4's memory and uses a T4's precision.
`benchmarks.real_shapes` writes stand-ins for the models.
"""

import argparse
import itertools
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import promptlab as pl
from benchmarks.gpu_limits import emulate_t4, limit_memory
from benchmarks.real_shapes import get_largest_t5
from benchmarks.results import describe_run
from benchmarks.workers import WorkerError, WorkerPool
from promptlab.classification.estimator import Classifier
from promptlab.core.files import write_json
from promptlab.data.sources import load_bundled
from promptlab.experiments.profiles import Profile, get_profile

MAX_BYTES = 80e9
STEP_COUNT = 3


def generate_texts(text_count: int, word_count: int) -> list[str]:
    """No two have a common prefix, so none shares its tokens with another."""
    words = itertools.cycle(" ".join(load_bundled("document_questions")["passage"].unique()).split())
    return [f"{index} " + " ".join(itertools.islice(words, word_count)) for index in range(text_count)]


def run_controlpe(profile: Profile) -> None:
    settings = profile.controlpe
    dial = pl.ControlPE(settings.chat_model)
    questions = generate_texts(settings.n_sweep, 40)
    pairs = dial.distill(questions, "Be brief.", max_new_tokens=settings.max_new_tokens)
    pairs["answer"] = generate_texts(len(pairs), settings.max_new_tokens // 2)
    dial.train("short", pairs, **settings.training | {"epochs": 1})
    dial.sweep(questions, {"short": [0, 0.5, 1]}, max_new_tokens=settings.max_new_tokens)


def run_classifier(create_classifier: Callable[[Profile], Classifier], profile: Profile) -> None:
    examples = (generate_texts(64, 300), ["no", "yes"] * 32)
    classifier = create_classifier(profile).set_params(steps=STEP_COUNT)
    classifier.fit(*examples, dev=examples).predict(generate_texts(200, 300))


def run_udg(profile: Profile) -> None:
    udg = pl.UDG(
        pl.LocalGenerator(profile.udg.generator),
        task="Reviews.",
        labels={"no": "A bad review:", "yes": "A good review:"},
        classifier=pl.ManualPrompt(profile.udg.classifier, steps=STEP_COUNT, batch_size=16),
        n_per_class=300,
        max_new_tokens=profile.udg.max_new_tokens,
    )
    udg.fit(generate_texts(200, 100))


def run_prca(profile: Profile) -> None:
    settings = profile.prca
    questions = generate_texts(128, 10)
    passages = iter(generate_texts(len(questions) * settings.k, 200))
    examples = [
        {"question": question, "passages": list(itertools.islice(passages, settings.k)), "answers": ["of"]}
        for question in questions
    ]
    adapter = pl.PRCA(settings.adapter, window=settings.window).fit_extraction(examples[:24], examples[:8], epochs=1)
    reader = pl.LocalGenerator(settings.readers[1], max_new_tokens=16)
    adapter.fit_reward(examples[:16], reader, examples[:8]).evaluate(examples, reader)


CLASSIFIERS: dict[str, Callable[[Profile], Classifier]] = {
    "PCP": lambda profile: pl.PCP(profile.pcp.model),
    "LM-BFF": lambda profile: pl.LMBFF(profile.pcp.model, proposer=profile.pcp.proposer),
    "prompt tuning": lambda profile: pl.PromptTuning(get_largest_t5(profile), **profile.tuning.prompt),
    "full tuning": lambda profile: pl.FullTuning(get_largest_t5(profile), batch_size=profile.tuning.batch_size),
}
WORKLOADS = {
    "ControlPE": run_controlpe,
    **{name: partial(run_classifier, create_classifier) for name, create_classifier in CLASSIFIERS.items()},
    "UDG": run_udg,
    "PRCA": run_prca,
}


def measure_peak_gb(work: str, profile_name: str, as_t4: bool) -> float:
    """Reserved memory, since the CUDA graphs' pools hold more than the live tensors."""
    if as_t4:
        emulate_t4()
    else:
        limit_memory(MAX_BYTES)
    with warnings.catch_warnings(action="ignore"):  # that a few steps learned nothing
        WORKLOADS[work](get_profile(profile_name))
    return round(torch.cuda.max_memory_reserved() / 1e9, 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("profile", choices=["gpu", "paper"])
    parser.add_argument("--as-t4", action="store_true")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each method")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("This measures a CUDA GPU, and torch finds none.")
    command = f"python -m benchmarks.memory {arguments.profile}" + " --as-t4" * arguments.as_t4
    header = describe_run(command, "the profile's", "float16" if arguments.as_t4 else None)
    rows = []
    with WorkerPool(len(arguments.only)) as pool:
        for work in arguments.only:
            try:
                peak_gb = pool.run(measure_peak_gb, work, arguments.profile, arguments.as_t4, timeout=arguments.timeout)
                rows.append({"work": work, "peak_gb": peak_gb})
            except WorkerError as error:
                rows.append({"work": work, "error": str(error)})
            print(rows[-1], flush=True)
            write_json(arguments.out / f"memory-{arguments.profile}.json", header | {"rows": rows})
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
