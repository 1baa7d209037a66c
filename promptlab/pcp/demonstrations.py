"""Demonstrations and LM-BFF (Gao et al. 2021): solved examples follow the input. The module is a plain `ClozeModel`."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from promptlab.classification.cloze import ManualPrompt
from promptlab.classification.modeling import ClozeModel
from promptlab.classification.template import MASK, ClozeCollator
from promptlab.classification.windows import Window, append_demonstrations
from promptlab.core.batching import Batch
from promptlab.core.errors import PromptlabError, check_counts
from promptlab.data.validation import LabelledTexts, Text
from promptlab.models.masked import MaskedLM
from promptlab.pcp.template_search import propose_templates
from promptlab.training.trainer import Collate

Round = list[list[int]]  # the token ids of one demonstration of each class


class DemonstrationCollator(ClozeCollator):
    """Appends demonstrations to each window: whole rounds of one for each class, or if none fits, as many as do.

    A window of the input and a demonstration each take at most half of `max_length`, so at least one always fits.

    Args:
        backbone: The masked language model.
        classifier: The estimator, for its settings and the examples in its `metadata_`.
    """

    def __init__(self, backbone: MaskedLM, classifier: "Demonstrations | LMBFF") -> None:
        max_length = min(classifier.max_length, backbone.max_length)
        super().__init__(backbone, classifier.template_, classifier.label_words_, max_length // 2)
        self.max_length = max_length
        self.per_class = classifier.per_class
        self.draws = classifier.draws
        self.seed = classifier.seed
        texts, targets = zip(*classifier.metadata_["examples"])
        self.pools: dict[int, list[tuple[Text, list[int]]]] = {target: [] for target in sorted(targets)}
        for text, target, (window, *_) in zip(texts, targets, super().encode(texts)):
            mask_index = window.token_types.index(MASK)
            solved_ids = window.input_ids[1:mask_index] + self.label_ids[target] + window.input_ids[mask_index + 1 :]
            self.pools[target].append((tuple(text), solved_ids))

    def encode(self, texts: Sequence[Text]) -> list[list[Window]]:
        """Return each window once for each of `draws` fixed samples of demonstrations, so that prediction averages.

        Args:
            texts: Tuples of one or two strings.
        """
        samples = self._sample_for_prediction()
        return [
            [append_demonstrations(window, rounds, self.max_length) for window in windows for rounds in samples]
            for windows in super().encode(texts)
        ]

    def get_export_settings(self) -> dict[str, Any]:
        """Return the base's settings, with the demonstrations that `encode` appends."""
        return super().get_export_settings() | {"demonstrations": self._sample_for_prediction()}

    def create_collate(self, train: LabelledTexts) -> Collate:
        """Return a collate function that samples new demonstrations for each example at each step.

        Args:
            train: The training examples.
        """
        examples = super().encode(train.texts)

        def collate(indices: list[int], step: int) -> list[Batch]:
            rng = random.Random(f"{self.seed} step {step}")
            joined = []
            for index in indices:
                rounds = self.sample_rounds(rng, excluded_text=train.texts[index])
                joined.append([append_demonstrations(window, rounds, self.max_length) for window in examples[index]])
            return self.create_micro_batches(joined, [train.targets[index] for index in indices])

        return collate

    def sample_rounds(self, rng: random.Random, excluded_text: Text | None = None) -> list[Round]:
        """Return up to `per_class` rounds, each in random order.

        Args:
            rng: The random generator.
            excluded_text: The input, which must not be shown its own label.
        """
        pools = [[token_ids for text, token_ids in pool if text != excluded_text] for pool in self.pools.values()]
        columns = [rng.sample(pool, min(len(pool), self.per_class)) for pool in pools]
        return [rng.sample(demonstrations, len(demonstrations)) for demonstrations in zip(*columns)]

    def _sample_for_prediction(self) -> list[list[Round]]:
        return [self.sample_rounds(random.Random(f"{self.seed} {index}")) for index in range(self.draws)]


@dataclass(eq=False, repr=False, kw_only=True)
class Demonstrations(ManualPrompt):
    """Solved training examples follow the input. With `steps=0` this is in-context learning. See also `ManualPrompt`.

    Args:
        per_class: Demonstrations of each class, of which as many as fit are used.
        draws: The number of samples of demonstrations that prediction averages over.
        max_length: The most tokens in an input with its demonstrations.
    """

    per_class: int = 1
    draws: int = 4
    max_length: int = 512

    def check_params(self) -> None:
        """Refuse invalid settings."""
        super().check_params()
        check_counts(per_class=self.per_class, draws=self.draws)

    def create_module(
        self: "Demonstrations | LMBFF", backbone: MaskedLM, train: LabelledTexts | None
    ) -> tuple[ClozeModel, ClozeCollator]:
        """Return the module and its collator.

        Args:
            backbone: The masked language model.
            train: The training examples, which are saved with the classifier; None for a saved classifier.
        """
        if train:
            self.metadata_["examples"] = list(zip(*train))
        collator = DemonstrationCollator(backbone, self)
        return (self.module_class or ClozeModel)(backbone, collator.label_ids, collator.template_ids), collator


@dataclass(eq=False, repr=False, kw_only=True)
class LMBFF(ManualPrompt):
    """`Demonstrations` with a searched template: T5 proposes some, each is fine-tuned, and `dev` selects one.

    Args:
        per_class: As in `Demonstrations`.
        draws: As in `Demonstrations`.
        max_length: As in `Demonstrations`.
        proposer: The T5 that proposes templates.
        beams: The width of its beam search.
        candidates: The number of proposed templates to fine-tune.
    """

    per_class: int = 1
    draws: int = 4
    max_length: int = 512
    proposer: str = "google-t5/t5-base"
    beams: int = 10
    candidates: int = 3

    create_module = Demonstrations.create_module

    def check_params(self) -> None:
        """Refuse invalid settings."""
        super().check_params()
        check_counts(per_class=self.per_class, draws=self.draws, beams=self.beams, candidates=self.candidates)

    def select_template(self, backbone: MaskedLM, train: LabelledTexts, dev: LabelledTexts | None) -> str:
        """Return the proposed template with the best validation score after fine-tuning.

        Args:
            backbone: The masked language model.
            train: The training examples.
            dev: The validation examples, which are required.
        """
        if dev is None:
            raise PromptlabError("LM-BFF selects its template on a validation set. Give dev=(texts, labels).")
        fallback = super().select_template(backbone, train, dev)
        labels = self.classes_[train.targets]
        words = [self.label_words_[label] for label in labels.tolist()]
        proposed = propose_templates(self.proposer, train.texts, words, self.beams, self.device_)[: self.candidates]
        settings = {field.name: getattr(self, field.name) for field in fields(ManualPrompt)}

        def score_template(template: str) -> tuple[float, float]:
            candidate = ManualPrompt(**settings).set_params(template=template)
            return candidate.fit(train.texts, labels, classes=self.classes_).compute_validation_score(dev)

        return max(proposed, key=score_template, default=fallback)
