"""The UDG estimator: generate a training set, then fit a classifier to it. The method itself is in modeling.py."""

import random
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import ClassVar, Self, TypeAlias

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, clone

from promptlab.classification.cloze import ManualPrompt
from promptlab.classification.estimator import Classifier, restore_any_classifier
from promptlab.classification.prediction import Texts
from promptlab.classification.serialization import serialize_classifier
from promptlab.core.devices import Device
from promptlab.core.errors import PromptlabError, check_counts
from promptlab.core.storage import SavedObject, load_object, save_object
from promptlab.data.tables import write_table
from promptlab.data.validation import (
    Label,
    find_classes,
    get_text_and_label_columns,
    validate_examples,
    validate_labels,
    validate_texts,
)
from promptlab.generation.base import Generator, IncompleteError, TextFunction, call_generator, retain_results
from promptlab.generation.sampling import SamplingParams
from promptlab.udg.filtering import assign_statuses, clean_reply, shorten_text
from promptlab.udg.modeling import NoisyLabelAnnealing, build_prompt

DEFAULT_SAMPLING = SamplingParams(max_new_tokens=48, temperature=0.8, top_k=40)
MIN_EXAMPLE_CHARACTERS = 10
MAX_EXAMPLE_CHARACTERS = 400
MAX_ROWS = 1_000_000

LabelledData: TypeAlias = tuple[Texts, Iterable[Label]] | pd.DataFrame


@dataclass(eq=False, repr=False)
class DefaultClassifier(ManualPrompt):
    """A cloze classifier that trains for 40 steps, rounded up to whole epochs. It takes `ManualPrompt`'s arguments.

    A new classification head, as in the paper, learns far more slowly from noisy examples.

    Args:
        model: A masked language model's hub name or directory.
        batch_size: Examples in a step.
        learning_rate: The peak learning rate.
    """

    model: str | Path = "FacebookAI/roberta-base"
    _: KW_ONLY
    batch_size: int = 16
    learning_rate: float = 1e-5

    AUTO_STEPS: ClassVar[int | None] = 40


