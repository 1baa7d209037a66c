"""Text-to-text classification: the model generates a label word, and a class's logit is that word's log-probability."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from promptlab.classification.collation import Collator
from promptlab.classification.estimator import Classifier
from promptlab.classification.modeling import ClassifierModule
from promptlab.classification.prediction import Texts
from promptlab.classification.windows import Span, Window
from promptlab.core.batching import IGNORE_INDEX, Batch, pad_sequences
from promptlab.core.errors import PromptlabError
from promptlab.data.validation import Label, get_label_words
from promptlab.models.base import TargetScores, TextModel
from promptlab.models.tokenization import get_special_tokens, tokenize, tokenize_label_words

SENTINEL = "<extra_id_0>"  # the first token of every target in T5's span corruption
CLASSES_PER_PASS = 4  # scoring this many label words takes about the memory of one forward pass over the input


class TextToTextModel(ClassifierModule):
    """Scores each class by log p(label word, end token | input), with teacher forcing.

    Args:
        backbone: A causal or sequence-to-sequence model.
        target_ids: The tokens that the model should generate for each class.
    """

    backbone: TextModel
    target_ids: Tensor

    def __init__(self, backbone: TextModel, target_ids: Sequence[list[int]]) -> None:
        super().__init__(backbone)
        self.register_buffer("target_ids", pad_sequences(target_ids, IGNORE_INDEX), persistent=False)

    def score_targets(self, batch: Batch, target_ids: Tensor) -> TargetScores:
        """Return each target's log-probability and whether greedy decoding yields it, both [batch, targets].

        Args:
            batch: `input_ids` and `attention_mask` [batch, length].
            target_ids: [batch, targets, tokens].
        """
        return self.backbone.score_targets(batch["input_ids"], batch["attention_mask"], target_ids)

    def score_classes(self, batch: Batch) -> TargetScores:
        """Return `score_targets` with every class's label word as a target.

        Args:
            batch: `input_ids` and `attention_mask` [batch, length].
        """
        return self.score_targets(batch, self.target_ids.expand(len(batch["input_ids"]), -1, -1))

    def forward(self, batch: Batch) -> Tensor:
        """Return the logits [batch, classes].

        Args:
            batch: `input_ids` and `attention_mask` [batch, length].
        """
        return self.score_classes(batch).log_probs

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return −log p(correct label word, end token | input) over the whole vocabulary, per target token.

        Args:
            batch: The inputs of `forward`, with `labels` and `loss_weight` [batch].
        """
        log_probs = self.score_targets(batch, self.target_ids[batch["labels"], None]).log_probs
        return -(log_probs[:, 0] * batch["loss_weight"]).sum()


class TextToTextCollator(Collator):
    """Lays out an input as instruction and text, and tokenizes each class's target.

    Args:
        classifier: The estimator, for its settings and its classes.
        backbone: A causal or sequence-to-sequence model.
        prompt_length: The number of soft prompt vectors that the module puts before each window.
        n_prompts: The number of times that the module repeats each window.
    """

    def __init__(
        self, classifier: "TextToTextClassifier", backbone: TextModel, prompt_length: int = 0, n_prompts: int = 1
    ) -> None:
        tokenizer = backbone.tokenizer
        if classifier.sentinel and SENTINEL not in tokenizer.get_vocab():
            raise PromptlabError(f"{backbone.name} has no sentinel tokens. Leave sentinel=False.")
        start_ids, end_ids = get_special_tokens(tokenizer)
        instruction = f"{classifier.instruction}\n" if classifier.instruction else ""
        instruction_ids, separator_ids, newline_ids = tokenize(tokenizer, [instruction, " | ", "\n"])
        self.prefix_ids = start_ids + instruction_ids
        self.separator_ids = separator_ids
        self.suffix_ids = end_ids if backbone.is_encoder_decoder else newline_ids
        self.prompt_length = prompt_length
        self.n_prompts = n_prompts

        self.label_ids = tokenize_label_words(tokenizer, classifier.label_words_, "")
        target_prefix = list(start_ids) if backbone.is_encoder_decoder else []
        if classifier.sentinel:
            target_prefix.append(tokenizer.convert_tokens_to_ids(SENTINEL))
        self.target_ids = [[*target_prefix, *ids, tokenizer.eos_token_id] for ids in self.label_ids]

        second_text = [Span(separator_ids), Span(segment=1)] if classifier.metadata_["segment_count"] == 2 else []
        layout = [Span(self.prefix_ids), Span(segment=0), *second_text, Span(self.suffix_ids)]
        capacity = backbone.max_length - prompt_length - max(map(len, self.target_ids))
        super().__init__(backbone, layout, min(classifier.max_length, capacity))

    def count_tokens(self, length: int, training: bool) -> int:
        """Return how many tokens of a batch's limit one window uses.

        Args:
            length: The window's length.
            training: True for a training step, False for prediction.
        """
        token_count = self.n_prompts * (self.prompt_length + length)
        if training:  # logits are computed at the few target positions only, so twice the usual limit fits
            return math.ceil(token_count / 2)
        return token_count * math.ceil(len(self.target_ids) / CLASSES_PER_PASS)

    def create_micro_batches(self, examples: Sequence[Sequence[Window]], targets: Sequence[int]) -> list[Batch]:
        """Return batches of similar lengths, whose `loss_weight` gives the mean over the step's target tokens.

        Args:
            examples: The windows of each example.
            targets: The class index of each example.
        """
        order = sorted(range(len(examples)), key=lambda index: len(examples[index][0].input_ids))
        batches = super().create_micro_batches([examples[i] for i in order], [targets[i] for i in order])
        mean_target_length = sum(len(self.target_ids[target]) for target in targets) / len(targets)
        return [batch | {"loss_weight": batch["loss_weight"] / mean_target_length} for batch in batches]


@dataclass(eq=False, repr=False, kw_only=True)
class TextToTextClassifier(Classifier):
    """The base of the classifiers whose model generates the label. See `Classifier` for the shared arguments.

    Args:
        label_words: The text that the model should generate for each label. The default is the label itself.
        instruction: A text that goes before each input.
        sentinel: Put T5's first sentinel token before the label word.
        batch_size: Examples in a step.
    """

    label_words: Mapping[Label, str] | None = None
    instruction: str = ""
    sentinel: bool = False
    batch_size: int = 16

    AUTO_STEPS: ClassVar[int | None] = 300

    if TYPE_CHECKING:  # at run time an annotation would become a dataclass field
        module_: TextToTextModel = field(init=False)
        collator_: TextToTextCollator = field(init=False)

    @property
    def model_(self) -> PreTrainedModel:
        """The transformers model."""
        return self.module_.backbone.model

    @property
    def tokenizer_(self) -> PreTrainedTokenizerBase:
        """The model's tokenizer."""
        return self.collator_.tokenizer

    def check_params(self) -> None:
        """Refuse invalid settings, and set `label_words_`."""
        super().check_params()
        self.label_words_ = get_label_words(self.metadata_["classes"], self.label_words)

    def written(self, texts: Texts) -> np.ndarray:
        """Return the label that unconstrained greedy decoding would generate for each text, or None if it is no label.

        A long text gets the label that more than half of its windows generate. An ensemble uses its first prompt.

        Args:
            texts: Strings or pairs, as in `fit`.
        """
        inputs = self.validate_inputs(texts)
        fractions = self.map_texts(
            lambda batch: self.module_.score_classes(batch).is_greedy[: len(batch["input_ids"])], inputs
        )
        classes = self.metadata_["classes"]
        return np.array([classes[row.argmax()] if row.max() > 0.5 else None for row in fractions.numpy()], dtype=object)
