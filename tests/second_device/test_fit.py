import gc
import itertools
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robustkernels as rk
from robustkernels import training
from tests.second_device.graphs import Graph
from tests.second_device.memory import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore::robustkernels.training.UselessModel")
BATCHES, SIZE = 5, 4
THREAT = dict(bounds=([0, 0, 0], 1), mask=torch.eye(6), scale=[1, 2, 0.5], levels=256)


def network():
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(64, 4))


def ensemble():
    return rk.models.Ensemble([network(), network()])


def softmax_network():
    return network().append(nn.Softmax(1))


def images(count=BATCHES * SIZE + 2):
    generator = torch.Generator().manual_seed(0)
    return torch.rand(count, 3, 6, 6, generator=generator), torch.arange(count) % 4


METHODS = {
    "standard": (network, training.Standard),
    "fast-at": (softmax_network, partial(training.FastAT, 0.1)),
    "pgd-at": (network, partial(training.PGDAT, 0.1, steps=2, step_size=0.06, **THREAT)),
    "trades": (network, partial(training.TRADES, 0.1, steps=2, norm="l2", awp=0.01)),
    "adt": (network, partial(training.ADT, 0.1, steps=1, samples=2)),
    "scatter": (network, partial(training.FeatureScatter, 0.1, iterations=2)),
    "ib": (network, lambda: training.InformationBottleneck(network(), 0.1)),
    "diversity": (
        ensemble,
        partial(
            training.EnsembleDiversity, weights=(1, 2), attack=training.PGD((0.05, 0.1), steps=1)
        ),
    ),
}


def fitted(name="fast-at", device=DEVICE, data=None, method=None, **options):
    """The weights and the losses after two epochs, with a schedule and a ramp."""
    torch.manual_seed(0)
    build, make_method = METHODS[name]
    model, method = build().to(device), method or make_method()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, fused=True)
    settings = dict(epochs=2, batch_size=SIZE, schedule="triangular", ema=0.5, progress=False)
    settings |= dict(eps_ramp=0.7 if method.attack else 0, augment=rk.data.Augment(shift=1))
    history = rk.fit(
        model, data or images(), method=method, optimizer=optimizer, **settings | options
    )
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    return weights, torch.tensor([epoch.loss for epoch in history])


@pytest.mark.parametrize("name", METHODS)
def test_a_run_is_the_cpus_waits_for_nothing_and_is_captured_once(stand_in, name):
    expected = fitted(name, "cpu", channels_last=False)
    for replay in (False, True):
        marks = []

        def augment(x, marks=marks):
            marks.append((costs.waits.total(), costs.launches.total()))
            return rk.data.Augment(shift=1)(x)

        with stand_in.counting() as costs:
            torch.testing.assert_close(fitted(name, replay=replay, augment=augment), expected)
        # From the first batch of the second epoch to the start of its last.
        waits, launches = (b - a for a, b in zip(marks[BATCHES + 1], marks[-1], strict=True))
        assert waits == 0
        assert not replay or launches / BATCHES <= 25
    assert Graph.captures == (2 if name == "ib" else 1)  # One graph for each update of a batch.


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_replay_changes_nothing_in_a_half_type(stand_in, precision):
    marks = []

    def augment(x):
        marks.append(costs.waits.total())
        return x

    with stand_in.counting() as costs:
        eager, replayed = (
            fitted("pgd-at", precision=precision, replay=replay, augment=augment)
            for replay in (False, True)
        )
    torch.testing.assert_close(replayed, eager, rtol=0, atol=0)
    assert marks[-1] == marks[-BATCHES] and Graph.captures == 1


def test_a_compiled_objective_is_captured_with_the_rest(monkeypatch):
    """The compiler makes no graphs of its own, whose results its next replay would free."""
    modes = []
    monkeypatch.setattr(torch, "compile", lambda function, **mode: modes.append(mode) or function)
    torch.testing.assert_close(fitted(compile=True, replay=True), fitted())
    assert modes == [{}] and Graph.captures == 1


def test_a_replayed_run_resumes_within_an_epoch(tmp_path):
    batches = itertools.count()

    def augment(x):
        if next(batches) == BATCHES + 4:
            raise KeyboardInterrupt
        return x

    run = partial(fitted, replay=True, augment=augment, validation=images(4), checkpoint_seconds=0)
    gc.collect()
    gc.disable()
    try:
        with pytest.raises(KeyboardInterrupt) as interruption:
            run(out=tmp_path / "a")
        assert interruption.traceback and not Graph.alive
    finally:
        gc.enable()
    resumed = run(out=tmp_path / "a", resume=True)
    torch.testing.assert_close(resumed, run(out=tmp_path / "b"), rtol=0, atol=0)


@dataclass(init=False, eq=False, kw_only=True)
class Fading(training.Method):
    attack = training.PGD(0.1, steps=2)
    calls: int = field(default=0, init=False)

    def objective(self, model, x, y, x_adv):
        self.calls += 1
        return F.cross_entropy(model(x_adv), y) * self.attack.eps / self.calls


def test_a_users_method_runs_its_python_for_every_batch_and_its_attack_is_replayed():
    expected = fitted("pgd-at", "cpu", method=Fading(), channels_last=False)
    torch.testing.assert_close(fitted("pgd-at", method=Fading(), replay=True), expected)
    assert Graph.captures == 2  # For the full batch, and for the short one.


def test_a_layer_that_is_frozen_between_epochs_stays_so():
    def on_epoch(_, model):
        model[0].requires_grad_(False)

    run = partial(fitted, ema=0, on_epoch=on_epoch)
    torch.testing.assert_close(run(replay=True), run())


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.mean = 0.5 * self.mean + x.detach().mean()
        return x - self.mean


@pytest.mark.parametrize(
    "layer, reason",
    [
        (Drifting, "replaces a buffer"),
        (lambda: nn.utils.spectral_norm(nn.Conv2d(3, 3, 1)), "outlives"),
    ],
)
def test_a_model_that_a_graph_cannot_follow_runs_as_it_is(monkeypatch, layer, reason):
    monkeypatch.setitem(METHODS, "odd", (lambda: network().insert(0, layer()), training.Standard))
    with pytest.warns(UserWarning, match=reason):
        replayed = fitted("odd", replay=True)
    torch.testing.assert_close(replayed, fitted("odd"))
    assert not Graph.captures


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize(
    "column, value, message",
    [(0, 7.0, "leaves the bounds"), (0, torch.nan, "NaN or infinite"), (1, 9, "labels span")],
)
def test_a_bad_batch_ends_in_its_own_error_and_leaves_no_run(
    tmp_path, replay, column, value, message
):
    batches = [[each.to(DEVICE) for each in images(SIZE)] for _ in range(BATCHES)]
    batches[3][column][0] = value
    with pytest.raises(ValueError, match=message):
        fitted(data=batches, replay=replay, out=tmp_path, checkpoint_seconds=0, augment=None)
    assert list(tmp_path.iterdir()) == []
