"""Several classifiers as one: the product of their probabilities, which is the sum of their logits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pandas as pd
import torch
from sklearn.base import clone
from torch import Tensor

from promptlab.classification.estimator import Classifier, restore_any_classifier
from promptlab.classification.export import export_classifier
from promptlab.classification.prediction import BaseClassifier, Texts
from promptlab.classification.serialization import serialize_classifier
from promptlab.core.devices import Device
from promptlab.core.errors import PromptlabError
from promptlab.core.storage import SavedObject, load_object, save_object
from promptlab.data.validation import Label, Text, get_text_and_label_columns, validate_labels, validate_texts


@dataclass(eq=False, repr=False)
class Ensemble(BaseClassifier):
    """Trains each member on the same examples, and adds their logits. `members_` holds the fitted ones.

    Args:
        members: Any of promptlab's classifiers but UDG. They are cloned, and stay as they are.
    """

    members: Sequence[Classifier]

    def fit(
        self, texts: Texts, labels: Iterable[Label], dev: tuple[Texts, Iterable[Label]] | pd.DataFrame | None = None
    ) -> Self:
        """Train the members in order. If one fails, an earlier fit stays as it was.

        Args:
            texts: Strings, or tuples of two.
            labels: A string or an integer for each text.
            dev: (texts, labels) or a table of both, on which each member selects its checkpoint.
        """
        _check_members(self.members)
        columns = validate_texts(texts, None), validate_labels(labels)  # as lists, which every member can read
        if dev is not None:
            dev_texts, dev_labels = get_text_and_label_columns(dev)
            dev = validate_texts(dev_texts, None), validate_labels(dev_labels)
        return self._set_fitted_members([clone(member).fit(*columns, dev) for member in self.members])

    @classmethod
    def from_fitted(cls, members: Sequence[Classifier]) -> Self:
        """Combine fitted classifiers without training them again. Their own calibrations are not used.

        Args:
            members: Classifiers of the same classes. They are shared, and not copied.
        """
        _check_members(members)
        for member in members:
            member.check_fitted()
        return cls(clone(list(members)))._set_fitted_members(list(members))

    def _set_fitted_members(self, members: list[Classifier]) -> Self:
        first, *others = ({key: member.metadata_[key] for key in ("classes", "segment_count")} for member in members)
        for other in others:
            if other != first:
                raise PromptlabError(f"The members must have the same classes and inputs, not {first} and {other}.")
        self.members_ = members
        self.metadata_ = first
        self.classes_ = members[0].classes_
        return self

    def validate_inputs(self, texts: Texts) -> list[Text]:
        """Return the texts as tuples, or refuse what any member would refuse.

        Args:
            texts: Strings or pairs.
        """
        self.check_fitted()
        validated = self.members_[0].validate_inputs(texts)
        for member in self.members_[1:]:
            member.validate_inputs(validated)
        return validated

    def compute_log_probs(self, texts: Sequence[Text]) -> Tensor:
        """Return the normalized sum of the members' log-probabilities, [texts, classes].

        Args:
            texts: Validated texts.
        """
        return torch.stack([member.compute_log_probs(texts) for member in self.members_]).sum(0).log_softmax(1)

    def save(self, directory: str | Path) -> None:
        """Save every member, and the calibration, as one object.

        Args:
            directory: The destination.
        """
        self.check_fitted()
        saved = [serialize_classifier(member) for member in self.members_]
        tensors = {
            f"{index}.{name}": tensor for index, item in enumerate(saved) for name, tensor in item.tensors.items()
        }
        info = {"metadata": self.metadata_, "members": [item.info for item in saved]}
        save_object(directory, "Ensemble", info, tensors)

    @classmethod
    def load(
        cls,
        directory: str | Path,
        *,
        models: Sequence[str | Path | None] | None = None,
        device: Device = None,
        dtype: str | None = None,
    ) -> Self:
        """Open what `save` wrote.

        Args:
            directory: The saved ensemble.
            models: For each member, the `model` of `Classifier.load`.
            device: The device, or None to choose.
            dtype: The autocast dtype, or None for each member's saved setting.
        """
        info, tensors = load_object(directory, "Ensemble")
        models = [None] * len(info["members"]) if models is None else models
        if isinstance(models, str | Path) or len(models) != len(info["members"]):
            raise PromptlabError(f"models must be a list with an item for each of {len(info['members'])} members.")
        members = []
        for index, (member_info, model) in enumerate(zip(info["members"], models)):
            prefix = f"{index}."
            weights = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
            members.append(restore_any_classifier(SavedObject(member_info, weights), model, device, dtype))
        ensemble = cls.from_fitted(members)
        ensemble.metadata_ = info["metadata"]
        return ensemble

    def export_model(self, directory: str | Path) -> None:
        """Write each member as `Classifier.export_model` does, with one predict.py that adds their logits.

        Args:
            directory: The destination.
        """
        self.check_fitted()
        export_classifier(self, Path(directory).expanduser())


def _check_members(members: Sequence[Classifier]) -> None:
    if not isinstance(members, Sequence) or not members or not all(isinstance(item, Classifier) for item in members):
        raise PromptlabError(
            "members must be a list of classifiers, such as [pl.PCP(...), pl.EmbeddingClassifier(...)]."
        )
