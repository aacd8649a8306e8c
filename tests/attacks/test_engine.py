from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import robustkernels as rk
from robustkernels.ops.attack_loss import attack_loss
from tests.attacks.kit import (
    ALL,
    EPS,
    Options,
    RowwiseNet,
    attacks,
    batch_for,
    conv_net,
    each_attack,
    fooled,
    randomised,
)


@contextmanager
def opened(model, x, **options):
    with attacks.open_attack(
        "test", model, x, bounds=None, options=Options(**options), passes=1000
    ) as context:
        yield context.engine, context.region.clean, context.samples


def checked_copy(model, x, plain=None):
    """The engine's fast copy, once its gradients have been compared with autograd's."""
    labels, leaf = (
        torch.zeros(len(x), dtype=torch.long, device=x.device),
        x.clone().requires_grad_(),
    )
    logits = (plain or model)(leaf)
    value, seed, _ = attack_loss(logits, labels)
    (expected,) = torch.autograd.grad(logits, leaf, seed)
    with opened(model, x) as (engine, rows, samples):
        ascent = engine.ascent(lambda z, _, y: attack_loss(z, y), rows, samples, labels)
    torch.testing.assert_close(ascent.value, value, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ascent.gradient, expected.flatten(1), atol=1e-5, rtol=1e-3)
    return engine.fast_copy


class Wired(nn.Module):
    """A convolution and a BatchNorm, connected by `wiring`."""

    def __init__(self, wiring):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3)
        self.head, self.wiring = nn.Linear(108, 4), wiring

    def forward(self, x):
        return self.head(self.wiring(self, x).flatten(1))


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.mul(8).round() / 8

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def own_models():
    x = torch.rand(3, 3, 16, 16)
    resnet = nn.Sequential(rk.models.Normalize([0.5] * 3, [0.2] * 3), rk.models.CifarResNet(8))
    taps = ["layer1", "layer2", "layer3"]
    exits = rk.models.MultiExit(rk.models.CifarResNet(8), taps, 10, x, fusion=True)
    return x, [randomised(model) for model in (resnet, exits)]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "form", ["function", "hooked", "compiled", "traced", "exported", "squeezed"]
)
def test_other_kinds_of_model_are_attacked_as_strongly(form):
    model = conv_net()
    x, y = batch_for(model, 8, 3, 6, 6)
    expected, calls = attacks.deepfool(model, x, y), []
    if form == "hooked":
        model[1].register_forward_hook(lambda *_: calls.append(1))
    other = {
        "function": lambda: lambda x: model(x),
        "hooked": lambda: model,
        "compiled": lambda: torch.compile(lambda x: model(x), backend="aot_eager", dynamic=True),
        "traced": lambda: torch.jit.trace(model, x),
        "exported": lambda: torch.export.export(
            model, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
        ).module(),
        "squeezed": lambda: lambda x: model(x).squeeze(),
    }[form]()
    torch.testing.assert_close(attacks.deepfool(other, x, y), expected, atol=1e-4, rtol=0)
    assert bool(calls) == (form == "hooked")


def test_slices_give_the_same_gradients(monkeypatch):
    monkeypatch.setattr("robustkernels.engine.fast_copy._SLICE_BYTES", 1)
    model = randomised(Wired(lambda m, x: m.norm(m.conv(x))))
    assert 1 < checked_copy(model, torch.rand(41, 3, 6, 6)).slice_size < 41


class Unvectorised(StraightThrough):
    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(gradient.numpy())


@pytest.mark.parametrize("fast", [True, False])
def test_class_gradients_are_the_jacobian(fast):
    images, models = own_models()
    unvectorised = randomised(Wired(lambda m, x: m.conv(Unvectorised.apply(x))))
    for model, x in ((models[1], images), (unvectorised, torch.rand(3, 3, 6, 6))):
        jacobian = torch.autograd.functional.jacobian(lambda x, f=model: f(x).sum(0)[:3], x)
        with opened(model, x, fast=fast) as (engine, rows, samples):
            (found,) = engine.class_gradients(
                lambda z, _: (torch.eye(3, z.shape[1]).expand(len(z), -1, -1),), rows, samples
            )
        torch.testing.assert_close(found, jacobian.transpose(0, 1).flatten(2))


@each_attack
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_mixed_precision_is_as_strong(device, name, precision):
    model = conv_net().to(device)
    x, y = batch_for(model, 16, 3, 6, 6)
    x_adv = ALL[name](model, x, y, options=Options(precision=precision))
    expected = fooled(name, model, ALL[name](model, x, y), y).sum()
    assert x_adv.dtype == torch.float32 and fooled(name, model, x_adv, y).sum() >= expected - 1


@pytest.mark.parametrize("scale", [3e-4, 30.0])
@pytest.mark.parametrize("ambient", [False, True])
def test_float16_keeps_small_gradients_and_survives_large_ones(device, scale, ambient):
    model = nn.Sequential(nn.Linear(50, 8), nn.Linear(8, 2)).to(device)
    for layer in model:
        layer.weight.data *= scale
    x, y = batch_for(model, 4, 50)
    options = Options(precision=None if ambient else torch.float16)
    with torch.autocast(device, torch.float16, enabled=ambient):
        x_adv = attacks.fgsm(model, x, y, eps=EPS, options=options)
    assert (x_adv == attacks.fgsm(model, x, y, eps=EPS)).float().mean() > 0.97


class HostReads(TorchDispatchMode):
    """Counts the operations that would make the host wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        self.count += bool(waits & set(func.tags)) and func is not torch.ops.aten.index.Tensor
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "run",
    [
        lambda n, *a, **k: attacks.pgd(*a, eps=EPS, steps=n, stop_on_success=True, **k),
        lambda n, *a, **k: attacks.deepfool(*a, steps=n, **k),
        lambda n, f, x, y, **k: attacks.jsma(f, x, y + 1, gamma=n / 30, **k),
        lambda n, *a, **k: attacks.carlini_wagner(*a, steps=n, search_steps=1, **k),
        lambda n, *a, **k: attacks.ead(*a, steps=n, search_steps=1, **k),
    ],
    ids=["pgd", "deepfool", "jsma", "carlini_wagner", "ead"],
)
def test_steps_between_polls_do_not_wait_for_the_device(run):
    net, x, y = RowwiseNet(60), torch.rand(4, 60), torch.zeros(4, dtype=torch.long)
    counts = []
    for steps in (2, 9):
        with HostReads() as reads:
            run(
                steps,
                lambda x: net(x) + 1e4 * torch.eye(4)[0],
                x,
                y,
                options=Options(poll_interval=16),
            )
        counts.append(reads.count)
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("attack", [attacks.pgd, attacks.square])
def test_an_attack_in_a_compiled_function_is_not_traced(attack):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 3))
    x, graphs = torch.rand(8, 1, 4, 4), []

    def step():
        return 2 * attack(model, x, eps=0.9, generator=torch.Generator().manual_seed(0))

    torch.compiler.reset()
    compiled = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)
    assert torch.equal(compiled(), step()) and torch.equal(compiled(), step())
    assert len(graphs) == 1
