"""The scikit-learn estimator: it validates input, builds a module and a collator, and calls the trainer."""

import importlib
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from promptlab.classification.callbacks import StepWatcher
from promptlab.classification.collation import Collator
from promptlab.classification.export import export_classifier
from promptlab.classification.inference import run_inference
from promptlab.classification.modeling import ClassifierModule
from promptlab.classification.prediction import BaseClassifier, Texts
from promptlab.classification.serialization import (
    find_subclass,
    restore_classifier,
    serialize_classifier,
    serialize_settings,
)
from promptlab.core.batching import Batch
from promptlab.core.cache import find_cache_key, get_unfinished_directory
from promptlab.core.devices import Device, choose_autocast_dtype, choose_device, seed_rng
from promptlab.core.errors import PromptlabError, check_counts, check_number
from promptlab.core.storage import SavedObject, load_object, save_object
from promptlab.data.validation import (
    Label,
    LabelledTexts,
    Text,
    find_classes,
    get_text_and_label_columns,
    validate_examples,
    validate_labels,
    validate_texts,
)
from promptlab.models.base import PretrainedModel
from promptlab.models.tokenization import check_script
from promptlab.training import trainer
from promptlab.training.callbacks import BestCheckpoint, Callback

MIN_EPOCH_STEPS = 4  # for the automatic length, an epoch counts as at least this many steps
MAX_EPOCH_STEPS = 50  # and as at most this many


class Components(NamedTuple):
    """What a method gives the trainer.

    Args:
        module: The module. Its parameters that require a gradient are trained.
        collator: Makes the module's batches.
        learning_rates: By name, the parameters that do not learn at `learning_rate`.
        callbacks: The method's own training callbacks.
    """

    module: ClassifierModule
    collator: Collator
    learning_rates: Mapping[str, float] | None = None
    callbacks: Sequence[Callback] = ()


