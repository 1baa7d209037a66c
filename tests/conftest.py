"""Tiny models with random weights. GPT-2, OPT, BART and DistilBERT use transformers' reference implementation."""

import contextlib
import functools
import socket
import subprocess
import time

import pytest
import torch

torch.set_num_threads(1)  # tiny models gain nothing from more threads, which contend with other processes

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
LLAMA = {**SHAPE, "intermediate_size": 64, "num_key_value_heads": 2, "initializer_range": 0.3}
SHAPES = {
    "llama": {**LLAMA, "tie_word_embeddings": True},
    "mistral": {**LLAMA, "sliding_window": None},
    "qwen2": LLAMA,
    "qwen3": {**LLAMA, "head_dim": 16},
    "gpt2": {**SHAPE, "initializer_range": 0.3},
    "opt": {**SHAPE, "ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.3},
}
LONG = {"long llama": {**LLAMA, "max_position_embeddings": 8192}}
BERT = {**SHAPE, "intermediate_size": 64, "initializer_range": 0.2}
MASKED = {**dict.fromkeys(["roberta", "bert", "xlm-roberta"], BERT), "distilbert": {**SHAPE, "hidden_dim": 64}}
SIDES = {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in [("layers", 2), ("ffn_dim", 64), ("attention_heads", 4)]
}
SEQ2SEQ = {
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "feed_forward_proj": "gated-gelu"},
    "bart": {"d_model": 32, "max_position_embeddings": 256, "init_std": 0.3, "forced_eos_token_id": 1, **SIDES},
}


@pytest.fixture(autouse=True)
def _isolate_user_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("promptlab.core.paths.USER_CACHE", tmp_path / "user-cache")


@pytest.fixture
def static_shapes(monkeypatch):
    """Run the fixed-shape code of CUDA graphs on the CPU."""
    monkeypatch.setattr("promptlab.core.devices.uses_static_shapes", lambda device: True)


@pytest.fixture(params=["dynamic", "static"])
def shape_mode(request):
    """Run a test twice: without and with `static_shapes`."""
    if request.param == "static":
        request.getfixturevalue("static_shapes")
    return request.param


@pytest.fixture
def serve():
    """serve(command) starts a server on a free loopback port, given as --port, and returns its address."""
    servers = []

    def start_server(command, **options):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        servers.append(subprocess.Popen([*command, f"--port={port}"], **options))
        for _ in range(1000):
            assert servers[-1].poll() is None
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.3)
        return f"http://127.0.0.1:{port}"

    yield start_server
    for server in servers:
        server.terminate()
        server.wait()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(kind) returns the directory of such a model. Copy it before changing it."""
    from benchmarks.random_model import write_masked_model, write_model, write_seq2seq_model

    @functools.cache
    def create_model(kind):
        directory = tmp_path_factory.mktemp(kind)
        write = write_masked_model if kind in MASKED else write_seq2seq_model if kind in SEQ2SEQ else write_model
        model = write(directory, kind.split()[-1], 400, **(SHAPES | MASKED | SEQ2SEQ | LONG)[kind])
        for parameter in model.parameters():
            if parameter.ndim == 1:  # biases start at 0 and norm weights at 1, which would hide their omission
                parameter.data += 0.2 * torch.randn_like(parameter)
        model.save_pretrained(directory)
        return str(directory)

    return lambda kind="llama": create_model(kind)


@pytest.fixture(scope="session")
def make_dial(tiny):
    """A ControlPE with two random dials, "a" and "b", of different ranks and scales; "b" is on every layer."""
    from promptlab.controlpe import ControlPE, Dial, create_lora

    def create_controlpe(kind="llama", **options):
        dial = ControlPE(tiny(kind), **{"device": "cpu", **options})
        all_targets = sorted({path.split(".")[-1] for path in dial.causal_lm.get_linear_shapes()})
        for seed, (name, rank, alpha, targets) in enumerate([("a", 4, 12, None), ("b", 2, 2, all_targets)]):
            lora = create_lora(dial.causal_lm, rank, alpha, targets, seed)
            rng = torch.Generator().manual_seed(seed)
            for layer in lora.values():
                layer.lora_B.data.copy_(0.4 * torch.randn(layer.lora_B.shape, generator=rng))
            dial.dials[name] = Dial(dial.causal_lm, lora, prompt="Be brief.").requires_grad_(False)
        return dial

    return create_controlpe


@pytest.fixture(params=["llama", "gpt2"])
def dial(request, make_dial):
    return make_dial(request.param)


@pytest.fixture
def questions():
    return ["Why?", "Name a colour.", "Tell me how bread is made, " * 4, "Name a city.", "東京 {question} naïve"]


@pytest.fixture
def reviews():
    """(texts, labels) that one word tells apart."""
    things = ["film", "book", "long and winding meal", "trip", "old house by the sea", "game"]
    return [f"The {thing} was {word}." for word in ("bad", "good") for thing in things], ["no"] * 6 + ["yes"] * 6
