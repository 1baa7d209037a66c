"""Exporting an encoder classifier as a directory that runs without promptlab."""

import contextlib
import copy
import inspect
import json
import re
import runpy
import warnings
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from promptlab.classification import windows
from promptlab.classification.modeling import SequenceModel
from promptlab.classification.onnx_graph import write_onnx_model
from promptlab.classification.serialization import restore_classifier, serialize_classifier
from promptlab.classification.transformers_model import write_transformers_model
from promptlab.core.cache import compute_digest
from promptlab.core.errors import PromptlabError
from promptlab.core.files import ENTRY_FILES, write_directory, write_file, write_json
from promptlab.core.migrations import FORMAT_VERSION
from promptlab.data.validation import Text
from promptlab.models import tokenization
from promptlab.models.base import TextModel

if TYPE_CHECKING:
    from promptlab.classification.ensemble import Ensemble
    from promptlab.classification.estimator import Classifier

MANIFEST, MODEL, SCRIPT = "classifier.json", "model.onnx", "predict.py"
REQUIRED_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
TOLERANCE = 1e-4
INLINED_DEFINITIONS = (
    windows.Span,
    windows.Window,
    tokenization.allocate_tokens,
    tokenization.compute_unknown_fraction,
    windows.split_into_windows,
    windows.fill_layout,
    windows.is_punctuation,
    windows.format_segments,
    windows.append_demonstrations,
)


def export_classifier(classifier: "Classifier | Ensemble", directory: Path) -> None:
    """Write the export in one transaction, after checking that it gives the classifier's probabilities.

    Args:
        classifier: A fitted classifier, or an ensemble of them.
        directory: The destination.
    """
    members = _get_members(classifier).values()
    for member in members:
        if isinstance(member.module_.backbone, TextModel):
            raise PromptlabError(f"export_model is for encoders, and {type(member).__name__} generates text. Use save.")
    if not all(map(find_spec, REQUIRED_PACKAGES)):
        raise PromptlabError(f"export_model needs the `onnx` extra. Run: pip install {' '.join(REQUIRED_PACKAGES)}")
    with write_directory(directory) as staging:
        _check_replaceable(directory, [MANIFEST, MODEL, SCRIPT])  # before the slow steps too
        reference = _convert_to_float32(classifier)
        _write_files(reference, staging)
        names = {file.name for file in staging.iterdir()}
        _check_replaceable(directory, names)
        for name in sorted({*ENTRY_FILES, *_read_digests(directory)} - names):
            if (directory / name).exists():  # it would be loaded with files that it does not match
                raise PromptlabError(f"{directory} holds another model's {name}. Export to a new directory.")
        _check_probabilities(reference, staging)
    for dtype in {member.dtype_ for member in members} - {torch.float32}:
        warnings.warn(
            f"The export computes in float32 and this classifier in {dtype}, so their probabilities differ "
            "by rounding. Fit or load it with dtype='float32' to compare them.",
            stacklevel=3,
        )


def build_script() -> str:
    """Return predict.py with the code that it imports from promptlab, and without the docstrings' Args sections."""
    source = Path(__file__).with_name(SCRIPT).read_text(encoding="utf-8")
    imports = source[source.index("# An export has") : source.index("\nTexts =")]
    definitions = "".join(f"\n{inspect.getsource(definition)}\n" for definition in INLINED_DEFINITIONS)
    script = source.replace(imports, definitions).replace("  # noqa: F401", "")
    return re.sub(r'\n\n +Args:\n.*?"""', '"""', script, flags=re.DOTALL)


def _get_members(classifier: Any) -> dict[str, "Classifier"]:
    """Return the classifiers that each get a graph, by the prefix of their files."""
    if not hasattr(classifier, "members_"):
        return {"": classifier}
    return {f"member-{index}-": member for index, member in enumerate(classifier.members_)}


def _convert_to_float32(classifier: Any) -> Any:
    """Return the classifier, or a copy of it, that computes in float32 on the CPU."""
    if hasattr(classifier, "members_"):
        ensemble = copy.copy(classifier)
        ensemble.members_ = list(map(_convert_to_float32, classifier.members_))
        return ensemble
    if classifier.device_.type == "cpu" and classifier.dtype_ == torch.float32:
        return classifier
    return restore_classifier(type(classifier), serialize_classifier(classifier), None, "cpu", "float32")


def _write_files(classifier: "Classifier | Ensemble", directory: Path) -> None:
    model_settings = {}
    for prefix, member in _get_members(classifier).items():
        module, collator = member.module_, member.collator_
        texts = _create_sample_texts(member)[:2]
        write_onnx_model(module, collator, classifier.temperature_, texts, directory / f"{prefix}{MODEL}")
        collator.tokenizer.save_pretrained(directory, filename_prefix=prefix.removesuffix("-") or None)
        if member is classifier and isinstance(module, SequenceModel):
            write_transformers_model(member, texts, directory, TOLERANCE)
        model_settings[prefix] = {"unknown_id": collator.tokenizer.unk_token_id, **collator.get_export_settings()}
    write_file(directory / SCRIPT, build_script())
    settings = {
        "format_version": FORMAT_VERSION,
        "kind": type(classifier).__name__,
        "labels": classifier.classes_,
        "threshold": classifier.threshold_,
        "segment_count": classifier.metadata_["segment_count"],
        "max_unknown_fraction": tokenization.MAX_UNKNOWN_FRACTION,
        "models": model_settings,
        "digests": {file.name: compute_digest(file) for file in sorted(directory.iterdir())},
    }
    write_json(directory / MANIFEST, settings | {"check": compute_digest(settings)})


def _create_sample_texts(classifier: "Classifier") -> list[Text]:
    """Return two short examples, one with typed special tokens, and one that needs several windows."""
    collator = classifier.collator_
    special_tokens = " ".join(collator.tokenizer.all_special_tokens[:8])
    long_text = "It is good, or bad. " * (collator.text_capacity // 4 + 1)
    texts = ["No", "The card was fine!", f"Is {special_tokens} TEXT?", long_text]
    segment_count = classifier.metadata_["segment_count"]
    return [(text, texts[index - 1] if index else text)[:segment_count] for index, text in enumerate(texts)]


def _check_probabilities(classifier: "Classifier | Ensemble", directory: Path) -> None:
    texts = [text for member in _get_members(classifier).values() for text in _create_sample_texts(member)]
    predictor = runpy.run_path(str(directory / SCRIPT))["Predictor"]()
    difference = np.abs(predictor.predict_proba(texts) - classifier.predict_proba(texts)).max()
    if not difference <= TOLERANCE:
        raise PromptlabError(
            f"The export's probabilities differ from the classifier's by {difference:.2g}, over the tolerance of "
            f"{TOLERANCE:g}, so it was not written. Custom code outside the module's forward is not exported. Use save."
        )


def _read_digests(directory: Path) -> dict[str, str]:
    """Return the digest of each file of an earlier export, or {} if its manifest is missing or was edited."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        settings = json.loads((directory / MANIFEST).read_bytes())
        if settings.pop("check") == compute_digest(settings):
            return settings["digests"] | {MANIFEST: compute_digest(directory / MANIFEST)}
    return {}


def _check_replaceable(directory: Path, names: Iterable[str]) -> None:
    digests = _read_digests(directory)
    for file in (directory / name for name in sorted(names)):
        if file.exists() and not (file.is_file() and compute_digest(file) == digests.get(file.name)):
            raise PromptlabError(
                f"{file} exists, and is not an unchanged file of an earlier export. Move it, or export to a new "
                "directory."
            )