@dataclass(eq=False, repr=False)
class Classifier(BaseClassifier):
    """The base of every classifier. A method implements `load_backbone` and `build_components`.

    Args:
        model: A hub name or a local directory.
        epochs: The exact number of passes over the examples.
        steps: The exact number of steps; 0 leaves the model as it is. With neither, the length is automatic.
        batch_size: Examples in a step.
        learning_rate: The peak learning rate.
        max_length: Tokens in a window. A longer text is split, and its windows' logits are averaged.
        seed: Seeds initialization, shuffling and dropout.
        device: The device, or None to choose.
        dtype: The autocast dtype, or None for the device's fastest. Trained weights are float32.
    """

    model: str | Path
    _: KW_ONLY
    epochs: int | None = None
    steps: int | None = None
    batch_size: int = 8
    learning_rate: float = 3e-5
    max_length: int = 256
    seed: int = 0
    device: Device = None
    dtype: str | None = None

    # The automatic length is AUTO_STEPS, or else AUTO_EPOCHS epochs of 4 to 50 steps, rounded up to whole epochs.
    AUTO_EPOCHS: ClassVar[int] = 6
    AUTO_STEPS: ClassVar[int | None] = None

    def check_params(self) -> None:
        """Refuse invalid settings. `metadata_` has `classes` and `segment_count`, and no model is loaded yet."""
        check_counts(batch_size=self.batch_size, max_length=self.max_length)
        check_number("learning_rate", self.learning_rate, minimum=0)
        if self.epochs is not None:
            check_counts(epochs=self.epochs)
        if self.steps is not None and not (isinstance(self.steps, Integral) and self.steps >= 0):
            raise PromptlabError(f"steps must be an integer of at least 0, not {self.steps!r}.")
        if self.epochs is not None and self.steps is not None:
            raise PromptlabError(f"Give epochs={self.epochs} or steps={self.steps}, and set the other to None.")

    @abstractmethod
    def load_backbone(self, revision: str | None) -> PretrainedModel:
        """Load `model` onto `device_`.

        Args:
            revision: The revision that a saved classifier was trained on, or None for the current one.
        """

    @abstractmethod
    def build_components(self, backbone: Any, train: LabelledTexts | None, dev: LabelledTexts | None) -> Components:
        """Build the module and its collator. What the examples decide, other than weights, goes in `metadata_`.

        Args:
            backbone: What `load_backbone` returned.
            train: The training examples, or None when a saved classifier is rebuilt from `metadata_`.
            dev: The validation examples, if any.
        """

    def fit(
        self,
        texts: Texts,
        labels: Iterable[Label],
        dev: tuple[Texts, Iterable[Label]] | pd.DataFrame | None = None,
        watch: Callable[[int], object] | None = None,
        *,
        callbacks: Sequence[Callback] = (),
        classes: Iterable[Label] = (),
    ) -> Self:
        """Train from the pretrained model. If training fails, an earlier fit stays as it was.

        After an interruption the same call resumes, unless it has `watch`, or a user's subclass, module or callback
        that has no `cache_key`.

        Args:
            texts: Strings, or tuples of two.
            labels: A string or an integer for each text.
            dev: (texts, labels) or a table of both. The best of four evenly spaced checkpoints on it is kept.
            watch: Called with the number of steps done, before the first step and after each.
            callbacks: Training callbacks. They may call the classifier's prediction methods.
            classes: Classes to include although no example has them.
        """
        labels = validate_labels(labels)
        all_classes = find_classes(validate_labels([*labels, *classes]))
        train = validate_examples(texts, labels, all_classes, None)
        segment_count = len(train.texts[0])
        validation = None
        if dev is not None:
            validation = validate_examples(*get_text_and_label_columns(dev), all_classes, segment_count)
        previous_state = dict(vars(self))
        try:
            with seed_rng(self.seed, choose_device(self.device)):
                self.initialize({"classes": all_classes, "segment_count": segment_count}, train, validation)
                self.train_module(train, validation, [*callbacks, StepWatcher(watch)] if watch else callbacks)
        except BaseException:
            self.__dict__ = previous_state
            raise
        return self

    def initialize(
        self,
        metadata: dict[str, Any],
        train: LabelledTexts | None = None,
        dev: LabelledTexts | None = None,
        revision: str | None = None,
    ) -> None:
        """Create the untrained `module_` and its `collator_`, for `fit` and for `load`.

        Args:
            metadata: JSON values: `classes`, `segment_count` and, from a saved classifier, the method's own.
            train: The training examples, or None for a saved classifier.
            dev: The validation examples, if any.
            revision: The base model's required revision, if any.
        """
        self.metadata_ = metadata
        self.classes_ = np.array(metadata["classes"])
        self.losses_: list[float] = []
        self.dev_scores_: dict[int, tuple[float, float]] = {}  # by step
        self.check_params()
        self.device_ = choose_device(self.device)
        backbone = self.load_backbone(revision)
        self.dtype_ = choose_autocast_dtype(self.device_, self.dtype, backbone.model.config.model_type)
        for examples in filter(None, (train, dev)):
            check_script(backbone.tokenizer, [segment for text in examples.texts for segment in text])
        self._components = self.build_components(backbone, train, dev)
        self.module_ = self._components.module.to(self.device_).eval()
        self.collator_ = self._components.collator
        if self.steps == 0:
            backbone.requires_grad_(False)
        self._saved_names = {name for name in self.module_.state_dict() if not name.startswith("backbone.")}
        self._saved_names |= {name for name, tensor in self.module_.named_parameters() if tensor.requires_grad}

    def train_module(self, train: LabelledTexts, dev: LabelledTexts | None, callbacks: Sequence[Callback]) -> None:
        """Run the trainer on `module_`.

        Args:
            train: The training examples.
            dev: The validation examples, if any.
            callbacks: The caller's callbacks.
        """
        step_count = self.count_steps(len(train.texts))
        if step_count == 0:
            return
        backbone = self.module_.backbone
        user_code = (self, getattr(self, "module_class", None), callbacks)  # each needs a `cache_key`
        key = find_cache_key(user_code, serialize_settings(self), backbone, self.dtype_, self.metadata_, train, dev)
        own_callbacks = list(self._components.callbacks)
        if dev:
            best_checkpoint = BestCheckpoint(lambda: self.compute_validation_score(dev))
            self.dev_scores_ = best_checkpoint.scores
            own_callbacks.append(best_checkpoint)
        self.module_.train()
        self.losses_ = trainer.train(
            self.module_,
            self.collator_.create_collate(train),
            range(len(train.texts)),
            trainer.TrainingArguments(step_count, self.batch_size, self.learning_rate, self.seed),
            learning_rates=self._components.learning_rates,
            dtype=self.dtype_,
            callbacks=[*own_callbacks, *callbacks],
            checkpoint_directory=get_unfinished_directory(key) if key else None,
            capture=trainer.can_capture(self.module_, callbacks),
        )
        self.module_.eval()

    def count_steps(self, example_count: int) -> int:
        """Return the number of steps that `fit` takes.

        Args:
            example_count: The number of training examples.
        """
        if self.steps is not None:
            return self.steps
        epoch_steps = math.ceil(example_count / self.batch_size)
        auto_steps = self.AUTO_STEPS or self.AUTO_EPOCHS * min(max(epoch_steps, MIN_EPOCH_STEPS), MAX_EPOCH_STEPS)
        return epoch_steps * (self.epochs or math.ceil(auto_steps / epoch_steps))

    def validate_inputs(self, texts: Texts) -> list[Text]:
        """Return the texts as tuples, or refuse what `fit` would refuse.

        Args:
            texts: Strings or pairs.
        """
        self.check_fitted()
        validated = validate_texts(texts, self.metadata_["segment_count"])
        check_script(self.collator_.tokenizer, [segment for text in validated for segment in text])
        return validated

    def map_texts(self, function: Callable[[Batch], Tensor], texts: Sequence[Text]) -> Tensor:
        """Return `function`'s mean output over each text's windows, [texts, ...] on the CPU, without dropout.

        Args:
            function: Maps a collated batch to [batch, ...].
            texts: Validated texts.
        """
        return run_inference(self.module_, self.collator_, texts, self.dtype_, function)

    def compute_log_probs(self, texts: Sequence[Text]) -> Tensor:
        """Return the log-probabilities [texts, classes] in float64, before calibration.

        Args:
            texts: Validated texts.
        """
        logits = self.map_texts(self.module_, texts) if texts else torch.zeros(0, len(self.classes_))
        return logits.double().log_softmax(1)

    def compute_validation_score(self, dev: LabelledTexts) -> tuple[float, float]:
        """Return the accuracy and, to break its many ties on a small set, the mean log-likelihood.

        Args:
            dev: The validation examples.
        """
        log_probs = self.compute_log_probs(dev.texts)
        targets = torch.tensor(dev.targets)
        accuracy = (log_probs.argmax(1) == targets).double().mean()
        return accuracy.item(), -F.nll_loss(log_probs, targets).item()

    @property
    def cache_key(self) -> str | None:
        """Identify the code, to which callers add the settings. None for a user's class without its own `cache_key`."""
        return type(self).__name__ if type(self).__module__.startswith("promptlab.") else None

    def get_trained_weights(self) -> dict[str, Tensor]:
        """Return the tensors that `save` writes, by name."""
        self.check_fitted()
        return {name: tensor for name, tensor in self.module_.state_dict().items() if name in self._saved_names}

    def save(self, directory: str | Path) -> None:
        """Save the settings and the trained weights. The base model is recorded by name and revision.

        Args:
            directory: The destination.
        """
        save_object(directory, type(self).__name__, *serialize_classifier(self))

    def export_model(self, directory: str | Path) -> None:
        """Write model.onnx, the tokenizer, the labels and a predict.py that needs only onnxruntime and tokenizers.

        The export computes in float32, includes the calibration, and is checked against the classifier.

        Args:
            directory: The destination. Only the unchanged files of an earlier export are replaced.
        """
        self.check_fitted()
        export_classifier(self, Path(directory).expanduser())

    @classmethod
    def load(
        cls, directory: str | Path, *, model: str | Path | None = None, device: Device = None, dtype: str | None = None
    ) -> Self:
        """Open what `save` wrote.

        Args:
            directory: The saved classifier.
            model: Another base model, or a new path of the same. Without it, only the saved revision is accepted.
            device: The device, or None to choose.
            dtype: The autocast dtype, or None for the saved setting.
        """
        return restore_classifier(cls, load_object(directory, cls.__name__), model, device, dtype)


def restore_any_classifier(
    saved: SavedObject, model: str | Path | None, device: Device, dtype: str | None
) -> Classifier:
    """Rebuild a fitted classifier of the class that it was saved with.

    Args:
        saved: What `serialize_classifier` returned.
        model: As for `Classifier.load`.
        device: As for `Classifier.load`.
        dtype: As for `Classifier.load`.
    """
    kind = saved.info["kind"]
    getattr(importlib.import_module("promptlab"), kind, None)  # another method's class is imported on first use
    return restore_classifier(find_subclass(Classifier, kind), saved, model, device, dtype)
