import pytest
import torch
from torch import nn

from promptlab.models.lstm import compute_mean_lstm_state

pytestmark = pytest.mark.usefixtures("shape_mode")


@pytest.mark.parametrize("seed", range(5))
def test_values_and_gradients_equal_torchs_lstm_on_each_sequence(seed):
    torch.manual_seed(seed)
    lstm = nn.LSTM(6, 4, batch_first=True, bidirectional=True)
    inputs_embeds = torch.randn(5, 9, 6, requires_grad=True)
    mask = torch.rand(5, 9) < 0.6
    mask[:, 3] = True
    actual = compute_mean_lstm_state(lstm, inputs_embeds, mask)
    expected = torch.stack([lstm(embeds[is_read])[0].mean(0) for embeds, is_read in zip(inputs_embeds, mask)])
    torch.testing.assert_close(actual, expected)
    tensors = [inputs_embeds, *lstm.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(states.square().sum(), tensors) for states in (actual, expected)))


def test_a_sequence_with_an_empty_mask_reads_its_first_position():
    lstm = nn.LSTM(6, 4, batch_first=True, bidirectional=True)
    inputs_embeds = torch.randn(2, 3, 6)
    mask = torch.tensor([[False, False, False], [False, True, True]])
    expected = lstm(inputs_embeds[0, :1])[0][0]
    torch.testing.assert_close(compute_mean_lstm_state(lstm, inputs_embeds, mask)[0], expected)
