import torch
import torch.nn.functional as F

from kanzoo.tasks.language import compute_next_token_loss


def test_next_token_loss_with_padding_matches_cross_entropy():
    hidden_states = torch.randn(2, 5, 8, requires_grad=True)
    head_weight = torch.randn(11, 8, requires_grad=True)
    targets = torch.randint(11, (2, 5))
    expected = F.cross_entropy((hidden_states @ head_weight.T).flatten(0, 1), targets.flatten(), reduction="sum")
    actual = compute_next_token_loss(hidden_states, head_weight, targets, alignment=64)
    torch.testing.assert_close(actual, expected)
    inputs = hidden_states, head_weight
    torch.testing.assert_close(torch.autograd.grad(actual, inputs), torch.autograd.grad(expected, inputs))
