"""Running a BiLSTM over the marked tokens of a batch."""

from functools import partial

import torch
from torch import Tensor, nn

from promptlab.core import devices
from promptlab.fast.lstm import compute_padded_mean, compute_unpadded_mean


def compute_mean_lstm_state(lstm: nn.LSTM, inputs_embeds: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of a BiLSTM's outputs, [batch, 2 · hidden].

    Args:
        lstm: A one-layer, batch-first, bidirectional LSTM.
        inputs_embeds: [batch, length, input_size].
        mask: [batch, length], the tokens to read. A sequence with none reads its first position.
    """
    mask = torch.cat([mask[:, :1] | ~mask.any(1, keepdim=True), mask[:, 1:]], 1)
    if torch.onnx.is_in_onnx_export():
        return compute_padded_mean(partial(_emit_onnx_lstm, lstm), inputs_embeds, mask)
    if devices.uses_static_shapes(mask.device) or mask.is_cuda:
        return compute_padded_mean(lstm, inputs_embeds, mask)
    return compute_unpadded_mean(lstm, inputs_embeds, mask)


def _emit_onnx_lstm(lstm: nn.LSTM, inputs_embeds: Tensor) -> tuple[Tensor, None]:
    """Add ONNX's LSTM operator to the graph. torch traces an `nn.LSTM` of variable length only once in a process."""

    def stack_directions(name: str) -> Tensor:
        gates = torch.stack([getattr(lstm, f"{name}_l0"), getattr(lstm, f"{name}_l0_reverse")]).chunk(4, 1)
        return torch.cat([gates[index] for index in (0, 3, 1, 2)], 1)  # input, output, forget, cell

    batch_size, length, _ = inputs_embeds.shape
    bias = torch.cat([stack_directions("bias_ih"), stack_directions("bias_hh")], 1)
    states = torch.onnx.ops.symbolic(
        "LSTM",
        [inputs_embeds.transpose(0, 1), stack_directions("weight_ih"), stack_directions("weight_hh"), bias],
        {"hidden_size": lstm.hidden_size, "direction": "bidirectional"},
        dtype=inputs_embeds.dtype,
        shape=(length, 2, batch_size, lstm.hidden_size),
    )
    return states.permute(2, 0, 1, 3).flatten(2), None
