import torch

from benches.ops.contenders import each_contender
from benches.ops.iterates import batch_of, checked_call, each_row_shape
from robustkernels.ops.sparse_step import l0_step_, l1_step_

FEATURES = 12  # The radius in either norm, and how many features an L1 step moves.


def plain_l1(x_adv, x, grad, step_size, eps, stride):
    """It takes the step's features as if none had a bound near, and sorts for the projection."""
    steepest = grad.abs().topk(FEATURES).indices
    shifts = (x_adv - x).scatter_add(1, steepest, grad.gather(1, steepest).sign() * stride[:, None])
    sizes, rooms = shifts.abs(), torch.where(shifts > 0, 1 - x, x)
    kinks, order = torch.cat([sizes, (sizes - rooms).clamp_min(0)], 1).sort(1, descending=True)
    growing = torch.where(order < x.shape[1], 1.0, -1.0).cumsum(1)
    lengths = torch.nn.functional.pad((-kinks.diff() * growing[:, :-1]).cumsum(1), (1, 0))
    last = (lengths <= eps[:, None]).sum(1, keepdim=True) - 1
    amount = (kinks - (eps[:, None] - lengths) / growing.clamp_min(1)).gather(1, last).clamp_min(0)
    x_adv.copy_(x + shifts.sign() * (sizes - amount).clamp_min(0).minimum(rooms))


def plain_l0(x_adv, x, grad, step_size, eps):
    moved = x_adv + grad * (step_size[:, None] / grad.abs().amax(1, keepdim=True))
    clipped = moved.clamp(0, 1)
    kept = ((clipped - x) * (2 * moved - clipped - x)).topk(FEATURES).indices
    x_adv.copy_(x.scatter(1, kept, clipped.gather(1, kept)))


def measure_step(measure, device, shape, contender, fused, plain, *sizes):
    x = 0.3 + 0.4 * torch.rand(batch_of(shape, contender), device=device)
    start = x + 0.05 * torch.randn_like(x)
    tensors = start.clone(), x, torch.randn_like(x), *(x.new_full((len(x),), s) for s in sizes)
    step = checked_call(contender, fused, plain, tensors)
    # Without the reset the iterate would soon be in the ball, which is less work.
    measure(lambda: (tensors[0].copy_(start), step()), fused.__name__, shape, contender)


@each_contender
@each_row_shape
def test_l1_step(measure, device, shape, contender):
    sizes = FEATURES / 16, FEATURES, 1 / 16
    measure_step(measure, device, shape, contender, l1_step_, plain_l1, *sizes)


@each_contender
@each_row_shape
def test_l0_step(measure, device, shape, contender):
    measure_step(measure, device, shape, contender, l0_step_, plain_l0, 3, FEATURES)
