import torch

from benches.ops.contenders import each_contender
from benches.ops.iterates import batch_of, checked_call, each_row_shape
from robustkernels.ops.penalty_step import carlini_wagner_step_, ead_step_

LR, BETA, MOMENTUM, STEP = 0.01, 0.001, 0.5, 100


def keep_best(x_adv, best, best_size, success, size):
    is_better = success & (size < best_size)
    best.copy_(torch.where(is_better[:, None], x_adv, best))
    return torch.where(is_better, size, best_size), size


def plain_carlini_wagner(x_adv, x, grad, latent, mean, square, best, best_size, success, c):
    change = x_adv - x
    sizes = keep_best(x_adv, best, best_size, success, change.square().sum(1))
    slope = (2 * change - (c * ~success)[:, None] * grad) * (2 * x_adv * (1 - x_adv))
    mean.lerp_(slope, 0.1)
    square.mul_(0.999).addcmul_(slope, slope, value=0.001)
    spread = (square / (1 - 0.999 ** (STEP + 1))).sqrt_().add_(1e-8)
    latent.addcdiv_(mean, spread, value=-LR / (1 - 0.9 ** (STEP + 1)))
    x_adv.copy_(latent).mul_(2).sigmoid_()
    return sizes


def plain_ead(x_adv, x, grad, shrunk, best, best_size, success, c):
    change = x_adv - x
    size = change.square().sum(1) + BETA * change.abs().sum(1)
    sizes = keep_best(x_adv, best, best_size, success, size)
    change -= LR * (2 * change - (c * ~success)[:, None] * grad)
    point = (x + torch.nn.functional.softshrink(change, BETA)).clamp_(0, 1)
    x_adv.copy_(shrunk.lerp(point, 1 + MOMENTUM).clamp_(0, 1))
    shrunk.copy_(point)
    return sizes


def make(shape, device, states):
    x, x_adv = 0.1 + 0.8 * torch.rand(2, *shape, device=device)
    c = torch.rand(len(x), device=device)
    per_sample = torch.full_like(c, torch.inf), c < 0.25, c
    return x_adv.clone(), x, torch.randn_like(x), *states(x_adv), x.clone(), *per_sample


@each_contender
@each_row_shape
def test_carlini_wagner_step(measure, device, shape, contender):
    def fused(*tensors):
        return carlini_wagner_step_(*tensors[:-1], c=tensors[-1], lr=LR, step=STEP)

    def states(x_adv):
        return x_adv.logit() / 2, torch.zeros_like(x_adv), torch.ones_like(x_adv)

    tensors = make(batch_of(shape, contender), device, states)
    call = checked_call(contender, fused, plain_carlini_wagner, tensors)
    measure(call, "carlini_wagner_step_", shape, contender)


@each_contender
@each_row_shape
def test_ead_step(measure, device, shape, contender):
    def fused(*tensors):
        return ead_step_(*tensors[:-1], c=tensors[-1], lr=LR, beta=BETA, momentum=MOMENTUM)

    tensors = make(batch_of(shape, contender), device, lambda x_adv: [x_adv.clone()])
    measure(checked_call(contender, fused, plain_ead, tensors), "ead_step_", shape, contender)