@dataclass(eq=False, repr=False)
class UDG(ClassifierMixin, BaseEstimator):
    """A classifier that is trained on generated texts, and needs no labelled example.

    Args:
        generator: A Generator, or a function from a list of prompts to as many texts.
        task: What the texts are, such as "Movie reviews.".
        labels: For each label, a description for the generator to continue, such as "A bad review:".
        classifier: Any of promptlab's classifiers, not yet fitted. None means `DefaultClassifier()`.
        n_per_class: The number of texts to generate for each label.
        k: The number of unlabelled texts in each prompt.
        samples_per_prompt: The number of texts to generate from each prompt.
        top_k: Sample among this many tokens. None means the value that the generator was given, or else 40.
        temperature: The sampling temperature. None means the value that the generator was given, or else 0.8.
        max_new_tokens: The most tokens in a text. None means the value that the generator was given, or else 48.
        anneal: Use noisy label annealing. False trains on every generated text that passes the filters.
        seed: Seeds generation, and the classifier unless it has its own seed.
        device: The classifier's device, unless it has its own.
    """

    generator: Generator | TextFunction | None
    _: KW_ONLY
    task: str
    labels: Mapping[Label, str]
    classifier: Classifier | None = None
    n_per_class: int = 500
    k: int = 4
    samples_per_prompt: int = 4
    top_k: int | None = None
    temperature: float | None = None
    max_new_tokens: int | None = None
    anneal: bool = True
    seed: int = 0
    device: Device = None

    def generate(self, texts: Iterable[str] = ()) -> pd.DataFrame:
        """Return every generated `text` with its `label` and its `status`: kept, empty, duplicate or copied.

        Args:
            texts: Unlabelled texts, from which the prompts' examples are sampled.
        """
        self._check_params()
        sampling = self._get_sampling()
        unlabelled = [text for (text,) in validate_texts(texts, 1)]
        if self.k and not unlabelled:
            raise PromptlabError("Give some unlabelled texts to show the generator, or set k=0.")
        labels, prompts = zip(*self._build_fitting_prompts(unlabelled, sampling.max_new_tokens))
        with retain_results(self.generator):
            try:
                replies = call_generator(
                    self.generator,
                    list(prompts),
                    plain=True,
                    one_line=True,
                    seed=self.seed,
                    max_new_tokens=sampling.max_new_tokens,
                    temperature=sampling.temperature,
                    top_k=sampling.top_k,
                )
            except IncompleteError as error:  # a prompt that the server refused counts as an empty text
                if not any(error.texts):
                    raise
                warnings.warn(str(error), stacklevel=2)
                replies = list(error.texts)
        generated = [clean_reply(reply, self.labels[label]) for reply, label in zip(replies, labels)]
        return pd.DataFrame({"text": generated, "label": labels, "status": assign_statuses(generated, prompts)})

    def fit(
        self,
        texts: Iterable[str] = (),
        y: None = None,
        *,
        dev: LabelledData | None = None,
        real: LabelledData | None = None,
    ) -> Self:
        """Generate a training set, which is kept in `generated_`, and train the classifier on it.

        Args:
            texts: Unlabelled texts.
            y: Must be None.
            dev: (texts, labels) on which the best checkpoint is chosen.
            real: (texts, labels) to train on beside the generated ones. Annealing never drops them.
        """
        if y is not None:
            raise PromptlabError(
                "UDG's texts need no labels. To train on labelled rows too, give real=(texts, labels)."
            )
        # All input is validated before any text is paid for.
        classes = self._check_params()
        self._create_classifier(classes)
        dev = None if dev is None else _validate_columns(dev, classes)
        real = None if real is None else _validate_columns(real, classes)
        with retain_results(self.generator):
            self.generated_ = self.generate(texts)
            return self.fit_generated(self.generated_, dev=dev, real=real)

    def fit_generated(
        self,
        rows: pd.DataFrame | Iterable[Mapping[str, object]],
        *,
        dev: LabelledData | None = None,
        real: LabelledData | None = None,
    ) -> Self:
        """Train the classifier: the second half of `fit`. In `rows_`, annealing sets the status "dropped".

        Args:
            rows: A table from `generate` or `export`.
            dev: As for `fit`.
            real: As for `fit`.
        """
        classes = self._check_params()
        table = _validate_rows(pd.DataFrame(rows), classes)
        kept = table[table["status"] == "kept"]
        real_texts, real_labels = ([], []) if real is None else _validate_columns(real, classes)
        labels = validate_labels([*kept["label"], *real_labels])
        examples = validate_examples([*kept["text"], *real_texts], labels, classes, None)

        classifier = self._create_classifier(classes)
        annealing = NoisyLabelAnnealing(classifier, examples, len(kept))
        classifier.fit(examples.texts, labels, dev, callbacks=[annealing] if self.anneal else [], classes=classes)

        dropped_at = {kept.index[index]: progress for index, progress in annealing.dropped_at.items()}
        table["dropped at"] = pd.Series(dropped_at, dtype=float)
        table.loc[table["dropped at"].notna(), "status"] = "dropped"
        self.classifier_ = classifier
        self.classes_ = classifier.classes_
        self.rows_ = table
        remaining = {label for index, label in enumerate(labels) if index not in annealing.dropped_at}
        empty = [label for label in classes if label not in remaining]
        if empty:
            warnings.warn(f"No training row is left for {empty}. Reword the description of each.", stacklevel=2)
        return self

    def predict_proba(self, texts: Texts) -> np.ndarray:
        """Return the probabilities [texts, classes], in the order of `classes_`.

        Args:
            texts: The texts to classify.
        """
        return self._get_fitted_classifier().predict_proba(texts)

    def predict(self, texts: Texts) -> np.ndarray:
        """Return the most probable label of each text.

        Args:
            texts: The texts to classify.
        """
        return self._get_fitted_classifier().predict(texts)

    def calibrate(
        self, texts: Texts, labels: Iterable[Label], *, precision: float | None = None, confidence: float = 0.9
    ) -> Self:
        """Calibrate the classifier on real labelled texts, as `Classifier.calibrate` does.

        Args:
            texts: Held-out texts.
            labels: The label of each text.
            precision: The required accuracy of the labels that `predict_or_abstain` returns.
            confidence: The one-sided confidence level at which the examples must show that precision.
        """
        self._get_fitted_classifier().calibrate(texts, labels, precision=precision, confidence=confidence)
        return self

    @property
    def threshold_(self) -> float | None:
        """The probability below which the classifier abstains: None until `calibrate` is given a precision."""
        return self.classifier_.threshold_

    def predict_or_abstain(self, texts: Texts) -> np.ndarray:
        """Return the most probable label of each text, or None where its probability is below `threshold_`.

        Args:
            texts: The texts to classify.
        """
        return self._get_fitted_classifier().predict_or_abstain(texts)

    def export_model(self, directory: str | Path) -> None:
        """Export the classifier to ONNX, as `Classifier.export_model` does.

        Args:
            directory: The destination.
        """
        self._get_fitted_classifier().export_model(directory)

    def export(self, path: str | Path) -> None:
        """Write the generated rows that were kept.

        Args:
            path: A .csv or .jsonl file.
        """
        self._get_fitted_classifier()
        write_table(path, self.rows_.loc[self.rows_["status"] == "kept", ["text", "label"]])

    def save(self, directory: str | Path) -> None:
        """Save the settings, the generated rows and the classifier. The generator, and so any API key, is left out.

        Args:
            directory: The destination.
        """
        classifier_info, tensors = serialize_classifier(self._get_fitted_classifier())
        settings = self.get_params(deep=False) | {"generator": None, "classifier": None, "device": None}
        info = {
            "settings": settings | {"labels": list(self.labels.items())},
            "rows": self.rows_.astype(object).where(self.rows_.notna(), None).to_dict("list"),
            "classifier": classifier_info,
        }
        save_object(directory, "UDG", info, tensors)

    @classmethod
    def load(
        cls,
        directory: str | Path,
        generator: Generator | TextFunction | None = None,
        *,
        model: str | Path | None = None,
        device: Device = None,
        dtype: str | None = None,
    ) -> Self:
        """Open what `save` wrote.

        Args:
            directory: The saved object.
            generator: Needed only to generate again.
            model: As for `Classifier.load`.
            device: As for `Classifier.load`.
            dtype: As for `Classifier.load`.
        """
        info, tensors = load_object(directory, "UDG")
        udg = cls(**info["settings"] | {"generator": generator, "labels": dict(info["settings"]["labels"])})
        udg.classifier_ = restore_any_classifier(SavedObject(info["classifier"], tensors), model, device, dtype)
        udg.classifier = clone(udg.classifier_)
        udg.classes_ = udg.classifier_.classes_
        udg.rows_ = pd.DataFrame(info["rows"]).astype({"dropped at": float})
        return udg

    def _build_fitting_prompts(self, unlabelled: list[str], max_new_tokens: int) -> list[tuple[Label, str]]:
        """Shorten the examples until every prompt fits the generator's context window."""
        max_characters = MAX_EXAMPLE_CHARACTERS
        while max_characters >= MIN_EXAMPLE_CHARACTERS:
            requests = self._build_prompts(unlabelled, max_characters)
            prompts = list({prompt for _, prompt in requests})
            if not isinstance(self.generator, Generator) or self.generator.fits_context(prompts, max_new_tokens):
                return requests
            max_characters = max_characters * 3 // 4
        raise PromptlabError("The prompts do not fit the generator's context window. Lower k or max_new_tokens.")

    def _build_prompts(self, unlabelled: list[str], max_characters: int) -> list[tuple[Label, str]]:
        """Return (label, prompt) for each text. All labels share each sample of examples, so it is prefilled once."""
        requests = []
        for start in range(0, self.n_per_class, self.samples_per_prompt):
            sample = random.Random(f"{self.seed} {start}").sample(unlabelled, min(self.k, len(unlabelled)))
            examples = [shorten_text(text, max_characters) for text in sample]
            prompts = [(label, build_prompt(self.task, examples, text)) for label, text in self.labels.items()]
            requests += prompts * min(self.samples_per_prompt, self.n_per_class - start)
        return requests

    def _get_sampling(self) -> SamplingParams:
        """A setting given to UDG overrides one given to the generator, which overrides UDG's default."""
        settings = dict(self.generator.explicit_sampling) if isinstance(self.generator, Generator) else {}
        for name in ("max_new_tokens", "temperature", "top_k"):
            if getattr(self, name) is not None:
                settings[name] = getattr(self, name)
        sampling = replace(DEFAULT_SAMPLING, **settings)
        if sampling.temperature == 0:
            raise PromptlabError("With temperature=0 every sample of a prompt is the same. Give UDG temperature=0.8.")
        return sampling

    def _create_classifier(self, classes: list[Label]) -> Classifier:
        """Return an unfitted classifier whose settings are valid for these classes."""
        classifier = clone(self.classifier or DefaultClassifier())
        classifier.set_params(seed=classifier.seed or self.seed, device=classifier.device or self.device)
        classifier.metadata_ = {"classes": classes, "segment_count": 1}
        try:
            classifier.check_params()
        except PromptlabError as error:
            raise PromptlabError(f"In UDG's classifier={type(classifier).__name__}(...): {error}") from None
        return classifier

    def _check_params(self) -> list[Label]:
        """Refuse invalid settings, and return the classes."""
        descriptions = list(self.labels.values()) if isinstance(self.labels, Mapping) else [""]
        are_texts = all(isinstance(description, str) and description.strip() for description in descriptions)
        if not are_texts or not isinstance(self.task, str) or len(set(descriptions)) < len(descriptions):
            raise PromptlabError("Give task='Movie reviews.' and labels={'neg': 'A bad review:', …}, all different.")
        if not isinstance(self.classifier, Classifier | None):
            raise PromptlabError("classifier is one of promptlab's, such as pl.FineTuning('FacebookAI/roberta-base').")
        check_counts(n_per_class=self.n_per_class, samples_per_prompt=self.samples_per_prompt, k=self.k or 1)
        if self.n_per_class * len(self.labels) > MAX_ROWS:
            raise PromptlabError(f"That is over {MAX_ROWS:,} generated rows. Lower n_per_class.")
        return find_classes(validate_labels(self.labels))

    def _get_fitted_classifier(self) -> Classifier:
        if not hasattr(self, "classifier_"):
            raise PromptlabError("This classifier is not trained yet. Call fit(unlabelled_texts) first.")
        return self.classifier_


def _validate_columns(data: LabelledData, classes: list[Label]) -> tuple[list[str], list[Label]]:
    """Return (texts, labels) as lists, which can be read more than once."""
    examples = validate_examples(*get_text_and_label_columns(data), classes, 1)
    return [text for (text,) in examples.texts], [classes[target] for target in examples.targets]


def _validate_rows(table: pd.DataFrame, classes: list[Label]) -> pd.DataFrame:
    """Return a copy with typed labels and a status in each row. What an earlier fit dropped is kept again."""
    by_name = {str(label): label for label in classes}  # a file holds its labels as text
    if not {"text", "label"} <= set(table) or not table["label"].astype(str).isin(by_name).all():
        raise PromptlabError(f"Give a table with the columns text and label, whose labels are among {classes}.")
    table = table.assign(label=table["label"].astype(str).map(by_name), status=table.get("status", "kept"))
    table = table.replace({"status": {"dropped": "kept"}}).reset_index(drop=True)
    if table.loc[table["status"] == "kept", "label"].nunique() < 2:
        raise PromptlabError(
            f"Fewer than two classes got a usable text: {table['status'].value_counts().to_dict()}. If they are "
            "duplicates, the generator is not sampling. If they are empty, reword the labels' descriptions."
        )
    return table
