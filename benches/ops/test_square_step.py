import torch

from benches.ops.contenders import each_contender
from benches.ops.iterates import batch_of, checked_call, each_row_shape
from robustkernels.ops.square_step import square_step_


def plain(x_adv, x, best, accepted, eps, pattern):
    best.copy_(torch.where(accepted[:, None], x_adv, best))
    x_adv.copy_(torch.where(pattern == 0, best, x.addcmul(eps[:, None], pattern).clamp_(0, 1)))
    return (x_adv != best).any(1)


@each_contender
@each_row_shape
def test_square_step(measure, device, shape, contender):
    x = torch.rand(batch_of(shape, contender), device=device)
    pattern = (torch.arange(shape[1], device=device) % 32 < 8).float()
    tensors = x.clone(), x, x.clone(), x[:, 0] < 0.2, 0.1 * x[:, 1], pattern
    measure(checked_call(contender, square_step_, plain, tensors), "square_step_", shape, contender)
