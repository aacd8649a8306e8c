from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import robustkernels as rk
from robustkernels.engine import trained_convolutions
from robustkernels.engine.trained_convolutions import winograd_convolutions


@pytest.fixture
def calls(monkeypatch):
    """Grows with each call of the kernel."""
    seen, kernel = [], trained_convolutions.convolution
    monkeypatch.setattr(trained_convolutions, "_FEWEST_PRODUCTS", 0)
    monkeypatch.setattr(
        trained_convolutions, "convolution", lambda *a, **k: seen.append(1) or kernel(*a, **k)
    )
    return seen


def network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 3, 1, 1, bias=False), nn.Tanh()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(800, 3)), torch.rand(16, 3, 12, 12)


def with_a_gradient_penalty(model, x):
    (gradient,) = torch.autograd.grad(
        model(x.requires_grad_()).square().sum(), x, create_graph=True
    )
    return gradient.square().sum()


@pytest.mark.parametrize(
    "loss",
    [
        lambda model, x: model(x).square().sum(),
        lambda model, x: checkpoint(model, x, use_reentrant=False).square().sum(),
        with_a_gradient_penalty,
    ],
)
def test_the_weights_get_pytorchs_gradients(loss, calls):
    model, x = network()
    model.to(memory_format=torch.channels_last)
    gradients = []
    for context in (nullcontext(), winograd_convolutions(model, x)):
        with context:
            value = loss(model, x)
        gradients.append(torch.autograd.grad(value, list(model.parameters())))
    assert calls
    for expected, found in zip(*gradients, strict=True):
        assert (found - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("channels_last", [True, False])
def test_fit_uses_it_in_channels_last(channels_last, calls):
    model, x = network()
    data = x, torch.arange(16) % 3
    rk.fit(model, data, epochs=1, validation=None, channels_last=channels_last, progress=False)
    assert bool(calls) == channels_last
