import torch
import torch.nn.functional as F

from promptlab.core.batching import IGNORE_INDEX
from promptlab.fast.cross_entropy import compute_chunked_cross_entropy, compute_chunked_kl_divergence


def test_loss_and_gradient_equal_torchs_across_chunks():
    torch.manual_seed(0)
    lm_head = torch.nn.Linear(8, 50).requires_grad_(False)
    labels = torch.randint(50, (150,))
    labels[::7] = IGNORE_INDEX
    hidden_states = torch.randn(150, 8, requires_grad=True)
    actual = 3 * compute_chunked_cross_entropy(hidden_states, lm_head, labels)
    expected = 3 * F.cross_entropy(lm_head(hidden_states), labels, reduction="sum")
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, hidden_states) for loss in (actual, expected)))


def test_kl_divergence_and_gradient_equal_torchs_across_chunks():
    torch.manual_seed(0)
    lm_head = torch.nn.Linear(8, 50).requires_grad_(False)
    is_counted = torch.arange(150) % 7 > 0
    states = torch.randn(150, 8, requires_grad=True)
    teacher_states = torch.randn(150, 8)
    actual = 3 * compute_chunked_kl_divergence(states, teacher_states, lm_head, is_counted)
    log_probs = lm_head(states[is_counted]).log_softmax(-1)
    expected = 3 * F.kl_div(log_probs, lm_head(teacher_states[is_counted]).softmax(-1), reduction="sum")
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, states) for loss in (actual, expected)))
