"""Classifying by filling a blank, with a discrete template. PCP and its baselines extend this estimator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from promptlab.classification.callbacks import ExampleFilter
from promptlab.classification.estimator import Classifier, Components
from promptlab.classification.inference import run_inference
from promptlab.classification.modeling import ClozeModel, compute_masked_mean
from promptlab.classification.probe import Probe
from promptlab.classification.sequence import prepare_fine_tuning
from promptlab.classification.template import ClozeCollator, check_template
from promptlab.core.batching import Batch
from promptlab.core.errors import check_number
from promptlab.data.validation import Label, LabelledTexts, get_label_words
from promptlab.models.masked import MaskedLM
from promptlab.training.callbacks import Callback

# The candidates for a task that has no template, by segment count.
GENERAL_TEMPLATES = {
    1: ["{text} It was [MASK].", "{text} This is [MASK].", "{text} This is about [MASK].", "[MASK]: {text}"],
    2: ["{a}? [MASK], {b}", "{a} [MASK], {b}"],
}
MAX_SELECTION_EXAMPLES = 64
MAX_PROBE_EXAMPLES = 1024


@dataclass(eq=False, repr=False, kw_only=True)
class ManualPrompt(Classifier):
    """Fine-tunes a masked language model to put the label word at a template's mask. See also `Classifier`.

    Args:
        template: A string with `{text}`, or `{a}` and `{b}`, and `[MASK]`. None selects the general template with the
            lowest loss on the training examples.
        label_words: The verbalizer, {label: word}. None uses the labels' names, which must not be numbers.
        probe: Add the logits of a ridge regression on a middle layer.
        added_rate: The learning rate of every parameter outside the pretrained model.
        module_class: A subclass of the method's module (here `ClozeModel`) to train in its place.
    """

    template: str | None = None
    label_words: Mapping[Label, str] | None = None
    probe: bool = False
    added_rate: float = 1e-3
    module_class: type[ClozeModel] | None = None

    if TYPE_CHECKING:  # at run time an annotation would become a dataclass field
        module_: ClozeModel = field(init=False)

    @property
    def template_(self) -> str:
        """The template in use, given or selected."""
        return self.metadata_["template"]

    def check_params(self) -> None:
        """Refuse invalid settings, and resolve `label_words_`."""
        super().check_params()
        check_number("added_rate", self.added_rate, minimum=0)
        if self.template is not None:
            check_template(self.template, self.metadata_["segment_count"])
        self.label_words_ = get_label_words(self.metadata_["classes"], self.label_words)

    def load_backbone(self, revision: str | None) -> MaskedLM:
        """Load the masked language model.

        Args:
            revision: The required revision, if any.
        """
        return MaskedLM(self.model, self.device_, revision=revision)

    def build_components(
        self, backbone: MaskedLM, train: LabelledTexts | None, dev: LabelledTexts | None
    ) -> Components:
        """Select the template, and build the module and its collator.

        Args:
            backbone: The masked language model.
            train: The training examples, or None for a saved classifier.
            dev: The validation examples, if any.
        """
        if train:
            self.metadata_["template"] = self.select_template(backbone, train, dev)
        module, collator = self.create_module(backbone, train)
        if self.probe:
            module.probe = Probe(backbone.hidden_size, len(self.classes_))
        return prepare_fine_tuning(self, module, collator, train, self.added_rate)

    def create_module(self, backbone: MaskedLM, train: LabelledTexts | None) -> tuple[ClozeModel, ClozeCollator]:
        """Return the method's module and collator for `template_`.

        Args:
            backbone: The masked language model.
            train: The training examples, or None for a saved classifier.
        """
        collator = ClozeCollator(backbone, self.template_, self.label_words_, self.max_length)
        return (self.module_class or ClozeModel)(backbone, collator.label_ids, collator.template_ids), collator

    def select_template(self, backbone: MaskedLM, train: LabelledTexts, dev: LabelledTexts | None) -> str:
        """Return `template`, or else the general template with the lowest zero-shot loss.

        Args:
            backbone: The masked language model.
            train: The training examples.
            dev: The validation examples, if any.
        """
        if self.template is not None:
            return self.template
        sample = torch.randperm(len(train.texts))[:MAX_SELECTION_EXAMPLES].tolist()
        texts = [train.texts[index] for index in sample]
        targets = torch.tensor(train.targets)[sample]

        def compute_loss(template: str) -> float:
            collator = ClozeCollator(backbone, template, self.label_words_, self.max_length)
            module = ClozeModel(backbone, collator.label_ids, collator.template_ids).eval()
            logits = run_inference(module, collator, texts, self.dtype_)
            return F.cross_entropy(logits - logits.mean(0), targets).item()  # training soon removes the label prior

        return min(GENERAL_TEMPLATES[self.metadata_["segment_count"]], key=compute_loss)

    def train_module(self, train: LabelledTexts, dev: LabelledTexts | None, callbacks: Sequence[Callback]) -> None:
        """Run the trainer, then fit the probe on the examples that no callback dropped.

        Args:
            train: The training examples.
            dev: The validation examples, if any.
            callbacks: The caller's callbacks.
        """
        super().train_module(train, dev, callbacks)
        filters = [callback for callback in callbacks if isinstance(callback, ExampleFilter)]
        kept = sorted(set(range(len(train.texts))).difference(*(callback.dropped_at for callback in filters)))
        if self.module_.probe and len(kept) > 1:
            sample = [kept[index] for index in torch.randperm(len(kept))[:MAX_PROBE_EXAMPLES]]
            states = self.map_texts(self._compute_probe_inputs, [train.texts[index] for index in sample])
            self.module_.probe.fit(states, torch.tensor(train.targets)[sample])

    def _compute_probe_inputs(self, batch: Batch) -> Tensor:
        output = self.module_.backbone(self.module_.embed_inputs(batch), batch["attention_mask"], batch["mask_index"])
        return compute_masked_mean(output.middle_states, batch["text_mask"])
