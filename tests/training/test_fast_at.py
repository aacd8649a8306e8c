import torch
from torch import nn

from robustkernels.training.fast_at import fast_at_batch


def test_a_linear_model_is_attacked_from_a_random_start_inside_ball_and_bounds():
    torch.manual_seed(0)
    model, x, y = nn.Linear(500, 2), torch.rand(8, 500), torch.zeros(8, dtype=torch.long)
    seen = []
    model.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach().clone()))
    x_adv = fast_at_batch(model, x, y, eps=0.1, step_size=0.125, bounds=(0, 1))

    (start,) = seen
    assert start.min() == 0 and start.max() == 1
    assert -0.1001 < (start - x).min() < -0.09 and 0.09 < (start - x).max() < 0.1001
    uphill = (model.weight[1] - model.weight[0]).sign()
    torch.testing.assert_close(x_adv, (start + 0.125 * uphill).clamp(x - 0.1, x + 0.1).clamp(0, 1))
    assert not x_adv.requires_grad and model.weight.grad is None
