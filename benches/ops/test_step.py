import pytest
import torch

import robustkernels as rk
from benches.ops.contenders import each_shape, version_of

SHAPES = [(128, 1, 28, 28), (128, 3, 32, 32), (4, 3, 512, 512), (64, 3, 224, 224)]
BUDGET = {"step_size": 0.01, "eps": 0.03}


def same_bytes(op, x_adv, x, grad):
    """PyTorch ops that move the step's bytes. An L2 step reads its inputs once more, for norms."""
    if op == "linf_step_":
        return lambda: x_adv.addcmul_(x, grad)
    a, b, c = x_adv.view(-1), x.view(-1), grad.view(-1)
    return lambda: (a.dot(b), c.dot(c), x_adv.addcmul_(x, grad))


@pytest.mark.parametrize("contender", ["fused", "empty", "eager", "compiled", "same bytes"])
@each_shape(SHAPES)
@pytest.mark.parametrize("op", ["linf_step_", "l2_step_"])
def test_step(measure, device, op, shape, contender):
    x = torch.rand(shape, device=device)[: 0 if contender == "empty" else None]
    x_adv, grad = x.clone(), torch.randn_like(x)
    if contender == "same bytes":
        return measure(same_bytes(op, x_adv, x, grad), op, shape, contender)
    step = version_of(op, contender)
    expected = getattr(rk.reference, op)(x.clone(), x, grad, **BUDGET)
    torch.testing.assert_close(step(x_adv, x, grad, **BUDGET), expected)
    moved = (4 if op == "linf_step_" else 7) * x.nbytes
    measure(lambda: step(x_adv, x, grad, **BUDGET), op, shape, contender, moved=moved)


def test_copy_bandwidth(measure, device):
    source = torch.rand(2**26, device=device)
    target = torch.empty_like(source)
    measure(lambda: target.copy_(source), "copy", source.shape, "eager", moved=2 * source.nbytes)
