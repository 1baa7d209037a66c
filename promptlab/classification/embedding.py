"""Logistic regression on frozen sentence embeddings: no gradient reaches the model, so `fit` takes seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from promptlab.classification.collation import Collator
from promptlab.classification.estimator import Classifier, Components
from promptlab.classification.modeling import ClassifierModule, compute_masked_mean
from promptlab.classification.windows import Span
from promptlab.core.batching import Batch
from promptlab.core.devices import autocast
from promptlab.core.errors import PromptlabError, check_number
from promptlab.data.validation import LabelledTexts
from promptlab.models.sentence import EmbeddingConfig, SentenceEncoder
from promptlab.models.tokenization import get_special_tokens
from promptlab.training.callbacks import Callback

ABSENT_CLASS_LOGIT = -20.0  # of a class with no example; the other classes' logits sum to 0
MAX_ITERATIONS = 1000


class EmbeddingCollator(Collator):
    """Gives each text its own special tokens. A pair's two sequences are concatenated in one window.

    Args:
        backbone: The sentence encoder.
        segment_count: 1 for texts, 2 for pairs.
        max_length: The most tokens in a window.
    """

    def __init__(self, backbone: SentenceEncoder, segment_count: int, max_length: int) -> None:
        prefix_ids, suffix_ids = get_special_tokens(backbone.tokenizer)
        layout = []
        for segment in range(segment_count):
            layout += [Span(prefix_ids, segment), Span((), segment, segment), Span(suffix_ids, segment)]
        super().__init__(backbone, layout, max_length)

    def derive_inputs(self, token_types: Tensor) -> Batch:
        """Return `second_mask`, which is True at the second sequence of a pair.

        Args:
            token_types: [batch, length].
        """
        return {"second_mask": token_types == 1}


class EmbeddingModel(ClassifierModule):
    """A linear layer on a text's embedding u, or on a pair's (u, v, |u − v|, u · v), as in InferSent.

    Args:
        backbone: The sentence encoder.
        class_count: The number of classes.
        segment_count: 1 for texts, 2 for pairs.
    """

    backbone: SentenceEncoder

    def __init__(self, backbone: SentenceEncoder, class_count: int, segment_count: int) -> None:
        super().__init__(backbone)
        self.is_pair = segment_count == 2
        self.head = nn.Linear(backbone.hidden_size * (4 if self.is_pair else 1), class_count).requires_grad_(False)

    def embed_sentences(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Return the embeddings [batch, hidden], pooled and normalized as the model's files prescribe.

        Args:
            input_ids: [batch, length].
            attention_mask: [batch, length], boolean and right-padded.
        """
        states = self.backbone(input_ids, attention_mask).float()
        config = self.backbone.embedding_config
        if config.pooling == "cls":
            embeddings = states[:, 0]
        elif config.pooling == "max":
            embeddings = states.masked_fill(~attention_mask[..., None], -torch.inf).amax(1)
        else:
            embeddings = compute_masked_mean(states, attention_mask)
        return F.normalize(embeddings, dim=1) if config.normalize else embeddings

    def compute_features(self, batch: Batch) -> Tensor:
        """Return [batch, 1, hidden] for texts, and [batch, 4, hidden] for pairs.

        Args:
            batch: `input_ids`, `attention_mask` and `second_mask` [batch, length].
        """
        input_ids = batch["input_ids"]
        first_mask = batch["attention_mask"] & ~batch["second_mask"]
        u = self.embed_sentences(input_ids, first_mask)
        if not self.is_pair:
            return u[:, None]
        # The second sequence is rotated to position 0, and embedded on its own.
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        indices = (positions + first_mask.sum(1, keepdim=True)) % torch.full_like(positions, input_ids.shape[1])
        v = self.embed_sentences(input_ids.gather(1, indices), batch["second_mask"].gather(1, indices))
        return torch.stack([u, v, (u - v).abs(), u * v], 1)

    def forward(self, batch: Batch) -> Tensor:
        """Return the logits [batch, classes].

        Args:
            batch: The inputs of `compute_features`.
        """
        features = self.compute_features(batch)
        with autocast(self.backbone.device, torch.float32):
            return self.head(features.flatten(1))


