"""The mean output of a one-layer BiLSTM over sequences of different lengths, without `pack_padded_sequence`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from promptlab.fast.cpu.matmul import apply_affine


def compute_padded_mean(lstm: Callable[[Tensor], tuple[Tensor, object]], inputs_embeds: Tensor, mask: Tensor) -> Tensor:
    """Return [batch, 2 · hidden] with static shapes, by one call of the fused LSTM kernel.

    The forward direction is exact on a right-padded batch, and the backward direction on a left-padded one.

    Args:
        lstm: A batch-first bidirectional LSTM.
        inputs_embeds: [batch, length, input_size].
        mask: [batch, length], the tokens to read.
    """
    masks = torch.stack([~mask, mask]).flatten(0, 1)
    _, length, input_size = inputs_embeds.shape
    order = (masks.long() * length + torch.arange(length, device=mask.device)).argsort(1)  # a stable sort, in ONNX too
    states, _ = lstm(inputs_embeds.repeat(2, 1, 1).gather(1, order[..., None].expand(-1, -1, input_size)))
    sums = (states * mask.repeat(2, 1).gather(1, order)[..., None]).sum(1)
    right_padded, left_padded = sums.unflatten(0, (2, -1))
    hidden_size = states.shape[2] // 2
    total = torch.cat([right_padded[:, :hidden_size], left_padded[:, hidden_size:]], 1)
    return total / mask.sum(1, keepdim=True)


def compute_unpadded_mean(lstm: nn.LSTM, inputs_embeds: Tensor, mask: Tensor) -> Tensor:
    """Return the same for a CPU: the inputs are projected at once, and only the recurrence steps through the text.

    Args:
        lstm: A batch-first bidirectional LSTM.
        inputs_embeds: [batch, length, input_size].
        mask: [batch, length], the tokens to read.
    """
    tokens = inputs_embeds[mask]
    lengths = mask.sum(1)
    ends = lengths.cumsum(0)
    steps = torch.arange(int(lengths.max()), device=mask.device)[:, None]
    step_mask = steps < lengths  # [steps, batch]
    token_indices = [(ends - lengths + steps) * step_mask, (ends - 1 - steps) * step_mask]  # forward, backward
    projected = [
        F.embedding(indices, apply_affine(tokens, input_weight, input_bias + hidden_bias))
        for indices, (input_weight, _, input_bias, hidden_bias) in zip(token_indices, lstm.all_weights)
    ]
    recurrent_weight = torch.stack([weights[1] for weights in lstm.all_weights]).mT
    hidden = cell = inputs_embeds.new_zeros(2, len(mask), lstm.hidden_size)
    states = []
    for x in torch.stack(projected, 1):
        input_gate, forget_gate, candidate, output_gate = torch.baddbmm(x, hidden, recurrent_weight).chunk(4, 2)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        hidden = output_gate.sigmoid() * cell.tanh()
        states.append(hidden)
    total = (torch.stack(states) * step_mask[:, None, :, None]).sum(0)
    return torch.cat(tuple(total), 1) / lengths[:, None]
