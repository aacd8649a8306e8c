"""Small models, and every attack behind one signature."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import robustkernels as rk
from robustkernels.attacks.autoattack import STANDARD_STAGES

attacks = rk.attacks
Options = rk.attacks.EngineOptions
EPS = 0.1


def _jsma(model, x, y, **keywords):
    return attacks.jsma(model, x, next_class(y), gamma=0.6, **keywords)


def _seeded(attack, model, x, y, **keywords):
    return attack(
        model, x, y, generator=torch.Generator().manual_seed(0), **{"eps": EPS} | keywords
    )


def _autoattack(model, x, y, **keywords):
    """With its stages cut short."""
    lengths = {"square": {"queries": 30}}
    short = {
        name: (kind, partial(run, **lengths.get(name, {"steps": 4})))
        for name, (kind, run) in STANDARD_STAGES.items()
    }
    with mock.patch.dict(STANDARD_STAGES, short):
        return _seeded(attacks.autoattack, model, x, y, **keywords)


BUDGETED = {
    "fgsm": partial(attacks.fgsm, eps=EPS),
    "bim": partial(attacks.bim, eps=EPS, steps=12, stop_on_success=True),
    "pgd": partial(_seeded, attacks.pgd, steps=4, restarts=2),
    "mim": partial(attacks.mim, eps=EPS, steps=4, norm="l2"),
    "apgd": partial(_seeded, attacks.apgd, steps=8),
    "fab": partial(attacks.fab, eps=EPS, steps=6, rivals=3),
    "square": partial(_seeded, attacks.square, queries=150),
    "autoattack": _autoattack,
}
RANDOM = ("pgd", "apgd", "square", "autoattack")
MINIMAL = {
    "deepfool": attacks.deepfool,
    "carlini_wagner": partial(attacks.carlini_wagner, steps=40, search_steps=3, lr=0.1),
    "ead": partial(attacks.ead, steps=40, search_steps=3),
    "jsma": _jsma,
    "fmn": partial(attacks.fmn, steps=20),
    "sigma_zero": partial(attacks.sigma_zero, steps=30),
}
ALL = BUDGETED | MINIMAL
each_attack = pytest.mark.parametrize("name", ALL)


def next_class(y):
    return (y + 1) % 4


class RowwiseNet(nn.Module):
    """Its rounding does not depend on the batch: it has no matrix products and no exp."""

    def __init__(self, features=12):
        super().__init__()
        self.first = nn.Parameter(torch.randn(16, features))
        self.second = nn.Parameter(torch.randn(4, 16))

    def forward(self, x):
        hidden = ((x.reshape(len(x), 1, -1) - 0.5) * self.first).sum(2).relu()
        return (hidden[:, None] * self.second).sum(2)


def randomised(model):
    """With statistics and scales that folding could get wrong."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            for tensor in (module.running_mean, module.bias):
                if tensor is not None:
                    tensor.data.normal_(0, 0.1)
            for tensor in (module.running_var, module.weight):
                if tensor is not None:
                    tensor.data.uniform_(0.5, 1.5)
    return model.eval()


def conv_net():
    """For images [3, 6, 6]."""
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.2), nn.Flatten()]
    return randomised(nn.Sequential(*layers, nn.Linear(128, 4)))


def batch_for(model, *shape):
    x = torch.rand(shape).to(next(model.parameters()))
    with torch.no_grad():
        return x, model(x).argmax(1)


@torch.no_grad()
def fooled(name, model, x_adv, y):
    predicted = model(x_adv).argmax(1)
    return predicted == next_class(y) if name == "jsma" else predicted != y


class Spy:
    """A plain function that notes the size of each batch."""

    def __init__(self, model):
        self.model, self.sizes = model, []

    def __call__(self, x):
        self.sizes.append(len(x))
        return self.model(x)
