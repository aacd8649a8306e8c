"""Each attack beside the least that a plain loop must do: as many passes of the model itself."""

from functools import partial

import torch
from torch import nn

import robustkernels as rk
from benches.wide.clock import fastest, threads
from robustkernels.engine.passes import Engine

ATTACKS = {
    "fgsm": dict(eps=0.002),
    "pgd": dict(eps=0.002, steps=5),
    "mim": dict(eps=0.05, steps=5, norm="l2"),
    "apgd": dict(eps=0.002, steps=5),
    "fab": dict(eps=0.002, steps=3, rivals=1),
    "square": dict(eps=0.002, queries=15),
    "deepfool": dict(steps=3),
    "carlini_wagner": dict(steps=5, search_steps=1),
    "ead": dict(steps=5, search_steps=1),
    "jsma": dict(gamma=0.01),
}


def cases(device):
    """A name, a model, a batch and a number of threads."""

    def case(batch, classes, shape=(3, 19, 17), count=None, change=lambda value: value):
        model = rk.models.CifarResNet(8, classes, width=4 if batch > 1000 else 12)
        x = torch.rand(batch, *shape, device=device)
        return change(model.to(device).eval()), change(x), count or torch.get_num_threads()

    return {
        "batch 1": case(1, 10),
        "batch 4096": case(4096, 10, (3, 9, 11)),
        "2 classes": case(64, 2),
        "20,000 classes": case(64, 20_000),
        "one thread": case(64, 10, count=1),
        "bfloat16": case(64, 10, change=lambda value: value.bfloat16()),
        "channels-last": case(64, 10, change=lambda v: v.to(memory_format=torch.channels_last)),
    }


def _passes(attack):
    """Per sample, by the engine's count."""
    engines, start = [], Engine.__init__
    Engine.__init__ = lambda self, *args: engines.append(self) or start(self, *args)
    try:
        samples = len(attack())
    finally:
        Engine.__init__ = start
    return sum(engine.sample_passes for engine in engines) / samples


def _plain_pass(model, x, y, with_gradient):
    with torch.set_grad_enabled(with_gradient):
        loss = nn.functional.cross_entropy(model(x := x.detach().requires_grad_()), y)
    return with_gradient and torch.autograd.grad(loss, x)


def rows(device):
    for label, (model, x, count) in cases(device).items():
        with torch.no_grad():
            y, least_likely = model(x).argmax(1), model(x).argmin(1)
        for name, settings in ATTACKS.items():
            labels = least_likely if name == "jsma" else y
            attack = partial(getattr(rk.attacks, name), model, x, labels, **settings)
            with threads(count):
                passes, one_pass = (
                    _passes(attack),
                    partial(_plain_pass, model, x, y, name != "square"),
                )
                ours, plain = fastest(device, attack, one_pass)
            times = {"ms": ours, "passes": passes, "plain ms a pass": plain}
            yield dict(attack=name, case=label) | times | {"speed-up": passes * plain / ours}
