"""UDG's generation against batched `generate` and continuous batching, on the same prompts.

python -m benchmarks.udg_speed

Samples differ between contenders, so each row gives the number of characters generated. A single text is generated
greedily, or chance would decide its length. So are the texts of the equality check.
"""

import json
import math
import sys
from functools import partial
from typing import Any

import transformers

from benchmarks import peers, roofline
from benchmarks.harness import Contender, Options, Workload, run_benchmarks
from benchmarks.timing import Row, Run
from promptlab.core.files import write_json
from promptlab.data.tasks import load_task
from promptlab.experiments.profiles import get_profile
from promptlab.generation.base import get_first_line
from promptlab.generation.local import LocalGenerator
from promptlab.udg import UDG, get_descriptions

CPU_MODEL = get_profile("cpu").udg.generator
GPU_MODEL = get_profile("gpu").udg.generator
DATA = "sst2"
SIZES = {"one": 1, "small": 32, "large": 320, "gpu": 1024, "equality": 16}  # texts
MAX_NEW_TOKENS = 48


def write_inputs(options: Options) -> None:
    """Record the prompts that UDG sends to its generator, for every size that shares the directory."""
    task = load_task(options.data, None)
    descriptions = get_descriptions(options.data, task.test["label"])
    for size, text_count in SIZES.items():
        prompts: list[str] = []

        def record_prompts(batch: list[str], prompts: list[str] = prompts) -> list[str]:
            prompts.extend(batch)
            return [f"Text {len(prompts)}, {index}." for index in range(len(batch))]

        per_class_count = math.ceil(text_count / task.test["label"].nunique())
        UDG(record_prompts, **descriptions, n_per_class=per_class_count).generate(task.train["text"])
        write_json(options.input_directory / f"{size}.json", prompts[:text_count])


def load_prompts(options: Options) -> list[str]:
    return json.loads((options.input_directory / f"{options.size}.json").read_bytes())


def get_sampling(options: Options) -> dict[str, Any]:
    return {"temperature": 0.8, "top_k": 1 if options.size in ("one", "equality") else 40}


def summarize_texts(texts: list[str], options: Options) -> Row:
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    lines = list(map(get_first_line, texts))
    lengths = list(map(len, tokenizer(lines)["input_ids"]))
    prompts = tokenizer(load_prompts(options))["input_ids"]
    row = {"texts": len(lines), "characters": sum(map(len, lines)), "tokens": sum(lengths)}
    if get_sampling(options)["top_k"] == 1:
        row["outputs"] = lines
    return row | roofline.estimate_generation(options.model, options.dtype, prompts, lengths)


def prepare_ours(options: Options) -> Run:
    generator = LocalGenerator(options.model, dtype=options.dtype)
    prompts = load_prompts(options)
    settings = {"plain": True, "one_line": True, "max_new_tokens": MAX_NEW_TOKENS, **get_sampling(options)}
    return lambda: partial(summarize_texts, generator(prompts, **settings), options)


def prepare_peer(options: Options, generate: peers.Generate) -> Run:
    reference = peers.ReferenceModel(options.model, options.dtype)
    tokenizer = reference.tokenizer
    tokens = tokenizer.batch_decode([[token_id] for token_id in range(len(tokenizer))])
    stop_ids = reference.stop_ids + [token_id for token_id, token in enumerate(tokens) if "\n" in token]
    settings = {"do_sample": True, "eos_token_id": stop_ids, **get_sampling(options)}
    prompts = load_prompts(options)

    def run() -> Any:
        config = peers.build_generation_config(reference, MAX_NEW_TOKENS, **settings)
        outputs = generate(reference, tokenizer(prompts)["input_ids"], config)
        return partial(summarize_texts, list(map(reference.decode_tokens, outputs)), options)

    return run


def list_workloads(options: Options) -> list[Workload]:
    contenders = [Contender("promptlab", partial(prepare_ours, options), is_peer=False)]
    # As many sequences as promptlab decodes at once.
    for name, generate in peers.list_generators(options, 512 if options.size == "gpu" else 64).items():
        contenders.append(Contender(name, partial(prepare_peer, options, generate), compiled=name.endswith("compiled")))
    return [Workload("generate", SIZES[options.size], contenders)]


if __name__ == "__main__":
    sys.exit(run_benchmarks(["udg"], __doc__))
