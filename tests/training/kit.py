"""Small models and every method, for the tests and for the processes that they start."""

import torch

from robustkernels import training
from robustkernels.models import CifarResNet, Ensemble, MultiExit
from robustkernels.training import PGD, Diversity

EPS = 0.1


def make_resnet(seed=0):
    torch.manual_seed(seed)
    return CifarResNet(8, in_channels=1, width=4)


def make_multi_exit(seed=0):
    taps, example = ["layer1", "layer2", "layer3"], torch.zeros(1, 1, 8, 8)
    return MultiExit(make_resnet(seed), taps, 10, example, pyramid_width=8, exit_width=16)


def make_ensemble(seed=0):
    return Ensemble([make_resnet(2 * seed), make_resnet(2 * seed + 1)])


def _student(make_model, **settings):
    return training.InformationBottleneck(make_model(7), eps=EPS, beta=1.0, **settings)


# For each name: what makes the model, and what makes the method from further settings.
METHODS = {
    "standard": (make_resnet, training.Standard),
    "diversity": (make_multi_exit, training.EnsembleDiversity),
    "adversarial diversity": (
        make_multi_exit,
        lambda **s: training.EnsembleDiversity(attack=PGD((0.05, EPS), steps=2), **s),
    ),
    "adp": (make_ensemble, training.ADP),
    "ib": (make_resnet, lambda **s: _student(make_resnet, **s)),
    "ib on exits": (make_multi_exit, lambda **s: _student(make_multi_exit, loss=Diversity(), **s)),
    "fast-at": (make_resnet, lambda **s: training.FastAT(EPS, **s)),
    "pgd-at": (make_resnet, lambda **s: training.PGDAT(EPS, steps=2, **s)),
    "trades": (make_resnet, lambda **s: training.TRADES(EPS, steps=2, **s)),
    "trades on exits": (
        make_multi_exit,
        lambda **s: training.TRADES(EPS, steps=2, loss=Diversity(), **s),
    ),
    "adt": (make_resnet, lambda **s: training.ADT(EPS, steps=1, samples=2, **s)),
    "feature-scatter": (make_resnet, lambda **s: training.FeatureScatter(EPS, **s)),
}


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
