import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from robustkernels.training import PGD, Distributional, FastStep, Scatter
from robustkernels.training.adversaries.scatter import sinkhorn_plan
from tests.training.kit import assert_same_weights

EVERY = pytest.mark.parametrize("kind", [PGD, FastStep, Distributional, Scatter])


@EVERY
def test_a_batch_stays_in_the_ball_and_the_model_is_left_alone(kind, resnet, batch, device):
    resnet, (x, y) = resnet.to(device), (tensor.to(device) for tensor in batch)
    before = copy.deepcopy(resnet)
    x_adv = kind(0.1)(resnet, x, y)
    assert 0.09 < (x_adv - x).abs().max() < 0.1 + 1e-6
    assert x_adv.min() >= 0 and x_adv.max() <= 1 and not x_adv.requires_grad
    assert_same_weights(resnet, before)
    assert resnet.training and all(w.requires_grad and w.grad is None for w in resnet.parameters())


@EVERY
def test_only_the_fast_step_runs_in_train_mode(kind, resnet, batch):
    modes = set()
    resnet.stem[1].register_forward_pre_hook(lambda layer, _: modes.add(layer.training))
    kind(0.1)(resnet, *batch)
    assert modes == {kind is FastStep}


def test_the_fast_step_goes_uphill_from_a_uniform_start():
    torch.manual_seed(0)
    model, x, y = nn.Linear(500, 2), torch.rand(8, 500), torch.zeros(8, dtype=torch.long)
    seen = []
    model.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach().clone()))
    x_adv = FastStep(0.1)(model, x, y)

    (start,) = seen
    assert -0.1001 < (start - x).min() < -0.09 and 0.09 < (start - x).max() < 0.1001
    uphill = (model.weight[1] - model.weight[0]).sign()
    assert_close(x_adv, (start + 0.125 * uphill).clamp(x - 0.1, x + 0.1).clamp(0, 1))


def test_each_image_draws_its_radius_from_a_range():
    torch.manual_seed(0)
    x, y = torch.full((200, 20), 0.5), torch.zeros(200, dtype=torch.long)
    radii = (PGD((0.1, 0.3)).scaled(0.5)(nn.Linear(20, 2), x, y) - x).abs()
    assert_close(radii.amin(1), radii.amax(1))  # Ten steps of a quarter reach a corner.
    assert 0.05 <= radii.min() < 0.055 and 0.145 < radii.max() <= 0.15


def test_scaling_shrinks_the_step_with_the_ball():
    assert PGD(0.4, step_size=0.1).scaled(0.5) == PGD(0.2, step_size=0.05)


@pytest.mark.parametrize("entropy", [0.01, 5.0])
def test_the_distribution_follows_autograd_on_its_definition(entropy, batch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 10)).double()
    x, y = batch[0].double(), batch[1]
    torch.manual_seed(1)
    found = Distributional(0.1, steps=3, samples=2, entropy=entropy)(model, x, y)

    torch.manual_seed(1)
    mean, spread = (torch.zeros_like(x, requires_grad=True) for _ in range(2))

    def draw():
        squashed = torch.tanh(mean + F.softplus(spread) * torch.randn_like(x))
        log_spread = F.softplus(spread).log() + torch.log1p(-squashed.square())
        return (x + 0.1 * squashed).clamp(0, 1), log_spread.mean()

    for _ in range(3):
        draws = [draw(), draw()]
        value = sum(F.cross_entropy(model(x_adv), y) + entropy * bonus for x_adv, bonus in draws)
        slopes = torch.autograd.grad(value, (mean, spread))
        for tensor, slope in zip((mean, spread), slopes, strict=True):
            tensor.data += 0.3 * slope.sign()
    assert_close(found, draw()[0])


def test_the_sinkhorn_plan_finds_the_cheapest_matching_at_the_largest_costs():
    torch.manual_seed(0)
    matching = torch.eye(6, dtype=torch.float64)[torch.randperm(6)]
    assert_close(sinkhorn_plan(2 - 0.5 * matching, 0.005, 50), matching)
    plan = sinkhorn_plan(torch.rand(6, 6, dtype=torch.float64), 0.5, 50)
    assert_close(torch.cat([plan.sum(0), plan.sum(1)]), torch.ones(12, dtype=torch.float64))


def test_scatter_steps_up_the_transport_cost_across_the_engines_slices(resnet, batch, monkeypatch):
    monkeypatch.setattr("robustkernels.engine.fast_copy._SLICE_BYTES", 1)
    model, x, y = resnet.double().eval(), batch[0].double(), batch[1]
    torch.manual_seed(1)
    found = Scatter(0.1)(model, x, y)

    torch.manual_seed(1)
    start = (x + 0.1 * torch.empty_like(x).uniform_(-1, 1)).clamp(0, 1).requires_grad_()
    cost = 1 - F.cosine_similarity(model(start)[:, None], model(x)[None], dim=2)
    (slope,) = torch.autograd.grad((sinkhorn_plan(cost.detach(), 0.01, 50) * cost).sum(), start)
    assert_close(found, (start + 0.1 * slope.sign()).clamp(x - 0.1, x + 0.1).clamp(0, 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PGD(-0.1), "PGD: eps must be finite and not negative"),
        (lambda: FastStep((0.1, math.nan)), "FastStep: eps must be finite"),
        (lambda: PGD((0.2, 0.1)), r"must be \(least, most\)"),
        (lambda: PGD(0.1, steps=0), "steps must be an integer >= 1"),
        (lambda: PGD(0.1, step_size=-1), "step_size must be finite"),
        (lambda: Distributional(0.1, samples=0), "samples must be an integer"),
        (lambda: Scatter(0.1, regularization=1e-4), "regularization must be at least"),
    ],
)
def test_a_bad_setting_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
