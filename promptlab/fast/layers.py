"""Faster forms of three kinds of layer, for any transformers model. Its weights and its results stay the same."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from promptlab.fast.cpu.matmul import apply_linear


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return apply_linear(x.reshape(-1, x.shape[-1]), self).view(*x.shape[:-1], self.out_features)


class _RMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, epsilon: float) -> None:
        super().__init__()
        self.weight = weight
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == self.weight.dtype != torch.float16:
            return F.rms_norm(x, self.weight.shape, self.weight, self.epsilon)
        return F.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.epsilon).to(self.weight.dtype)


def replace_layers(model: nn.Module) -> None:
    """Give linear layers the faster CPU library, and make T5's norm and the tanh GELU one kernel each.

    Args:
        model: The model, which is changed in place.
    """
    for path, layer in list(model.named_modules()):
        if type(layer) is nn.Linear and layer.weight.is_cpu:
            layer.__class__ = _Linear
        elif isinstance(layer, NewGELUActivation):
            model.set_submodule(path, nn.GELU("tanh"))
        elif type(layer).__name__ in ("T5LayerNorm", "MT5LayerNorm"):
            model.set_submodule(path, _RMSNorm(layer.weight, layer.variance_epsilon))


def cast_linear_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Store a frozen model's replaced linear layers in the dtype that autocast would cast them to at every call.

    Args:
        model: The model, which is changed in place. An embedding table that is tied to a layer stays as it is.
        dtype: The autocast dtype.
    """
    for layer in model.modules():
        if isinstance(layer, _Linear):
            layer.weight = nn.Parameter(layer.weight.to(dtype), requires_grad=False)
