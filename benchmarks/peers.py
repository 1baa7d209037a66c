"""The usual recipes in unmodified transformers and peft, with their documented fast settings."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from transformers import BatchEncoding, GenerationConfig, PreTrainedTokenizerBase

from benchmarks.harness import Options
from promptlab.core import devices

Grid = Mapping[str, Sequence[float]]
TokenIds = list[list[int]]
PAGE_SIZE = 16  # tokens in a page of `generate_batch`'s KV cache: small enough to share the prompts' common prefix


class ReferenceModel:
    """A causal or sequence-to-sequence model as `from_pretrained` returns it, on the default device."""

    def __init__(self, name: str | Path, dtype: str = "float32") -> None:
        is_encoder_decoder = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
        auto_class = transformers.AutoModelForSeq2SeqLM if is_encoder_decoder else transformers.AutoModelForCausalLM
        self.model = auto_class.from_pretrained(name, dtype=devices.DTYPES[dtype], device_map=devices.choose_device())
        self.model.requires_grad_(False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.stop_ids = [self.tokenizer.eos_token_id]

    def decode_tokens(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(token_ids, skip_special_tokens=True)


Generate = Callable[[ReferenceModel, TokenIds, GenerationConfig], TokenIds]


def encode_chat(tokenizer: PreTrainedTokenizerBase, messages: Sequence[str]) -> TokenIds:
    conversations = [[{"role": "user", "content": message}] for message in messages]
    return tokenizer.apply_chat_template(conversations, add_generation_prompt=True, return_dict=True)["input_ids"]


def build_generation_config(reference: ReferenceModel, max_new_tokens: int, **sampling: Any) -> GenerationConfig:
    """Greedy, unless `sampling` says otherwise."""
    defaults = {"do_sample": False, "eos_token_id": reference.stop_ids, "pad_token_id": reference.stop_ids[0]}
    return GenerationConfig(max_new_tokens=max_new_tokens, num_beams=1, **defaults | sampling)


def trim_at_stop(token_ids: Sequence[int], stop_ids: Sequence[int]) -> list[int]:
    return list(itertools.takewhile(lambda token: token not in stop_ids, token_ids))


def pad_batch(
    tokenizer: PreTrainedTokenizerBase, rows: TokenIds, device: torch.device, side: str = "right", length: int = 0
) -> BatchEncoding:
    """Pad to `length`, or by default to the longest sequence."""
    padding = {"padding": "max_length", "max_length": length} if length else {}
    return tokenizer.pad({"input_ids": list(rows)}, padding_side=side, return_tensors="pt", **padding).to(device)


def batch_by_length(rows: TokenIds, batch_size: int) -> list[list[int]]:
    """Return the sequences' indices, in batches of similar length."""
    order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]


def generate_padded_batch(
    reference: ReferenceModel,
    prompts: TokenIds,
    config: GenerationConfig,
    wrapper: PeftModel | None = None,
    length: int = 0,
    **options: Any,
) -> TokenIds:
    """Call the model's `generate`, or that of peft's `wrapper`, and return the new tokens before the first stop."""
    is_encoder_decoder = reference.model.config.is_encoder_decoder
    side = "right" if is_encoder_decoder else "left"
    batch = pad_batch(reference.tokenizer, prompts, reference.model.device, side, length)
    output = (wrapper or reference.model).generate(**batch, generation_config=config, **options)
    start = 1 if is_encoder_decoder else batch["input_ids"].shape[1]
    return [trim_at_stop(row, config.eos_token_id) for row in output[:, start:].tolist()]


@torch.inference_mode()
def generate_ids(reference: ReferenceModel, prompts: TokenIds, max_new_tokens: int, **options: Any) -> TokenIds:
    """Generate greedily, in one batch."""
    return generate_padded_batch(reference, prompts, build_generation_config(reference, max_new_tokens), **options)


@torch.inference_mode()
def generate_in_batches(
    reference: ReferenceModel, prompts: TokenIds, config: GenerationConfig, batch_size: int, **options: Any
) -> TokenIds:
    outputs = {}
    for indices in batch_by_length(prompts, batch_size):
        batch = [prompts[index] for index in indices]
        outputs.update(zip(indices, generate_padded_batch(reference, batch, config, **options)))
    return [outputs[index] for index in range(len(prompts))]


def enable_static_cache(config: GenerationConfig, options: Options) -> None:
    """With a static cache, `generate` compiles its decoding step."""
    config.cache_implementation = "static"
    config.compile_config = transformers.CompileConfig(backend=options.compile_backend, mode=get_compile_mode(options))
    config.compile_config._compile_all_devices = True  # or a CPU would run this peer uncompiled


def generate_compiled(
    reference: ReferenceModel, prompts: TokenIds, config: GenerationConfig, batch_size: int, options: Options
) -> TokenIds:
    """`generate` with a static cache. All batches have one shape, so it compiles once."""
    enable_static_cache(config, options)
    batch_size = math.ceil(len(prompts) / math.ceil(len(prompts) / batch_size))
    length = max(map(len, prompts))
    outputs = []
    for start in range(0, len(prompts), batch_size):
        batch = prompts[start : start + batch_size]
        filler = batch[:1] * (batch_size - len(batch))
        outputs += generate_padded_batch(reference, batch + filler, config, length=length)[: len(batch)]
    return outputs


