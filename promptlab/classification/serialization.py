"""A fitted classifier as JSON values and tensors. The base model is recorded by name and revision."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from promptlab.classification.modeling import ClassifierModule
from promptlab.core.devices import Device, choose_device, seed_rng
from promptlab.core.errors import PromptlabError
from promptlab.core.storage import SavedObject
from promptlab.models.loading import resolve_model_name

if TYPE_CHECKING:
    from promptlab.classification.estimator import Classifier

ClassifierType = TypeVar("ClassifierType", bound="Classifier")


def serialize_settings(classifier: "Classifier") -> dict[str, Any]:
    """Return the constructor's arguments as JSON values, without the device.

    Args:
        classifier: Any classifier.
    """
    settings = classifier.get_params(deep=False) | {"model": resolve_model_name(classifier.model), "device": None}
    if isinstance(settings.get("label_words"), Mapping):  # JSON would turn integer keys into strings
        settings["label_words"] = list(settings["label_words"].items())
    if settings["dtype"] is not None:
        settings["dtype"] = str(settings["dtype"]).removeprefix("torch.")
    if settings.get("module_class"):
        settings["module_class"] = settings["module_class"].__name__
    return settings


def serialize_classifier(classifier: "Classifier") -> SavedObject:
    """Return all that `restore_classifier` needs.

    Args:
        classifier: A fitted classifier.
    """
    weights = classifier.get_trained_weights()
    info = {
        "kind": type(classifier).__name__,
        "settings": serialize_settings(classifier),
        "revision": classifier.module_.backbone.revision,
        "metadata": classifier.metadata_,
        "losses": classifier.losses_,
    }
    return SavedObject(info, weights)


def restore_classifier(
    classifier_class: type[ClassifierType],
    saved: SavedObject,
    model: str | Path | None = None,
    device: Device = None,
    dtype: str | None = None,
) -> ClassifierType:
    """Rebuild a fitted classifier.

    Args:
        classifier_class: The class that `saved.info["kind"]` names.
        saved: What `serialize_classifier` returned.
        model: Another base model, or a new path of the same. Without it, only the saved revision is accepted.
        device: The device, or None to choose.
        dtype: The autocast dtype, or None for the saved setting.
    """
    settings = saved.info["settings"] | {"device": device}
    settings["model"] = model or settings["model"]
    settings["dtype"] = dtype or settings["dtype"]
    if settings.get("label_words"):
        settings["label_words"] = dict(settings["label_words"])
    if settings["dtype"] is not None:
        settings["dtype"] = str(settings["dtype"]).removeprefix("torch.")
    if settings.get("module_class"):
        settings["module_class"] = find_subclass(ClassifierModule, settings["module_class"])
    classifier = classifier_class(**settings)
    with seed_rng(classifier.seed, choose_device(device)):
        classifier.initialize(saved.info["metadata"], revision=None if model else saved.info["revision"])
    expected_shapes = {name: tensor.shape for name, tensor in classifier.get_trained_weights().items()}
    if {name: tensor.shape for name, tensor in saved.tensors.items()} != expected_shapes:
        trained_on = saved.info["settings"]["model"]
        raise PromptlabError(f"The saved weights were trained on {trained_on}, and do not fit {classifier.model}.")
    classifier.module_.load_state_dict(saved.tensors, strict=False)
    classifier.module_.requires_grad_(False)
    classifier.losses_ = saved.info["losses"]
    return classifier


def find_subclass(base_class: type, name: str) -> type:
    """Return the subclass of this name that the program has defined, the latest if it was redefined.

    Args:
        base_class: The root of the search.
        name: The saved class name.
    """
    candidates = [base_class]
    for candidate in candidates:
        candidates += candidate.__subclasses__()
    matches = [candidate for candidate in candidates if candidate.__name__ == name]
    if not matches:
        raise PromptlabError(f"This object was saved with the class {name}. Define or import it first.")
    return matches[-1]
