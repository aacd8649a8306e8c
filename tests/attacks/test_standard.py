"""APGD, FAB, Square and AutoAttack."""

import math
from functools import partial

import pytest
import torch
from torch import nn

from robustkernels.attacks import apgd, autoattack, fab, square
from robustkernels.attacks.apgd import _reviews
from robustkernels.attacks.noise import keyed_uniform
from tests.attacks.kit import Options, RowwiseNet, Spy, batch_for, conv_net
from tests.attacks.test_optimum import ORDERS, boundaries, linear

SHORT = {
    "apgd": partial(apgd, steps=15),
    "apgd-t": partial(apgd, steps=10, loss="dlr", rivals=9),
    "fab": partial(fab, steps=10, restarts=2),
    "square": partial(square, queries=150),
}
each_attack = pytest.mark.parametrize("name", SHORT)
each_norm = pytest.mark.parametrize("norm", ORDERS)


def distances(x_adv, x, norm):
    return (x_adv.double() - x.double()).flatten(1).norm(ORDERS[norm][0], dim=1)


@each_norm
@pytest.mark.parametrize("classes", [2, 3, 4, 12])
@pytest.mark.parametrize("name", ["apgd-t", "fab"])
def test_just_the_balls_that_reach_a_boundary_are_broken(device, name, norm, classes):
    model, x, y = linear(classes, device)
    reaches = torch.arange(len(x), device=device) % 2 == 0
    eps = boundaries(model, x, y, ORDERS[norm][1]).amin(1) * torch.where(reaches, 1.06, 0.99)
    x_adv = SHORT[name](model, x, y, eps=eps, norm=norm, rivals=11, steps=25)
    assert torch.equal(model(x_adv).argmax(1) != y, reaches)


@each_norm
def test_fab_comes_close_to_the_boundary(device, norm):
    model, x, y = linear(2, device)
    x_adv = fab(model, x, y, eps=0.5, norm=norm)
    ratios = distances(x_adv, x, norm) / boundaries(model, x, y, ORDERS[norm][1]).amin(1)
    assert ratios.min() >= 1 and ratios.max() < 1.02


@pytest.mark.parametrize(("norm", "slack"), [("linf", 1.02), ("l2", 1.6)])
def test_square_finds_a_linear_boundary_without_gradients(device, norm, slack):
    layer, x, y = linear(2, device)
    eps = slack * boundaries(layer, x, y, ORDERS[norm][1]).amin(1)
    x_adv = square(lambda rows: layer(rows.detach()), x, y, eps=eps, norm=norm, queries=3000)
    assert (layer(x_adv).argmax(1) != y).all()


def test_apgd_halves_its_way_to_an_optimum_inside_the_ball(device):
    x = torch.full((4, 20), 0.5, device=device)
    peak = x[0] + torch.linspace(-0.2, 0.2, 20, device=device)

    def model(rows):
        lead = 1 + (rows - peak).square().sum(1)
        return torch.stack([lead, 0 * lead], 1)

    assert (apgd(model, x, eps=0.3) - peak).abs().max() < 0.01