def generate_continuously(
    reference: ReferenceModel, prompts: TokenIds, config: GenerationConfig, batch_size: int, cuda_graphs: bool = False
) -> TokenIds:
    """`generate_batch`, with a KV cache that is as large as `batch_size` sequences need."""
    model = reference.model
    pages_per_sequence = (max(map(len, prompts)) + config.max_new_tokens) // PAGE_SIZE + 1
    page_size_name = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    settings = {
        page_size_name: PAGE_SIZE,
        "num_blocks": min(batch_size, len(prompts)) * pages_per_sequence,
        "max_requests_per_batch": batch_size,
    }
    if model.device.type == "cpu":
        settings["max_batch_tokens"] = 256
    elif cuda_graphs:
        settings["use_cuda_graph"] = True
    results = model.generate_batch(prompts, config, transformers.ContinuousBatchingConfig(**settings))
    errors = [result.error for result in results.values() if result.error]
    if errors or len(results) != len(prompts):  # it logs a failure and returns
        raise RuntimeError(f"generate_batch returned {len(results)} of {len(prompts)} results; errors: {errors[:1]}")
    by_prompt: dict[tuple[int, ...], TokenIds] = {}
    for result in results.values():
        by_prompt.setdefault(tuple(result.prompt_ids), []).append(result.generated_tokens)
    return [trim_at_stop(by_prompt[tuple(prompt)].pop(), config.eos_token_id) for prompt in prompts]


def list_generators(options: Options, batch_size: int) -> dict[str, Generate]:
    """Return the ways to generate with a causal model, by name. A name that ends in "compiled" uses torch.compile."""
    generators = {
        "generate": partial(generate_in_batches, batch_size=batch_size),
        "generate_batch": partial(generate_continuously, batch_size=batch_size),
    }
    if options.size == "gpu":
        generators["generate_batch, CUDA graphs"] = partial(generators["generate_batch"], cuda_graphs=True)
        generators["generate, compiled"] = partial(generate_compiled, batch_size=batch_size, options=options)
    return generators


def get_compile_mode(options: Options) -> str | None:
    """Only the inductor backend has modes."""
    return options.compile_mode if options.compile_backend == "inductor" else None


def build_trainer_settings(options: Options, compiled: bool) -> dict[str, Any]:
    """Return the `TrainingArguments` that all peers share: fused AdamW, and no logging or saving."""
    on_cpu = devices.choose_device().type == "cpu"
    settings = {
        "output_dir": str(options.input_directory / "trainer"),
        "warmup_steps": 0.1,
        "optim": "adamw_torch_fused",
        "bf16": options.dtype == "bfloat16",
        "fp16": options.dtype == "float16",
        "use_cpu": on_cpu,
        "dataloader_pin_memory": not on_cpu,
        "logging_nan_inf_filter": False,  # it reads the loss on the host at every step
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if compiled:
        settings["torch_compile_backend"] = options.compile_backend
        settings["torch_compile_mode"] = get_compile_mode(options)
    return settings


def load_adapters(reference: ReferenceModel, directories: Mapping[str, Path]) -> PeftModel:
    names = list(directories)
    model = PeftModel.from_pretrained(reference.model, directories[names[0]], names[0], autocast_adapter_dtype=False)
    for name in names[1:]:
        model.load_adapter(directories[name], name, autocast_adapter_dtype=False)
    model.base_model.set_adapter(names)
    return model.requires_grad_(False)


def set_strengths(model: torch.nn.Module, strengths: Mapping[str, float]) -> None:
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            for name, strength in strengths.items():
                layer.set_scale(name, strength)


def sweep_merged(
    model: PeftModel,
    reference: ReferenceModel,
    prompts: TokenIds,
    grid: Grid,
    config: GenerationConfig,
    generate: Generate,
) -> TokenIds:
    """For each combination of strengths: `set_scale`, merge the adapters into the weights, and generate."""
    outputs = []
    for strengths in itertools.product(*grid.values()):
        set_strengths(model, dict(zip(grid, strengths)))
        model.merge_adapter()
        outputs += generate(reference, prompts, config)
        model.unmerge_adapter()
    return outputs


def sweep_mixed(
    model: PeftModel,
    reference: ReferenceModel,
    prompts: TokenIds,
    grid: Grid,
    config: GenerationConfig,
    batch_size: int,
) -> TokenIds:
    """Build an adapter for each combination of strengths, and generate batches whose sequences each name their own."""
    requests = []
    for index, strengths in enumerate(itertools.product(*grid.values())):
        model.add_weighted_adapter(list(grid), list(strengths), f"mix{index}", combination_type="cat")
        requests += [(f"mix{index}", prompt) for prompt in prompts]
    model.eval()
    outputs = []
    with torch.inference_mode():
        for start in range(0, len(requests), batch_size):
            names, batch = zip(*requests[start : start + batch_size])
            outputs += generate_padded_batch(reference, list(batch), config, model, adapter_names=list(names))
    return outputs
