"""Export and import of dials, in the formats that peft and transformers read."""

import dataclasses
import json
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from transformers.pytorch_utils import Conv1D

from promptlab.controlpe.modeling import Dial, Lora, LoraLayer, fuse_loras, get_lora_weights, load_lora
from promptlab.controlpe.templates import PLAIN_TEMPLATE, format_conversations, get_fields
from promptlab.core.cache import compute_digest
from promptlab.core.errors import PromptlabError
from promptlab.core.files import recover_directory, write_directory, write_file, write_json
from promptlab.core.migrations import FORMAT_VERSION
from promptlab.models.causal import CausalLM
from promptlab.models.loading import resolve_model_name

PEFT_PREFIX = "base_model.model."
MODEL_CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
METADATA = "dials.json"  # marks a directory as an export, and holds the dials' settings
README = "README.md"
# Users' text goes only into JSON strings and Python literals. Those never start a line, so none can end a code block.
README_TEMPLATE = """\
# A ControlPE export

These weights imitate each `prompt` below at its `strength`, where 0 is the base `model` and 1 is the prompt's full
effect. The strengths are already applied. Send questions in the `template`, under the `system_prompt`, and leave the
`prompt` out.

```json
{settings}
```

Run this in the directory of the export:

```python
{imports}from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({source})
model = AutoModelForCausalLM.from_pretrained({source})
{load_adapter}
messages = {messages!r}
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False, return_tensors="pt")
output = model.generate(**inputs, do_sample=False, max_new_tokens=128)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```
"""


def export_dials(
    directory: Path, base_model: CausalLM, dials: Mapping[str, Dial], strengths: Mapping[str, float], merged: bool
) -> None:
    """Write the fused dials in one transaction. Only an earlier export of the same kind is replaced.

    Args:
        directory: The destination.
        base_model: The dials' base model.
        dials: The dials, by name.
        strengths: The strength of each dial to export.
        merged: Whether to write a whole model instead of an adapter.
    """
    if merged and getattr(base_model.model.config, "quantization_config", None):
        raise PromptlabError(
            f"merged=True cannot add a LoRA to the quantized weights of {base_model.name}. Export an adapter with "
            "merged=False, or load the dials onto the unquantized model."
        )
    if str(directory.resolve()) == base_model.name:
        raise PromptlabError(f"{directory} already holds the base model. Export to a new directory.")
    lora = fuse_loras([dials[name].lora for name in strengths], list(strengths.values()))
    settings = {
        name: {"strength": strength}
        | {key: getattr(dials[name], key) for key in ("prompt", "template", "system_prompt")}
        for name, strength in strengths.items()
    }
    metadata = {"model": base_model.name, "revision": base_model.revision, "dials": settings}
    readme = _format_readme(metadata, merged).encode()
    with write_directory(directory) as staging:
        configs = [name for name in (ADAPTER_CONFIG, MODEL_CONFIG) if (directory / name).exists()]
        earlier = _read_metadata(directory)
        is_same_kind = configs == [MODEL_CONFIG if merged else ADAPTER_CONFIG]
        # Another model's tokenizer files and weight shards would remain beside a merged export, and be loaded with it.
        is_replaceable = is_same_kind and earlier and (not merged or earlier["model"] == base_model.name)
        if configs and not is_replaceable:
            raise PromptlabError(f"{directory} already holds another model or adapter. Export to a new directory.")
        write_weights = _write_merged_model if merged else _write_adapter
        write_weights(staging, base_model, lora)
        write_json(staging / METADATA, {"format_version": FORMAT_VERSION, **metadata, "readme": compute_digest(readme)})
        for file in sorted(staging.iterdir()):
            if not is_replaceable and (directory / file.name).exists():
                raise PromptlabError(f"{directory} already holds a file {file.name}. Export to a new directory.")
        if (directory / README).exists() and compute_digest((directory / README).read_bytes()) != earlier.get("readme"):
            message = f"{directory / README} was written or edited by someone else, and is kept. See {METADATA}."
            warnings.warn(message, stacklevel=3)
        else:
            write_file(staging / README, readme)


def _format_readme(metadata: dict[str, Any], merged: bool) -> str:
    template, system_prompt = _get_shared_settings(metadata)
    question = {name: f"Your {name}" for name in get_fields(template)}
    return README_TEMPLATE.format(
        settings=json.dumps(metadata, indent=2, ensure_ascii=False),
        imports="" if merged else "from peft import PeftModel\n",
        source='"."' if merged else f"{metadata['model']!r}, revision={metadata['revision']!r}",
        load_adapter="" if merged else 'model = PeftModel.from_pretrained(model, ".")\n',
        messages=format_conversations([question], template, system_prompt=system_prompt)[0],
    )


