"""Upgrades of saved objects from each earlier `format_version`. No other module knows an earlier format."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 2

Info = dict[str, Any]
Tensors = dict[str, "Tensor"]

VERSION_1_METADATA = {"parts": "segment_count", "words": "token_ids"}
VERSION_1_TENSOR_PREFIXES = {  # of a classifier's weights; the first match applies
    "encoder.changes": "backbone.embedding_deltas",
    "encoder.": "backbone.",
    "model.": "backbone.model.",
    "added.seeds": "virtual_embeddings",
    "added.template": "template_embeddings",
    "added.labels": "label_embeddings",
    "added.": "",
    "soft.": "",
    "probe.centre": "probe.mean",
}


def migrate_object(manifest: Info, read_shard: Callable[[str], Tensors]) -> tuple[Info, Tensors]:
    """Return a saved object's `info` and weights in the current format.

    Args:
        manifest: The content of its promptlab.json.
        read_shard: Reads a weights file, given its name.
    """
    if manifest["format_version"] == 1:
        return _migrate_version_1(manifest["kind"], manifest["info"], read_shard(manifest["weights"]))
    tensors = {name: tensor for shard in manifest["weights"] for name, tensor in read_shard(shard).items()}
    return manifest["info"], tensors


def is_flat_record(record: Info) -> bool:
    """Return True for a study's row in its first layout, which has no `value` and no checksum.

    Args:
        record: One line of a study's file.
    """
    return "score" in record


def _migrate_version_1(kind: str, info: Info, tensors: Tensors) -> tuple[Info, Tensors]:
    """Version 1 did not record the base model's revision, so any revision is accepted."""
    if kind == "ControlPE":
        dials = {name: dial | {"system_prompt": ""} for name, dial in info["dials"].items()}
        return info | {"revision": None, "dials": dials}, tensors
    if kind == "PRCA":
        settings = {"point": False} | info["settings"]
        additions = {"revision": None, "ranker_revision": None, "is_trained": any(info["log"].values())}
        return info | additions | {"settings": settings, "log": {"validation": []} | info["log"]}, tensors
    if kind == "UDG":
        classifier, tensors = _migrate_classifier(info["classifier"]["kind"], info["classifier"], tensors)
        return info | {"classifier": classifier}, tensors
    return _migrate_classifier(kind, info, tensors)


def _migrate_classifier(kind: str, info: Info, tensors: Tensors) -> tuple[Info, Tensors]:
    metadata = {VERSION_1_METADATA.get(name, name): value for name, value in info["choices"].items()}
    settings = {"dtype": "float32"} | info["settings"]  # the earliest saves had neither dtype nor probe
    if "template" in settings:
        settings.setdefault("probe", False)
    # `steps` overrode `epochs`, and the default of either meant what None means now.
    if settings["steps"] is not None or settings.get("epochs") == (12 if kind in ("FineTuning", "UDA") else 6):
        settings["epochs"] = None
    if settings["steps"] is not None:
        settings["steps"] = math.ceil(settings["steps"])
    has_numbers = any(character.isdigit() for label in metadata["classes"] for character in str(label))
    if has_numbers and "label_words" in settings and not settings["label_words"]:  # numbers were their own words
        settings["label_words"] = [[label, str(label).replace("_", " ")] for label in metadata["classes"]]
    info = {"kind": kind, "settings": settings, "revision": None, "metadata": metadata, "losses": info["losses"]}
    return info, {_rename_tensor(name): tensor for name, tensor in tensors.items()}


def _rename_tensor(name: str) -> str:
    for old_prefix, new_prefix in VERSION_1_TENSOR_PREFIXES.items():
        if name.startswith(old_prefix):
            return new_prefix + name.removeprefix(old_prefix)
    return name
