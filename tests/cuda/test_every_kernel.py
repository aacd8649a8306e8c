"""Launches every kernel in every geometry, briefly enough for compute-sanitizer to watch."""

import inspect

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import robustkernels as rk
from robustkernels.ops.sparse_step import l0_step_, l1_step_

LAUNCHED = set()
CPU_ONLY = {"robustkernels::convolution_"}
BRIEF = dict(eps=0.01, steps=2, search_steps=1, queries=2, rivals=1)


class Watch(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        LAUNCHED.add(op._schema.name)
        return op(*args, **(kwargs or {}))


def attack_briefly(attack, model, x, y):
    accepted = inspect.signature(attack).parameters
    settings = {name: value for name, value in BRIEF.items() if name in accepted}
    settings |= dict(loss="margin") if {"loss", "rivals"} <= accepted.keys() else {}
    settings |= dict(gamma=4.5 / x.shape[1]) if attack is rk.attacks.jsma else {}
    is_dense = "norm" in accepted and attack is not rk.attacks.sigma_zero
    for norm in [{"norm": "linf"}, {"norm": "l2"}] if is_dense else [{}]:
        yield attack(model, x, (y + 1) % 4 if attack is rk.attacks.jsma else y, **settings, **norm)


def losses_and_gradients(x, y):
    logits = x[:, None].repeat(1, 3, 1).normal_().requires_grad_()
    features, reference = x.clone().requires_grad_(), x.flip(1).requires_grad_()
    for loss in (
        rk.branch_average(logits).sum(),
        rk.logdet_diversity(logits, y),
        rk.ensemble_diversity_loss(logits, y),
        rk.feature_kl(features, reference),
        rk.information_bottleneck_loss(logits[:, 0], y, features, reference, beta=0.1),
    ):
        for keep in (True, False):  # Only the last backward pass may work in place.
            leaves = logits, features, reference
            yield from torch.autograd.grad(loss, leaves, retain_graph=keep, materialize_grads=True)


def sparse_steps(x):
    size, first, second = torch.full_like(x[:, 0], 2), x.clone(), x.clone()
    l1_step_(first, x, x - 0.5, size, size, size / 2)
    l0_step_(second, x, x - 0.5, size, size)
    return first, second


# Part of a warp, a block and several blocks, with rows that are whole packs and rows that are not.
@pytest.mark.parametrize("batch, width", [(37, 10), (5, 301), (3, 1600), (3, 5000), (2, 20_000)])
def test_every_kernel_is_launched(device, batch, width):
    torch.manual_seed(0)
    model, x = nn.Linear(width, 4).to(device), torch.rand(batch, width).to(device)
    y, attacks = model(x).argmax(1), set(rk.attacks.ATTACKS) - {"autoattack"}
    LAUNCHED.clear()
    with Watch():
        results = list(losses_and_gradients(x, y))
        results += sparse_steps(x)
        for name in sorted(attacks):
            results += attack_briefly(getattr(rk.attacks, name), model, x, y)
    assert all(result.isfinite().all() for result in results)
    ops = (op for op in torch._C._dispatch_get_all_op_names() if op.startswith("robustkernels::"))
    assert set(ops) - LAUNCHED <= CPU_ONLY
