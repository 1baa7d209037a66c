"""Greedy generation of 1, 16 and 64 sequences on a CPU in float32, against llama.cpp and `generate`.

python -m benchmarks.generation_speed

llama.cpp is timed if `llama-server` is on the PATH (conda-forge's package is `llama.cpp`). It needs the `gguf` package.
"""

import shutil
import sys
from functools import partial
from typing import Any

import psutil
import transformers

from benchmarks import llama_cpp, peers
from benchmarks.harness import Contender, Options, Workload, run_benchmarks
from benchmarks.timing import Row, Run
from promptlab.controlpe.data import load_instructions
from promptlab.experiments.profiles import get_profile
from promptlab.generation.local import LocalGenerator

CPU_MODEL = get_profile("cpu").udg.generator
DATA = "bundled"
SIZES = {"one": 1, "small": 16, "large": 64}  # sequences
MAX_NEW_TOKENS = 64


def write_inputs(options: Options) -> None:
    if shutil.which(llama_cpp.PROGRAM):
        llama_cpp.write_gguf(options.model, options.input_directory / "model.gguf")


def load_messages(options: Options) -> list[str]:
    return list(load_instructions(options.data).test["question"][: SIZES[options.size]])


def summarize_texts(texts: list[str]) -> Row:
    texts = [text.strip() for text in texts]
    return {"outputs": texts, "characters": sum(map(len, texts))}


def prepare_ours(options: Options) -> Run:
    generator = LocalGenerator(options.model, max_new_tokens=MAX_NEW_TOKENS, dtype=options.dtype)
    messages = load_messages(options)
    return lambda: partial(summarize_texts, generator(messages))


def prepare_generate(options: Options) -> Run:
    reference = peers.ReferenceModel(options.model, options.dtype)
    messages = load_messages(options)

    def run() -> Any:
        outputs = peers.generate_ids(reference, peers.encode_chat(reference.tokenizer, messages), MAX_NEW_TOKENS)
        return partial(summarize_texts, list(map(reference.decode_tokens, outputs)))

    return run


def prepare_llama_cpp(options: Options, flash_attention: bool) -> Run:
    """The row's `peak_mb` is the server's resident size at the end."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    messages = load_messages(options)
    max_length = max(map(len, peers.encode_chat(tokenizer, messages))) + MAX_NEW_TOKENS + 1
    server = llama_cpp.LlamaServer(options.input_directory / "model.gguf", len(messages), max_length, flash_attention)

    def summarize(texts: list[str]) -> Row:
        resident_bytes = psutil.Process(server.process.pid).memory_info().rss
        build = server.request("props")["build_info"]
        server.process.kill()
        server.process.wait()
        return summarize_texts(texts) | {"peak_mb": round(resident_bytes / 1e6), "build": build}

    def run() -> Any:
        outputs = server.generate(peers.encode_chat(tokenizer, messages), MAX_NEW_TOKENS)
        return partial(summarize, tokenizer.batch_decode(outputs, skip_special_tokens=True))

    return run


def list_workloads(options: Options) -> list[Workload]:
    contenders = [
        Contender("promptlab", partial(prepare_ours, options), is_peer=False),
        Contender("generate", partial(prepare_generate, options)),
    ]
    if shutil.which(llama_cpp.PROGRAM) and options.dtype == "float32":
        contenders.append(Contender("llama.cpp", partial(prepare_llama_cpp, options, False)))
        contenders.append(Contender("llama.cpp, flash attention", partial(prepare_llama_cpp, options, True)))
    else:
        print(f"llama.cpp is left out: it needs {llama_cpp.PROGRAM} on the PATH, and --dtype float32.")
    return [Workload("generate", SIZES[options.size], contenders)]


if __name__ == "__main__":
    sys.exit(run_benchmarks(["generation"], __doc__))
