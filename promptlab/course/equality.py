"""Comparing what the reader builds with the library, at the precision that the model runs in."""

from collections.abc import Sequence

import torch
from torch import Tensor

from promptlab.core.errors import PromptlabError

TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.25}


def get_tolerance(dtype: torch.dtype) -> float:
    """Return the relative error that rounding can cause in a model's logits, loss or gradients.

    Args:
        dtype: The dtype of the model's weights.
    """
    return TOLERANCES[dtype]


def compute_relative_error(actual: Tensor | Sequence[Tensor], expected: Tensor | Sequence[Tensor]) -> float:
    """Return ‖actual − expected‖ / ‖expected‖, over all the elements.

    Args:
        actual: A tensor, or several, such as the gradients of a model's parameters.
        expected: As many tensors, of the same shapes.
    """
    actual, expected = ([value] if isinstance(value, Tensor) else value for value in (actual, expected))
    shapes = [[list(tensor.shape) for tensor in tensors] for tensors in (actual, expected)]
    if shapes[0] != shapes[1]:
        raise PromptlabError(f"The shapes differ: actual has {shapes[0]}, and expected has {shapes[1]}.")
    first, second = (torch.cat([t.detach().float().cpu().flatten() for t in tensors]) for tensors in (actual, expected))
    return float((first - second).norm() / second.norm())
