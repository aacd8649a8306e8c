from functools import partial

import pytest
import torch

from benches.ops.contenders import each_contender, each_shape
from benches.ops.iterates import batch_of, checked_call
from robustkernels.ops.attack_loss import attack_loss


def plain(logits, labels, kind):
    def total(z):
        own, others = z.gather(1, labels[:, None])[:, 0], z.scatter(1, labels[:, None], -torch.inf)
        margin = others.amax(1) - own
        value = others.logsumexp(1) - own if kind == "log_odds" else margin
        if kind == "dlr":
            top = z.topk(3).values
            value = value / (top[:, 0] - top[:, 2] + 1e-12)
        return value.sum(), (value, margin > 0)

    if torch.compiler.is_compiling():
        gradient, (value, success) = torch.func.grad(total, has_aux=True)(logits)
    else:  # Cheaper than torch.func, but it does not compile.
        leaf = logits.detach().requires_grad_()
        summed, (value, success) = total(leaf)
        (gradient,) = torch.autograd.grad(summed, leaf)
    return value, gradient, success


@each_contender
@each_shape([(128, 10), (256, 1000)])
@pytest.mark.parametrize("kind", ["log_odds", "margin", "dlr"])
def test_attack_loss(measure, device, kind, shape, contender):
    logits = torch.randn(batch_of(shape, contender), device=device)
    labels = torch.randint(shape[1], logits.shape[:1], device=device)
    versions = partial(attack_loss, kind=kind), partial(plain, kind=kind)
    call = checked_call(contender, *versions, (logits, labels))
    measure(call, f"attack_loss {kind}", shape, contender)
