import pytest
import torch

from benches.ops.contenders import each_contender
from benches.ops.iterates import batch_of, checked_call, each_row_shape
from robustkernels.ops.fab_step import fab_step_


def shortest_move(point, normal, need):
    w = normal * need.sign()
    room = torch.where(w > 0, 1 - point, point)
    rooms, order = room.sort(1)
    weights = w.abs().gather(1, order)
    gains = weights * rooms
    levels = (need.abs() - gains.cumsum(1) + gains) / weights.flip(1).cumsum(1).flip(1)
    return w.sign() * room.minimum(levels.amax(1, keepdim=True))


def plain(x_adv, x, normal, margin):
    need = -margin[:, None]
    own = shortest_move(x_adv, normal, need)
    other = shortest_move(x, normal, need + (normal * (x_adv - x)).sum(1, keepdim=True))
    near, far = (move.abs().amax(1, keepdim=True).clamp_min(1e-8) for move in (own, other))
    bias = (near / (near + far)).clamp_max(0.1)
    x_adv.copy_(torch.lerp(x_adv + 1.05 * own, x + 1.05 * other, bias).clamp(0, 1))


@each_contender
@each_row_shape
def test_fab_step(measure, device, shape, contender):
    if contender == "compiled" and device.type == "cpu":
        pytest.skip("Inductor's CPU backend fails on this formula in torch 2.14")
    x = torch.rand(batch_of(shape, contender), device=device)
    normal = torch.randn_like(x)
    tensors = x.clone(), x, normal, -0.03 * normal.abs().sum(1)
    step = checked_call(contender, fab_step_, plain, tensors)
    # The margin is fixed, so without the reset the iterate would drift into a corner.
    measure(lambda: (tensors[0].copy_(x), step()), "fab_step_", shape, contender)
