"""The wrapper of sentence embedding models, which it configures from the files that sentence-transformers writes."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from tokenizers import normalizers
from torch import Tensor

from promptlab.core.devices import Device
from promptlab.core.errors import PromptlabError
from promptlab.models.base import PretrainedModel
from promptlab.models.loading import fetch_model_files

CONFIG_FILES = ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "*/config.json"]
POOLING_MODES = ("mean", "cls", "max")
POOLING_FLAGS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls", "pooling_mode_max_tokens": "max"}


class EmbeddingConfig(NamedTuple):
    """How a model turns a text into one vector. The defaults are for a model that has no modules.json.

    Args:
        pooling: One of POOLING_MODES.
        normalize: Whether the vector is scaled to unit length.
        max_length: The most tokens in a sequence, if that is fewer than the model has positions for.
        lowercase: Whether the text is converted to lower case first.
    """

    pooling: str = "mean"
    normalize: bool = False
    max_length: int | None = None
    lowercase: bool = False


class SentenceEncoder(PretrainedModel):
    """A frozen encoder in float32, without a head.

    Args:
        name: A hub name or a directory.
        device: The device. The default is the best available.
        revision: The revision that a saved object was trained on.
        embedding_config: A saved object's configuration. The default is that of the model's files.
    """

    auto_class = transformers.AutoModel

    def __init__(
        self,
        name: str | Path,
        device: Device = None,
        *,
        revision: str | None = None,
        embedding_config: EmbeddingConfig | None = None,
    ) -> None:
        super().__init__(name, device, "float32", revision=revision, allow_missing_weights=True)  # such as a pooler
        if self.model.config.is_encoder_decoder:
            raise PromptlabError(
                f"{self.name} is an encoder-decoder model. Choose an encoder, such as all-MiniLM-L6-v2."
            )
        self.embedding_config = embedding_config or read_embedding_config(self.name, self.revision)
        self.hidden_size: int = self.model.config.hidden_size
        limits = [self.embedding_config.max_length or self.tokenizer.model_max_length, self.max_length - 2]
        self.max_length = min(limits)  # RoBERTa's positions start at 2
        if self.embedding_config.lowercase:
            backend = self.tokenizer.backend_tokenizer
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Return the last layer's hidden states [batch, length, hidden].

        Args:
            input_ids: [batch, length].
            attention_mask: [batch, length], boolean and right-padded.
        """
        return self.model(input_ids=input_ids, attention_mask=attention_mask.long()).last_hidden_state


def read_embedding_config(name: str, revision: str) -> EmbeddingConfig:
    """Return what a model's files prescribe. A step that `EmbeddingConfig` cannot express is refused.

    Args:
        name: From `resolve_model_name`.
        revision: The model's revision.
    """
    directory = fetch_model_files(name, revision, CONFIG_FILES)
    if not (directory / "modules.json").is_file():
        return EmbeddingConfig()
    try:
        modules = json.loads((directory / "modules.json").read_bytes())
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            raise ValueError(f"its modules are {kinds}, and only Transformer, Pooling and Normalize are supported")
        pooling = _parse_pooling(json.loads((directory / modules[1]["path"] / "config.json").read_bytes()))
        if _read_optional_json(directory / "config_sentence_transformers.json").get("default_prompt_name"):
            raise ValueError("default_prompt_name is not supported")
        options = _read_optional_json(directory / "sentence_bert_config.json")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise PromptlabError(
            f"Cannot use {name} for sentence embeddings: {error}. Choose a model such as "
            "sentence-transformers/all-MiniLM-L6-v2."
        ) from error
    lowercase = options.get("do_lower_case", False)
    return EmbeddingConfig(pooling, "Normalize" in kinds, options.get("max_seq_length"), lowercase)


def _parse_pooling(config: dict[str, Any]) -> str:
    """Newer files name the mode, and older ones have a flag for each."""
    flagged = [POOLING_FLAGS.get(key, key) for key in config if key.startswith("pooling_mode_") and config[key]]
    modes = config.get("pooling_mode", flagged)
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in POOLING_MODES:
        raise ValueError(f"its pooling is {mode!r}, and only {', '.join(POOLING_MODES)} are supported")
    return mode


def _read_optional_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}
