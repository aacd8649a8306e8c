import argparse
import json
import logging
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robustkernels as rk
from robustkernels._utils.identity import check_same, digest, identity_of


@dataclass
class Ball:
    eps: float
    weights: tuple = (1, 2, 3)


class Shift:
    def __init__(self, by):
        self._by, self.calls, self.sizes = by, 0, []

    def __call__(self, x):
        self.calls += 1
        self.sizes.append(len(x))
        return x + self._by


def shifting(by):
    calls, n, total, seen = [], [0], 0, {}
    state = argparse.Namespace(by=by, calls=0, started=object())

    def shift(x):
        nonlocal total
        calls.append(len(x))
        n[0] += 1
        total += 1
        state.calls += 1
        seen[len(calls)] = x
        logging.getLogger("test").debug("%d %d", n[0], total)
        return torch.stack([row + state.by for row in x])

    return shift


def linear(seed, activation=F.relu):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 2)

        def forward(self, x):
            self.features = activation(x)
            return self.layer(self.features)

    torch.manual_seed(seed)
    return Net()


def from_source(source):
    space = {"torch": torch, "__name__": "script"}
    exec(source, space)
    return space["f"]


FAMILIES = {
    "dataclass": Ball,
    "tensor": lambda n: torch.full((3,), n, dtype=torch.bfloat16),
    "array": lambda n: np.full(3, n),
    "partial": lambda n: partial(rk.attacks.pgd, eps=n),
    "object": Shift,
    "closure": shifting,
    "default": lambda n: lambda x, by=n: x + by,
    "item": lambda n: (lambda settings: lambda x: x + settings["by"])({"by": n}),
    "compared": lambda n: lambda x: n < len(x) < 9,
    "constant": lambda n: from_source(f"f = lambda x: x + {n}"),
    "keyword": lambda n: from_source(f"f = lambda x: x.clamp({('min', 'max')[n - 1]}=0)"),
    "global": lambda n: from_source(f"N = {n}\ng = lambda x: x + N\nf = lambda x: g(x)"),
    "decorated": lambda n: torch.no_grad()(shifting(n)),
    "weights": linear,
    "hidden module": lambda n: (lambda model: lambda x: model(x))(linear(n)),
    "code": lambda n: linear(0, (F.relu, torch.tanh)[n - 1]),
    "layer's setting": lambda n: nn.Sequential(nn.LeakyReLU(n)),
    "loss": lambda n: nn.CrossEntropyLoss(label_smoothing=n / 10),
    "method of a tensor": lambda n: (lambda by: lambda x: by.mul(x))(torch.tensor(n)),
    "long list": lambda n: [*range(20_000), n],
}


@pytest.mark.parametrize("make", FAMILIES.values(), ids=FAMILIES)
def test_values_differ_only_if_they_were_made_otherwise(make):
    first = identity_of(make(1))
    assert json.loads(json.dumps(first, allow_nan=False)) == first == identity_of(make(1))
    assert first != identity_of(make(2)) and "0x" not in str(first)


@pytest.mark.parametrize("make", [Shift, shifting, linear])
def test_counters_logs_and_caches_do_not_count(make):
    used = make(1)
    used(torch.ones(3, 2))
    assert identity_of(used) == identity_of(make(1))


def test_numbers_compare_by_value_and_wrappers_modes_and_layouts_do_not_count():
    assert identity_of(Ball(np.float32(1), [1.0, 2.0, 3.0])) == identity_of(Ball(1))
    assert identity_of(nn.DataParallel(linear(0)).eval()) == identity_of(linear(0))
    assert identity_of(linear(0), weights=False) == identity_of(linear(1), weights=False)
    x = torch.rand(2, 3, 4, 4)
    assert digest(x) == digest(x.to(memory_format=torch.channels_last)) == digest(x.numpy())
    assert digest(x) != digest(x.flatten())


def test_cycles_and_deep_nests_end():
    cycle, deep, wide = [], [], []
    cycle.append(cycle)
    for _ in range(5000):
        deep, wide = [deep], [wide, wide]
    assert len(json.dumps(identity_of([cycle, deep, wide]))) < 5000


def test_a_difference_is_named():
    saved = {"seed": 0, "attack": identity_of(Ball(0.1))}
    check_same(saved, {"seed": 0.0, "attack": identity_of(Ball(0.1))}, "the run")
    with pytest.raises(
        ValueError, match=r"^the run has attack = Ball.*\(eps=0.1\), not .*\(eps=0.2\)$"
    ):
        check_same(saved, {"attack": identity_of(Ball(0.2))}, "the run")
