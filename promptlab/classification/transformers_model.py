"""Converting a fine-tuned classifier to transformers' own class, which `pipeline` loads."""

import copy
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import nn

from promptlab.core.devices import seed_rng
from promptlab.data.validation import Text

if TYPE_CHECKING:
    from promptlab.classification.estimator import Classifier


def write_transformers_model(
    classifier: "Classifier", texts: Sequence[Text], directory: Path, tolerance: float
) -> None:
    """Write the model and its tokenizer, or only warn if transformers has a different head for this architecture.

    Args:
        classifier: A fitted classifier on the CPU, whose module is a `SequenceModel`.
        texts: Short examples, on which the two models' probabilities are compared.
        directory: The destination.
        tolerance: The largest accepted difference of a probability.
    """
    model = _convert_module(classifier.module_, classifier.classes_.tolist(), classifier.temperature_)
    if model is not None and _compute_difference(classifier, model, texts) <= tolerance:
        model.save_pretrained(directory)
        _copy_tokenizer(classifier).save_pretrained(directory)
        return
    warnings.warn(
        f"transformers' classifier for {classifier.module_.backbone.model.config.model_type} differs from this "
        f"{type(classifier.module_).__name__}, so the export runs with predict.py, and not in `pipeline`.",
        stacklevel=5,
    )


@torch.no_grad()
def _convert_module(module: Any, labels: list[object], temperature: float) -> transformers.PreTrainedModel | None:
    """The two linear layers that the masked language model lacks take the head's weights, in their order."""
    backbone = module.backbone
    config = copy.deepcopy(backbone.model.config)
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return None
    config.id2label = dict(enumerate(map(str, labels)))
    config.label2id = {label: index for index, label in config.id2label.items()}
    config.problem_type = "single_label_classification"
    with seed_rng(0, backbone.device):
        model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    base_model = backbone.model.base_model
    model.base_model.load_state_dict(base_model.state_dict(), strict=False)
    embeddings = model.get_input_embeddings().weight
    embeddings += backbone.embedding_deltas[backbone.delta_indices]
    loaded = {f"{model.base_model_prefix}.{name}" for name, _ in base_model.named_modules()}
    layers = [layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and name not in loaded]
    head_layers = [layer for layer in module.head.modules() if isinstance(layer, nn.Linear)]
    if list(map(_get_shapes, layers)) != list(map(_get_shapes, head_layers)):
        return None
    for layer, head_layer in zip(layers, head_layers):
        layer.load_state_dict(head_layer.state_dict())
    for parameter in layers[-1].parameters():
        parameter.div_(temperature)
    return model


def _get_shapes(layer: nn.Module) -> list[torch.Size]:
    return [parameter.shape for parameter in layer.parameters()]


def _get_input_names(classifier: "Classifier") -> list[str]:
    names = ["input_ids", "attention_mask"]
    return [*names, "token_type_ids"] if classifier.module_.backbone.has_segment_embeddings else names


def _copy_tokenizer(classifier: "Classifier") -> transformers.PreTrainedTokenizerBase:
    """The copy's saved settings keep typed special tokens as text, and give a pair its segment embeddings."""
    tokenizer = copy.deepcopy(classifier.collator_.tokenizer)
    settings = {
        "model_input_names": _get_input_names(classifier),
        "model_max_length": classifier.collator_.max_length,
        "split_special_tokens": True,
    }
    for name, value in settings.items():
        setattr(tokenizer, name, value)
        tokenizer.init_kwargs[name] = value
    return tokenizer


@torch.no_grad()
def _compute_difference(classifier: "Classifier", model: transformers.PreTrainedModel, texts: Sequence[Text]) -> float:
    """Compare on the first window of each text, as `pipeline` has no windows."""
    collator = classifier.collator_
    batch = collator.pad([windows[0] for windows in collator.encode(texts)])
    expected = (classifier.module_(batch) / classifier.temperature_).softmax(1)
    inputs = {name: batch[name] for name in _get_input_names(classifier)}
    return (model(**inputs).logits.softmax(1) - expected).abs().max().item()
