"""llama.cpp as a peer: a float32 GGUF copy of a Llama-architecture model, behind `llama-server` on this machine."""

import atexit
import json
import socket
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import Any

import torch
import transformers

PROGRAM = "llama-server"
START_TIMEOUT = 120  # seconds


def interleave_rotary_halves(weight: torch.Tensor, head_count: int) -> torch.Tensor:
    """transformers rotates a head's dimensions i and i + d/2 together, and llama.cpp 2i and 2i + 1."""
    return weight.unflatten(0, (head_count, 2, -1)).transpose(1, 2).reshape(weight.shape)


def write_gguf(name: str, path: Path) -> None:
    """Convert a Llama model with a byte-level BPE tokenizer. The server gets token ids, so it never tokenizes."""
    import gguf

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise ValueError(f"{name} must have model_type 'llama' and rope_type 'default' to be converted.")
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    special_ids = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i in special_ids else gguf.TokenType.NORMAL for i in range(len(tokens))]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for parameter_name, weight in model.named_parameters():
        if parameter_name.endswith("q_proj.weight"):
            weight = interleave_rotary_halves(weight, config.num_attention_heads)
        if parameter_name.endswith("k_proj.weight"):
            weight = interleave_rotary_halves(weight, config.num_key_value_heads)
        writer.add_tensor(names.get_name(parameter_name, [".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaServer:
    """A server with a slot for each sequence, torch's number of threads, and a float32 KV cache."""

    def __init__(self, path: Path, slot_count: int, max_length: int, flash_attention: bool) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free_socket:
            port = free_socket.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        settings = {
            "--model": path,
            "--host": "127.0.0.1",
            "--port": port,
            "--parallel": slot_count,
            "--ctx-size": slot_count * max_length,
            "--threads": torch.get_num_threads(),
            "--device": "none",
            "--cache-type-k": "f32",
            "--cache-type-v": "f32",
            "--flash-attn": "on" if flash_attention else "off",
            "--cache-ram": 0,
            "--verbosity": 1,
        }
        self.process = subprocess.Popen([PROGRAM, *(str(item) for pair in settings.items() for item in pair)])
        atexit.register(self.process.kill)
        self.wait_until_ready()

    def request(self, route: str, body: dict[str, Any] | None = None) -> Any:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"{self.url}/{route}", data, {"Content-Type": "application/json"})
        with self.opener.open(request) as response:
            return json.load(response)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.request("health")
                return
            except OSError:
                time.sleep(0.1)
        raise RuntimeError(f"{PROGRAM} did not start. Its exit code is {self.process.poll()}.")

    def generate(self, prompts: list[list[int]], max_new_tokens: int) -> list[list[int]]:
        """Generate greedily. All prompts are in one request, so the server batches them from the first token."""
        body = {
            "prompt": prompts,
            "n_predict": max_new_tokens,
            "samplers": ["top_k"],
            "top_k": 1,
            "return_tokens": True,
        }
        results = self.request("completion", body)
        results = results if isinstance(results, list) else [results]
        return [result["tokens"] for result in sorted(results, key=lambda result: result["index"])]
