"""A linear probe beside the label words: ridge regression on the text's mean hidden state in a middle layer.

It is not in the PCP paper. Training pulls the state at the mask towards one point for each class, and a middle layer
keeps more of the text's content. The probe reuses the classifier's forward pass, so it costs almost nothing.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

L2_PENALTY = 0.3  # for features of unit norm
LOGIT_SCALE = 5.0  # of the probe's outputs, which lie between −1 and 1, beside the label words' logits


class Probe(nn.Module):
    """Ridge regression from hidden states to class logits. Its output is zero until it is fitted.

    Args:
        hidden_size: The size of a hidden state.
        class_count: The number of classes.
    """

    def __init__(self, hidden_size: int, class_count: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(hidden_size))
        self.scale = nn.Buffer(torch.ones(hidden_size))
        self.weight = nn.Buffer(torch.zeros(hidden_size, class_count))

    def forward(self, states: Tensor) -> Tensor:
        """Return the logits [batch, classes].

        Args:
            states: [batch, hidden].
        """
        return LOGIT_SCALE * self._normalize(states) @ self.weight

    def fit(self, states: Tensor, targets: Tensor) -> None:
        """Solve W = (XᵀX + penalty·I)⁻¹ XᵀY, where Y is the centred one-hot classes.

        Args:
            states: [examples, hidden].
            targets: The class indices [examples], on the CPU.
        """
        std = states.std(0)
        self.mean.copy_(states.mean(0))
        self.scale.copy_(std + std.median() + 1e-6)  # a few of RoBERTa's dimensions are far larger than the rest
        x = self._normalize(states.to(self.mean.device)).cpu()
        y = F.one_hot(targets, self.weight.shape[1]).float()
        self.weight.copy_(torch.linalg.solve(x.T @ x + L2_PENALTY * torch.eye(x.shape[1]), x.T @ (y - y.mean(0))))

    def _normalize(self, states: Tensor) -> Tensor:
        return F.normalize((states - self.mean) / self.scale, dim=1)
