"""The output layer and its loss together, a few tokens at a time.

The logits of a whole batch (tokens × vocabulary) are the largest tensor in training, and autograd holds several
copies of it. But the gradient of the loss with respect to the logits is softmax − one-hot, so each chunk of logits can
be turned into its part of the gradient at once, and freed. For the KL divergence, the teacher's softmax replaces the
one-hot vector.
"""

from typing import Any

import torch
from torch import Tensor, nn

from promptlab.core.batching import IGNORE_INDEX
from promptlab.fast.cpu.matmul import multiply

CPU_CHUNK_SIZE = 64
GPU_CHUNK_SIZE = 1024


def compute_chunked_cross_entropy(hidden_states: Tensor, lm_head: nn.Linear, labels: Tensor) -> Tensor:
    """Return F.cross_entropy(lm_head(hidden_states), labels, reduction="sum").

    Args:
        hidden_states: [tokens, hidden].
        lm_head: The frozen output layer.
        labels: [tokens], with IGNORE_INDEX where there is no loss.
    """
    return _ChunkedCrossEntropy.apply(hidden_states, lm_head, labels)


def compute_chunked_kl_divergence(
    states: Tensor, teacher_states: Tensor, lm_head: nn.Linear | None, is_counted: Tensor
) -> Tensor:
    """Return KL(softmax(lm_head(teacher_states)) ‖ softmax(lm_head(states))), summed over the counted tokens.

    Args:
        states: [tokens, hidden].
        teacher_states: [tokens, hidden]. They get no gradient.
        lm_head: The frozen output layer, or None if the states are logits already.
        is_counted: [tokens], boolean.
    """
    return _ChunkedKLDivergence.apply(states, teacher_states, lm_head, is_counted)


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden_states: Tensor, lm_head: nn.Linear, labels: Tensor) -> Tensor:
        chunk_size = CPU_CHUNK_SIZE if hidden_states.is_cpu else GPU_CHUNK_SIZE
        log_likelihoods = []
        gradients = []
        for hidden, targets in zip(hidden_states.split(chunk_size), labels.clamp(min=0)[:, None].split(chunk_size)):
            log_probs = multiply(hidden, lm_head.weight, lm_head.bias).log_softmax(-1, dtype=torch.float32)
            log_likelihoods.append(log_probs.gather(1, targets))
            errors = log_probs.exp_().scatter_add_(1, targets, log_probs.new_full(targets.shape, -1.0))
            gradients.append(multiply(errors.to(hidden.dtype), lm_head.weight.T))
        is_counted = (labels != IGNORE_INDEX)[:, None]
        ctx.save_for_backward(torch.cat(gradients).where(is_counted, 0))
        return -torch.cat(log_likelihoods).where(is_counted, 0).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.saved_tensors[0], None, None


class _ChunkedKLDivergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, teacher_states: Tensor, lm_head: nn.Linear | None, is_counted: Tensor
    ) -> Tensor:
        def compute_log_probs(chunk: Tensor) -> Tensor:
            logits = chunk if lm_head is None else multiply(chunk, lm_head.weight, lm_head.bias)
            return logits.log_softmax(-1, dtype=torch.float32)

        chunk_size = CPU_CHUNK_SIZE if states.is_cpu else GPU_CHUNK_SIZE
        divergences = []
        gradients = []
        for chunk, teacher_chunk in zip(states.split(chunk_size), teacher_states.split(chunk_size)):
            log_probs = compute_log_probs(chunk)
            teacher_log_probs = compute_log_probs(teacher_chunk)
            teacher_probs = teacher_log_probs.exp()
            divergences.append(teacher_log_probs.sub_(log_probs).mul_(teacher_probs).sum(-1))
            errors = log_probs.exp_().sub_(teacher_probs).to(states.dtype)
            gradients.append(errors if lm_head is None else multiply(errors, lm_head.weight.T))
        ctx.save_for_backward(torch.cat(gradients).where(is_counted[:, None], 0))
        return torch.cat(divergences).where(is_counted, 0).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient * ctx.saved_tensors[0], None, None, None