@dataclass(eq=False, repr=False, kw_only=True)
class EmbeddingClassifier(Classifier):
    """Logistic regression on frozen sentence embeddings. It takes no steps, so `fit` calls no `watch` or callback.

    `model`, `max_length`, `seed` and `device` are as in `Classifier`.

    Args:
        C: The inverse strength of the L2 penalty, for embeddings that are centred and scaled to a total variance of 1.
        dtype: The autocast dtype, or None for the device's fastest.
    """

    C: float = 100.0
    dtype: str | None = "float32"

    # The trainer's settings are not parameters of this estimator.
    epochs: int | None = field(default=None, init=False)
    steps: int | None = field(default=0, init=False)
    batch_size: int = field(default=1, init=False)
    learning_rate: float = field(default=0.0, init=False)

    if TYPE_CHECKING:  # at run time an annotation would become a dataclass field
        module_: EmbeddingModel = field(init=False)

    def check_params(self) -> None:
        """Refuse invalid settings."""
        super().check_params()
        check_number("C", self.C, minimum=1e-6)

    def load_backbone(self, revision: str | None) -> SentenceEncoder:
        """Load the encoder. A saved classifier keeps the pooling that it was trained with.

        Args:
            revision: The required revision, if any.
        """
        config = EmbeddingConfig(**self.metadata_["embedding"]) if "embedding" in self.metadata_ else None
        return SentenceEncoder(self.model, self.device_, revision=revision, embedding_config=config)

    def build_components(
        self, backbone: SentenceEncoder, train: LabelledTexts | None, dev: LabelledTexts | None
    ) -> Components:
        """Build the module and its collator.

        Args:
            backbone: The sentence encoder.
            train: Not used.
            dev: Not used.
        """
        self.metadata_["embedding"] = backbone.embedding_config._asdict()
        segment_count = self.metadata_["segment_count"]
        module = EmbeddingModel(backbone, len(self.classes_), segment_count)
        return Components(module, EmbeddingCollator(backbone, segment_count, self.max_length))

    def train_module(self, train: LabelledTexts, dev: LabelledTexts | None, callbacks: Sequence[Callback]) -> None:
        """Fit scikit-learn's logistic regression, and copy it into the module's head.

        Args:
            train: The training examples.
            dev: The validation examples, if any, whose score is recorded in `dev_scores_`.
            callbacks: Not used.
        """
        if len(set(train.targets)) < 2:
            raise PromptlabError("Logistic regression needs examples of at least two classes.")
        features = self.map_texts(self.module_.compute_features, train.texts).double().numpy()
        weight, bias = _fit_logistic_regression(features, train.targets, len(self.classes_), self.C)
        self.module_.head.load_state_dict({"weight": torch.from_numpy(weight), "bias": torch.from_numpy(bias)})
        if dev:
            self.dev_scores_ = {0: self.compute_validation_score(dev)}


def _fit_logistic_regression(
    features: np.ndarray, targets: Sequence[int], class_count: int, inverse_penalty: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight and the bias for flattened features [examples, vectors, hidden], with the scaling folded in.

    Each vector is scaled as a whole: the penalty then suits any model, and a pair's small products count as well.
    """
    scale = np.sqrt(features.var(0).sum(1)).clip(min=1e-3).repeat(features.shape[2])
    flattened = features.reshape(len(features), -1)
    mean = flattened.mean(0)
    regression = LogisticRegression(C=inverse_penalty, max_iter=MAX_ITERATIONS).fit((flattened - mean) / scale, targets)
    coefficients, intercepts = regression.coef_ / scale, regression.intercept_
    if len(regression.classes_) == 2:  # scikit-learn fits only the difference of the two logits
        coefficients, intercepts = (np.concatenate([-values, values]) / 2 for values in (coefficients, intercepts))
    weight = np.zeros((class_count, len(mean)))
    bias = np.full(class_count, ABSENT_CLASS_LOGIT)
    weight[regression.classes_] = coefficients
    bias[regression.classes_] = intercepts - coefficients @ mean
    return weight, bias