def _get_shared_settings(metadata: Mapping[str, Any]) -> list[str]:
    """Return an export's template and system prompt. Where its dials have several, the default is returned."""
    settings = []
    for key, default in [("template", PLAIN_TEMPLATE), ("system_prompt", "")]:
        values = {dial.get(key, default) for dial in metadata.get("dials", {}).values()} - {default}
        settings.append(values.pop() if len(values) == 1 else default)
    return settings


def _write_adapter(directory: Path, base_model: CausalLM, lora: Lora) -> None:
    from peft import LoraConfig

    # Zero padding gives every layer one rank, which every LoRA server reads. alpha = rank keeps the scale at 1.
    rank = max(len(layer.lora_A) for layer in lora.values())
    padded = {}
    for path, layer in lora.items():
        padding = rank - len(layer.lora_A)
        padded[path] = LoraLayer(F.pad(layer.lora_A, (0, 0, 0, padding)), F.pad(layer.lora_B, (0, padding)), 1.0).cpu()
    LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=base_model.name,
        r=rank,
        lora_alpha=rank,
        target_modules=list(lora),
        fan_in_fan_out=isinstance(base_model.model.get_submodule(next(iter(lora))), Conv1D),
        inference_mode=True,
    ).save_pretrained(str(directory))
    (directory / ADAPTER_WEIGHTS).write_bytes(save(get_lora_weights(padded, PEFT_PREFIX), metadata={"format": "pt"}))


def _write_merged_model(directory: Path, base_model: CausalLM, lora: Lora) -> None:
    weights = base_model.model.state_dict()
    for path, layer in lora.items():
        delta = layer.compute_delta_weight()
        if isinstance(base_model.model.get_submodule(path), Conv1D):  # stored as [in_features, out_features]
            delta = delta.T
        weights[f"{path}.weight"] = (weights[f"{path}.weight"] + delta).to("cpu", base_model.dtype)
    base_model.model.save_pretrained(directory, state_dict=weights)
    base_model.tokenizer.save_pretrained(directory)


def _read_metadata(directory: Path) -> dict[str, Any]:
    """Return what `export_dials` recorded, or {} if the directory has no such record."""
    try:
        metadata = json.loads((directory / METADATA).read_bytes())
    except (OSError, ValueError):
        return {}
    return metadata if isinstance(metadata, dict) and {"model", "dials"} <= metadata.keys() else {}


def read_adapter(directory: Path, base_model: CausalLM, check_base: bool) -> tuple[Lora, str, str]:
    """Return a peft adapter's layers, each with the scale that peft gives it, its template and its system prompt.

    Args:
        directory: A directory that peft or `export_dials` wrote.
        base_model: The model to adapt.
        check_base: Whether to refuse an adapter that was made for another model or revision.
    """
    from peft import LoraConfig, PeftConfig
    from peft.utils.other import get_pattern_key

    recover_directory(directory)
    try:
        # `from_pretrained` would look on the hub for a directory that does not exist.
        config = PeftConfig.from_peft_type(**PeftConfig.from_json_file(str(directory / ADAPTER_CONFIG)))
        weights = load_file(directory / ADAPTER_WEIGHTS)
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        message = f"{directory} needs a readable {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS} ({error})."
        raise PromptlabError(message) from error
    metadata = _read_metadata(directory)
    name = config.base_model_name_or_path or base_model.name
    is_same_name = resolve_model_name(name).casefold() == base_model.name.casefold()
    revision = metadata.get("revision", base_model.revision)
    if check_base and not (is_same_name and revision == base_model.revision):
        raise PromptlabError(
            f"The adapter in {directory} was made for {f'revision {revision} of ' if is_same_name else ''}{name}, but "
            f"this model is revision {base_model.revision} of {base_model.name}. Load the adapter's model, or pass "
            "check_base=False if the weights are the same."
        )
    suffix = ".lora_A.weight"
    ranks = {key[len(PEFT_PREFIX) : -len(suffix)]: len(weights[key]) for key in weights if key.endswith(suffix)}
    variants = [field.name for field in dataclasses.fields(LoraConfig) if field.metadata.get("is_lora_variant")]
    variants += ["use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication"]
    if (
        config.peft_type != "LORA"
        or not ranks
        or len(weights) != 2 * len(ranks)
        or config.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal")  # the others modify W₀
        or any(getattr(config, variant, None) for variant in variants)
    ):
        raise PromptlabError(
            f"{directory} is not a plain LoRA on linear layers, so no strength restores the base model. "
            "DoRA, unconverted PiSSA, trained biases, embeddings and whole saved modules cannot be dials."
        )
    alphas = config.alpha_pattern or {}
    scales = {}
    for path, rank in ranks.items():
        alpha = alphas.get(get_pattern_key(alphas, path), config.lora_alpha)
        scales[path] = alpha / (math.sqrt(rank) if config.use_rslora else rank)
    template, system_prompt = _get_shared_settings(metadata)
    return load_lora(base_model, weights, scales, PEFT_PREFIX), template, system_prompt
