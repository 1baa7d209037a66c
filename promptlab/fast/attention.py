"""Attention over padded sequences, by the faster kernel for the device."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

# Not cuDNN's attention, which builds a new plan for every new shape.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, head_count: int, dropout: float, scale: float = 1.0
) -> Tensor:
    """Return softmax(scale·Q·Kᵀ + bias)·V for each head, as [batch, queries, hidden].

    Args:
        query: [batch, queries, hidden].
        key: [batch, keys, hidden].
        value: [batch, keys, hidden].
        bias: Broadcastable to [batch, heads, queries, keys].
        head_count: The number of heads.
        dropout: The dropout probability of the attention weights.
        scale: The factor of the scores.
    """
    query, key, value = (x.unflatten(2, (head_count, -1)).transpose(1, 2) for x in (query, key, value))
    bias = bias.to(query.dtype)
    if query.is_cpu and query.dtype == torch.bfloat16:  # here the fused kernel is slower, three times in training
        weights = torch.add(bias, query @ key.mT, alpha=scale).softmax(-1)
        output = F.dropout(weights, dropout) @ value
    else:
        output = F.scaled_dot_product_attention(query, key, value, bias.contiguous(), dropout, scale=scale)
    return output.transpose(1, 2).flatten(2)


def mask_scores(scores: Tensor, mask: Tensor) -> Tensor:
    """Return the scores with −∞ where the mask is False.

    Args:
        scores: Attention scores or biases.
        mask: Boolean, broadcastable with `scores`.
    """
    return torch.where(mask, scores, -torch.inf)
