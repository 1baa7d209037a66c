"""Prompt tuning (Lester, Al-Rfou and Constant 2021): a frozen model reads [P; X], and only the soft prompt P learns.

    L(P) = −Σ_t log p_θ(y_t | y_<t, [P; X])

X [length, hidden] holds the input's token embeddings, P is [prompt_length, hidden], and y is the correct class's label
word followed by the end token. The gradient passes through the frozen parameters θ down to P.
"""

from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from promptlab.classification.text_to_text import TextToTextModel
from promptlab.core.batching import Batch
from promptlab.models.base import TargetScores, TextModel
from promptlab.training.callbacks import Callback, TrainerState

MIN_GRADIENT_NORM = 1e-3  # a smaller gradient is divided by MIN_GRADIENT_NORM, not by its own norm


class PromptTuningModel(TextToTextModel):
    """One soft prompt, or an ensemble of them that shares the model and each batch.

    Args:
        backbone: The frozen causal or sequence-to-sequence model.
        target_ids: y for each class.
        prompts: The initial P of each ensemble member, [n_prompts, prompt_length, hidden].
    """

    def __init__(self, backbone: TextModel, target_ids: Sequence[list[int]], prompts: Tensor) -> None:
        super().__init__(backbone, target_ids)
        self.prompts = nn.Parameter(prompts)

    def score_targets(self, batch: Batch, target_ids: Tensor) -> TargetScores:
        """Return log p_θ(y | [P; X]) as `log_probs` [n_prompts · batch, targets]: the batch once for each prompt.

        Args:
            batch: `input_ids` and `attention_mask` [batch, length], padded on the right.
            target_ids: The candidates for y, [batch, targets, tokens].
        """
        n_prompts, prompt_length, _ = self.prompts.shape
        text_embeds = self.backbone.embed(batch["input_ids"])
        prompt_embeds = self.prompts.to(text_embeds.dtype).repeat_interleave(len(text_embeds), dim=0)
        inputs_embeds = torch.cat([prompt_embeds, text_embeds.repeat(n_prompts, 1, 1)], dim=1)  # [P; X]
        attention_mask = F.pad(batch["attention_mask"], (prompt_length, 0), value=True).repeat(n_prompts, 1)
        # Teacher forcing: the sum over y's tokens of their log-softmax over the whole vocabulary.
        return self.backbone.score_targets(inputs_embeds, attention_mask, target_ids.repeat(n_prompts, 1, 1))

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return L(P) per target token. It is summed over an ensemble, so each prompt gets only its own gradient.

        Args:
            batch: `input_ids` and `attention_mask` [batch, length], the class indices `labels` [batch], and
                `loss_weight` [batch], which is 1 / the step's number of target tokens (a long text's windows share it).
        """
        target_ids = self.target_ids[batch["labels"], None]  # [batch, 1, tokens]
        log_probs = self.score_targets(batch, target_ids).log_probs.view(len(self.prompts), -1)  # [n_prompts, batch]
        return -(log_probs * batch["loss_weight"]).sum()

    def compute_member_logits(self, batch: Batch) -> Tensor:
        """Return log p_θ(y | [P; X]) for every prompt and every class's y, [batch, n_prompts, classes].

        Args:
            batch: `input_ids` and `attention_mask` [batch, length].
        """
        return self.score_classes(batch).log_probs.unflatten(0, (len(self.prompts), -1)).transpose(0, 1)

    def forward(self, batch: Batch) -> Tensor:
        """Return the logits [batch, classes].

        Args:
            batch: `input_ids` and `attention_mask` [batch, length].
        """
        return combine_members(self.compute_member_logits(batch))

    def train(self, mode: bool = True) -> Self:
        """Set the mode. The frozen model never uses dropout.

        Args:
            mode: True for training.
        """
        super().train(mode)
        self.backbone.eval()
        return self


def vote(probabilities: Tensor) -> Tensor:
    """Return each class's fraction of the votes, [batch, classes]. The mean probability is one more vote, for ties.

    Args:
        probabilities: [batch, n_prompts, classes].
    """
    _, n_prompts, class_count = probabilities.shape
    votes = F.one_hot(probabilities.argmax(2), class_count).sum(1)
    return (votes + probabilities.mean(1)) / (n_prompts + 1)


def combine_members(logits: Tensor) -> Tensor:
    """Return a single prompt's logits, or the logarithm of an ensemble's vote, [batch, classes].

    Args:
        logits: [batch, n_prompts, classes].
    """
    return logits[:, 0] if logits.shape[1] == 1 else vote(logits.softmax(2)).log()


class GradientNormalization(Callback):
    """Scales each prompt's gradient to unit norm, which the paper does not.

    The norms vary a hundredfold, and one large gradient would shrink Adam's updates for hundreds of steps.
    """

    def on_pre_optimizer_step(self, state: TrainerState) -> None:
        """Normalize the gradient in place.

        Args:
            state: The trainer's state.
        """
        gradient = state.parameters["prompts"].grad
        assert gradient is not None
        gradient.copy_(F.normalize(gradient.flatten(1), eps=MIN_GRADIENT_NORM).view_as(gradient))
