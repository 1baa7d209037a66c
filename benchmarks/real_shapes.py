"""Random-weight stand-ins for a profile's models, with the real shapes and tokenizers, written as a hub cache.

python -m benchmarks.real_shapes DIRECTORY gpu
HF_HUB_CACHE=DIRECTORY HF_HUB_OFFLINE=1 python -m benchmarks --sizes gpu

They take the real models' time and memory for each token, and their outputs mean nothing. Only tokenizers are
downloaded. Each text generator is calibrated so that its outputs end at varied lengths, of about `MEAN_LENGTH` tokens.
"""

import argparse
import hashlib
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from filelock import FileLock
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from promptlab.core.devices import choose_device
from promptlab.data.sources import load_bundled
from promptlab.experiments.profiles import EMBEDDER, MPNET, RANKER, Profile, get_profile

MEAN_LENGTH = 36
LOGIT_STD = 3.0  # as in a trained model, a few tokens hold most of the probability
QUERY_SCALE = 4.0  # sharper attention, so that the output depends on the prompt
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROBERTA = "FacebookAI/roberta-base"
FLAN = "google/flan-t5-small"


class Shape(NamedTuple):
    model_type: str
    tokenizer: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layer_count: int
    head_count: int
    settings: dict[str, Any] = {}


GATED = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}  # T5 1.1 and Flan-T5
SHAPES = {
    SMOLLM: Shape("llama", SMOLLM, 49152, 576, 1536, 30, 9, {"num_key_value_heads": 3}),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": Shape("llama", SMOLLM, 49152, 2048, 8192, 24, 32),
    "meta-llama/Llama-2-7b-chat-hf": Shape("llama", SMOLLM, 49152, 4096, 11008, 32, 32),  # its own tokenizer is gated
    "distilbert/distilroberta-base": Shape("roberta", ROBERTA, 50265, 768, 3072, 6, 12),
    "FacebookAI/roberta-large": Shape("roberta", ROBERTA, 50265, 1024, 4096, 24, 16),
    FLAN: Shape("t5", FLAN, 32128, 512, 1024, 8, 6, GATED),
    "google/flan-t5-base": Shape("t5", FLAN, 32128, 768, 2048, 12, 12, GATED),
    "google/flan-t5-large": Shape("t5", FLAN, 32128, 1024, 2816, 24, 16, GATED),
    "google/t5-v1_1-base": Shape("t5", FLAN, 32128, 768, 2048, 12, 12, GATED),
    "google/t5-xl-lm-adapt": Shape("t5", FLAN, 32128, 2048, 5120, 24, 32, GATED),
    "google-t5/t5-small": Shape("t5", FLAN, 32128, 512, 2048, 6, 8),
    "google-t5/t5-base": Shape("t5", FLAN, 32128, 768, 3072, 12, 12),
    "google-t5/t5-3b": Shape("t5", FLAN, 32128, 1024, 16384, 24, 32, {"d_kv": 128}),
    "facebook/bart-large-cnn": Shape("bart", ROBERTA, 50265, 1024, 4096, 12, 16),
    "Helsinki-NLP/opus-mt-en-zh": Shape("bart", ROBERTA, 50265, 512, 2048, 6, 8),  # Marian has BART's layers
    "Helsinki-NLP/opus-mt-zh-en": Shape("bart", ROBERTA, 50265, 512, 2048, 6, 8),
    RANKER: Shape("bert", RANKER, 30522, 384, 1536, 6, 12, {"num_labels": 1}),
    EMBEDDER: Shape("bert", RANKER, 30522, 384, 1536, 6, 12),
    MPNET: Shape("bert", RANKER, 30522, 768, 3072, 12, 12),  # MPNet has BERT's layers, with relative positions
}
AUTO_CLASSES = {
    "llama": "AutoModelForCausalLM",
    "roberta": "AutoModelForMaskedLM",
    "bert": "AutoModelForSequenceClassification",
    "t5": "AutoModelForSeq2SeqLM",
    "bart": "AutoModelForSeq2SeqLM",
}


def build_config(shape: Shape, tokenizer: PreTrainedTokenizerBase) -> transformers.PretrainedConfig:
    settings = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    settings |= {"vocab_size": shape.vocab_size, "has_random_weights": True}
    if shape.model_type == "t5":
        settings |= {"d_model": shape.hidden_size, "d_ff": shape.intermediate_size, "num_layers": shape.layer_count}
        settings |= {"num_heads": shape.head_count, "decoder_start_token_id": tokenizer.pad_token_id}
    elif shape.model_type == "bart":
        settings["d_model"] = shape.hidden_size
        for side in ("encoder", "decoder"):
            settings[f"{side}_layers"] = shape.layer_count
            settings[f"{side}_ffn_dim"] = shape.intermediate_size
            settings[f"{side}_attention_heads"] = shape.head_count
    else:
        settings |= {"hidden_size": shape.hidden_size, "intermediate_size": shape.intermediate_size}
        settings |= {"num_hidden_layers": shape.layer_count, "num_attention_heads": shape.head_count}
        settings["max_position_embeddings"] = {"llama": 8192, "roberta": 514, "bert": 512}[shape.model_type]
    if shape.model_type == "llama":
        settings["initializer_range"] = 0.9 / math.sqrt(shape.hidden_size)
    return transformers.AutoConfig.for_model(shape.model_type, **settings | shape.settings)