def test_apgd_reviews_its_step_when_its_authors_do():
    assert list(_reviews(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


@each_norm
@pytest.mark.parametrize("classes", [2, 3])
def test_autoattack_runs_every_stage_and_leaves_the_robust_clean(device, norm, classes):
    model, x, y = linear(classes, device)
    reaches = torch.arange(len(x), device=device) > 0
    eps = boundaries(model, x, y, ORDERS[norm][1]).amin(1) * torch.where(reaches, 1.02, 0.9)
    spy = Spy(model)
    x_adv = autoattack(spy, x, y, eps=eps, norm=norm)
    assert torch.equal(model(x_adv).argmax(1) != y, reaches) and torch.equal(x_adv[0], x[0])
    queries = len(spy.sizes) - (101 + (101 + 200) * (classes - 1))
    # Under Linf, a window that already has the proposed value needs no pass.
    assert (5000 if norm == "l2" else 2000) < queries < 5010


@each_attack
@each_norm
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_results_keep_to_the_ball_the_bounds_and_the_mask(device, name, norm, dtype):
    model = conv_net().to(device, dtype)
    lower, upper = torch.tensor([[-1.0, 0.25, 0.5], [2.0, 0.75, 0.5]], device=device)[
        ..., None, None
    ]
    x = (lower + (upper - lower) * torch.rand(8, 3, 6, 6, device=device)).to(dtype)
    y, mask, before = model(x).argmax(1), torch.rand(8, 1, 6, 6, device=device) < 0.7, x.clone()
    eps = 0.3 if norm == "linf" else 2.0
    x_adv = SHORT[name](model, x, y, eps=eps, norm=norm, bounds=(lower, upper), mask=mask)
    fooled = model(x_adv).argmax(1) != y
    assert (x_adv.dtype, x_adv.shape) == (dtype, x.shape) and torch.equal(x, before)
    assert fooled.any() and distances(x_adv, x, norm).max() <= eps + 1e-6
    assert distances(x_adv, x, norm)[fooled].max() <= eps + 1e-15
    assert ((x_adv >= lower) & (x_adv <= upper) & ((x_adv == x) | mask)).all()


@each_attack
@each_norm
@pytest.mark.parametrize("shape", [(12,), (2, 6), (1, 12, 1), (1, 2, 3, 2)])
def test_any_rank_without_bounds(name, norm, shape):
    model, x = RowwiseNet(), torch.randn(8, *shape)
    x_adv = SHORT[name](model, x, eps=3.0, norm=norm, bounds=None)
    assert distances(x_adv, x, norm).max() <= 3 + 1e-6
    assert (model(x_adv).argmax(1) != model(x).argmax(1)).any()


@pytest.mark.parametrize("name", ["apgd", "fab", "square"])
def test_targets_are_reached(device, name):
    model, x, y = linear(4, device)
    x_adv = SHORT[name](model, x, (y + 1) % 4, eps=0.3, targeted=True)
    assert torch.equal(model(x_adv).argmax(1), (y + 1) % 4)


@each_attack
def test_a_seed_fixes_the_result_whenever_samples_are_dropped(name):
    model = RowwiseNet()
    x, y = batch_for(model, 24, 12)

    def run(seed, **options):
        generator = torch.Generator().manual_seed(seed)
        return SHORT[name](model, x, y, eps=0.1, generator=generator, options=Options(**options))

    assert torch.equal(run(1), run(1, poll_interval=7))
    assert name == "fab" or not torch.equal(run(1), run(2))


@each_attack
def test_wrong_samples_and_empty_batches_cost_nothing(name):
    model, x, y = linear(3)
    spy = Spy(model)
    assert torch.equal(SHORT[name](spy, x, (y + 1) % 3, eps=0.1), x)
    assert SHORT[name](spy, x[:0], y[:0], eps=0.1).shape == x[:0].shape
    assert spy.sizes == [len(x)]


def test_a_success_counts_only_on_the_callers_own_model():
    class Rounds(nn.Module):
        """Can be fooled only under autocast."""

        def forward(self, x):
            lead = 1 - 9 * (x - 0.5).abs().sum(1) * torch.is_autocast_enabled("cpu")
            return torch.stack([lead, 0 * lead], 1)

    x, options = torch.full((3, 4), 0.49), Options(precision=torch.bfloat16, fast=False)
    assert torch.equal(fab(Rounds(), x, eps=0.3, options=options), x)


@pytest.mark.parametrize(
    ("attack", "keywords", "cause"),
    [
        (apgd, {"steps": -1}, "steps"),
        (apgd, {"rivals": 3}, "rivals needs"),
        (apgd, {"loss": "hinge"}, "loss"),
        (fab, {"rivals": 0}, "rivals"),
        (square, {"queries": 1.5}, "queries"),
        (square, {"loss": "kl"}, "loss"),
        (autoattack, {"norm": "l1"}, "norm"),
        (autoattack, {"eps": 8}, "8/255"),
    ],
)
def test_wrong_settings_are_named(attack, keywords, cause):
    with pytest.raises(ValueError, match=f"^{attack.__name__}: .*{cause}"):
        attack(*linear(3), **{"eps": 0.1} | keywords)


def test_keyed_noise_is_uniform_and_depends_on_its_keys_alone(device):
    keys = torch.arange(200, device=device)
    noise = keyed_uniform(5, keys, 1001)
    assert torch.equal(keyed_uniform(5, keys[[7, 3]].cpu(), 1001), noise[[7, 3]].cpu())
    assert noise.abs().max() < 1 and (noise.histc(10, -1, 1) / 20_020 - 1).abs().max() < 0.03
    correlations = torch.cat([noise, keyed_uniform(6, keys, 1001)]).corrcoef().fill_diagonal_(0)
    assert correlations.abs().max() < 5.5 / math.sqrt(1001)