def has_random_weights(name: str) -> bool:
    return getattr(transformers.AutoConfig.from_pretrained(name), "has_random_weights", False)


@torch.no_grad()
def calibrate_lengths(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, layer_count: int) -> None:
    """Make the EOS token the most probable one at 1 position in `MEAN_LENGTH`, for any prompt.

    With the default initialization, greedy decoding soon repeats one token and never ends. Large input embeddings make
    each hidden state depend mostly on the last token, so decoding does not cycle. The EOS token's row of an untied
    output layer is then scaled on the hidden states of a sample of greedy outputs.
    """
    model.get_input_embeddings().weight.normal_(std=math.sqrt(2 * layer_count))
    for name, parameter in model.named_parameters():
        if name.endswith((".q.weight", ".q_proj.weight")):
            parameter *= QUERY_SCALE
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(torch.randn_like(head.weight) * LOGIT_STD / math.sqrt(head.in_features))
    direction = head.weight[tokenizer.eos_token_id].float().clone()
    head.weight[tokenizer.eos_token_id] = 0

    texts = list(load_bundled("instructions")["instruction"][:64])
    side = "right" if model.config.is_encoder_decoder else "left"
    inputs = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt").to(model.device)
    steps = []
    with head.register_forward_hook(lambda _, given, logits: steps.append((given[0][:, -1], logits[:, -1].amax(1)))):
        model.generate(**inputs, max_new_tokens=32, do_sample=False)
    hidden_states, max_logits = (torch.cat(tensors).float() for tensors in zip(*steps))
    mean_state = torch.nn.functional.normalize(hidden_states.mean(0), dim=0)
    direction -= (direction @ mean_state) * mean_state
    ratios = hidden_states @ direction / max_logits
    head.weight[tokenizer.eos_token_id] = direction / ratios.quantile(1 - 1 / MEAN_LENGTH)


def build_model(shape: Shape, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    """Initialize the weights on the default device: on a GPU that takes under a second."""
    torch.manual_seed(0)
    device = choose_device()
    auto_class = getattr(transformers, AUTO_CLASSES[shape.model_type])
    with device:
        model = auto_class.from_config(build_config(shape, tokenizer), dtype=torch.float32).eval()
    if shape.model_type == "llama" or shape.settings == GATED:
        calibrate_lengths(model, tokenizer, shape.layer_count)
    return model.bfloat16() if shape.model_type == "llama" else model  # as the real checkpoints are stored


def get_repository_directory(cache_directory: Path, name: str) -> Path:
    return cache_directory / f"models--{name.replace('/', '--')}"


def write_stand_in(cache_directory: Path, name: str, shape: Shape) -> None:
    """Write the model as the hub would cache `name`, unless it is there already."""
    repository = get_repository_directory(cache_directory, name)
    reference = repository / "refs" / "main"
    revision = hashlib.sha1(repr(shape).encode()).hexdigest()
    if reference.exists():
        if reference.read_text(encoding="utf-8") != revision:
            raise SystemExit(f"{repository} holds another model. Choose an empty directory.")
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(shape.tokenizer)
    build_model(shape, tokenizer).save_pretrained(repository / "snapshots" / revision)
    tokenizer.save_pretrained(repository / "snapshots" / revision)
    reference.parent.mkdir(exist_ok=True)
    reference.write_text(revision, encoding="utf-8")


def get_largest_t5(profile: Profile) -> str:
    return profile.tuning.models[-1 if profile.name == "paper" else 0]


def list_model_roles(profile: Profile) -> list[str]:
    """Return the model of each role that all profiles have, in a fixed order."""
    names = [profile.controlpe.chat_model, profile.controlpe.reasoning_model, get_largest_t5(profile)]
    names += [profile.pcp.model, profile.pcp.proposer, profile.udg.generator, profile.udg.classifier]
    names += [profile.pcp.embedder, profile.tuning.span_corrupted]
    return [*names, profile.prca.adapter, *profile.prca.readers, RANKER, EMBEDDER]


def list_models(profile: Profile) -> list[str]:
    """Return the models that the profile's notebooks and `memory.py` load."""
    return list(dict.fromkeys([*list_model_roles(profile), *profile.pcp.translators]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="+", choices=["smoke", "gpu", "paper", *SHAPES], help="profiles or models")
    parser.add_argument("--tiny", action="store_true", help="2 layers of width 48, to try a command on a CPU")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for given in arguments.names:
        for name in [given] if given in SHAPES else list_models(get_profile(given)):
            shape = SHAPES[name]
            if arguments.tiny:
                shape = shape._replace(hidden_size=48, intermediate_size=96, layer_count=2, head_count=3)
            with FileLock(arguments.directory / f"{name.replace('/', '--')}.lock"):  # profiles share models
                write_stand_in(arguments.directory, name, shape)


if __name__ == "__main__":
    main()
