"""L1 and L0, the minimum-norm attacks in every norm, and the names of the norms."""

from functools import partial

import pytest
import torch

import robustkernels as rk
from robustkernels.attacks import ThreatModel
from tests.attacks.kit import RowwiseNet, attacks, batch_for, conv_net
from tests.attacks.linear import SHAPE, exact_distance, length, linear_case

SPARSE = ["l1", "l0", "l0-pixels"]
each_sparse_norm = pytest.mark.parametrize("norm", SPARSE)
IN_A_BALL = {
    "fgsm": attacks.fgsm,
    "bim": attacks.bim,
    "pgd": attacks.pgd,
    "mim": attacks.mim,
    "apgd": partial(attacks.apgd, steps=20),
    "square": partial(attacks.square, queries=250),
}


def limits(kind):
    mask = torch.rand(40, *SHAPE, generator=torch.Generator().manual_seed(1)) < 0.7
    scale = torch.tensor([0.5, 1.0, 2.0]).view(3, 1, 1)
    return {"box": {}, "mask": {"mask": mask}, "scale": {"scale": scale}}[kind]


each_limit = pytest.mark.parametrize("kind", ["box", "mask", "scale"])


@each_limit
@each_sparse_norm
def test_one_step_is_exact_on_a_linear_model(device, norm, kind):
    model, x, y = linear_case(classes=2)
    exact = exact_distance(model, x, y, norm, **limits(kind))
    model, x, y = (each.to(device) for each in (model, x, y))
    is_reachable = exact.isfinite()
    enough, too_little = (exact * 1.001, exact * 0.999) if norm == "l1" else (exact, exact - 1)
    for eps, expected in (enough, is_reachable), (too_little, torch.zeros_like(is_reachable)):
        x_adv = attacks.fgsm(model, x, y, eps=eps.clamp_max(99), norm=norm, **limits(kind))
        assert torch.equal((model(x_adv).argmax(1) != y).cpu(), expected)


@each_sparse_norm
@pytest.mark.parametrize("name", IN_A_BALL)
def test_attacks_stay_inside_and_fool_most_that_can_be(device, name, norm):
    model, x, y = linear_case(classes=2)
    mask, scale = limits("mask")["mask"], limits("scale")["scale"]
    eps = (1.5 * exact_distance(model, x, y, norm, mask, scale)).clamp_max(20).ceil()
    model, x, y, mask = (each.to(device) for each in (model, x, y, mask))
    x_adv = IN_A_BALL[name](model, x, y, eps=eps, norm=norm, mask=mask, scale=scale)
    assert (length((x_adv - x).cpu() / scale, norm) <= eps + 1e-5).all()
    assert x_adv.min() >= 0 and x_adv.max() <= 1 and not ((x_adv != x) & ~mask).any()
    assert (model(x_adv).argmax(1) != y).float().mean() >= 0.8


@each_sparse_norm
@pytest.mark.parametrize("name", ["pgd", "apgd", "square"])
@pytest.mark.parametrize("form", [torch.bfloat16, torch.float64, 16])
def test_rounding_stays_inside(name, norm, form):
    levels, dtype = (form, torch.float32) if form == 16 else (None, form)
    model = conv_net().to(dtype)
    x = ((15 * torch.rand(6, 3, 6, 6)).round() / 15).to(dtype)
    short = {"queries": 10} if name == "square" else {"steps": 5}
    x_adv = IN_A_BALL[name](model, x, eps=3, norm=norm, levels=levels, **short)
    sizes = length(x_adv.double() - x.double(), norm)
    assert x_adv.dtype == dtype and sizes.min() > 1.5 and sizes.max() <= 3 + 1e-5
    assert not levels or torch.allclose(15 * x_adv, (15 * x_adv).round())


def test_a_feature_off_the_grid_uses_up_its_part_of_the_count():
    model, x, y = linear_case()
    x[:, 0, 0, :2] = 0.5
    x_adv = attacks.fgsm(model, x, y, eps=3, norm="l0", levels=256)
    assert (length(x_adv - x, "l0") == 3).all()
    assert torch.allclose(255 * x_adv, (255 * x_adv).round())


@each_limit
@pytest.mark.parametrize(
    ("name", "norm"),
    [
        *(("fmn", norm) for norm in ["linf", "l2", *SPARSE]),
        *(("sigma_zero", n) for n in SPARSE[1:]),
    ],
)
def test_smallest_perturbation_of_a_linear_model(device, name, norm, kind):
    model, x, y = linear_case(classes=2)
    exact = exact_distance(model, x, y, norm, **limits(kind))
    model, x, y = (each.to(device) for each in (model, x, y))
    x_adv = attacks.ATTACKS[name](model, x, y, norm=norm, steps=60, **limits(kind))
    assert torch.equal((model(x_adv).argmax(1) != y).cpu(), exact.isfinite())
    found = length((x_adv - x).cpu() / limits(kind).get("scale", 1), norm)
    ratios = (found / exact)[exact.isfinite()]
    assert ratios.min() >= 1 - 1e-5 and ratios.max() <= 1.01


@pytest.mark.parametrize("norm", ["linf", "l2", "l1", "l0"])
def test_fmn_does_not_care_about_units(norm):
    net = RowwiseNet()
    x, y = batch_for(net, 16, 12)
    plain = attacks.fmn(net, x, y, norm=norm, steps=20)
    large = attacks.fmn(lambda x: net(x / 256), 256 * x, y, norm=norm, steps=20, bounds=(0, 256))
    torch.testing.assert_close(large / 256, plain)


@pytest.mark.parametrize(("name", "norm"), [("fmn", "l1"), ("fmn", "l0"), ("sigma_zero", "l0")])
def test_targets_on_a_grid(name, norm):
    model, x, y = linear_case()
    target = (y + 1) % 4
    x_adv = attacks.ATTACKS[name](model, x, target, norm=norm, targeted=True, levels=256, steps=40)
    assert torch.equal(model(x_adv).argmax(1), target)
    assert torch.allclose(255 * x_adv, (255 * x_adv).round())


def test_random_points_fill_the_l1_ball_evenly():
    x = torch.zeros(4000, 3)
    mask = torch.tensor([1, 0, 1])
    start = attacks.pgd(lambda x: x, x, eps=2, norm="l1", steps=0, bounds=None, mask=mask)
    sizes = length(start, "l1")
    assert sizes.max() <= 2 and not start[:, 1].any() and start.mean().abs() < 0.03
    assert (sizes < 1).float().mean() == pytest.approx(1 / 4, abs=0.025)


def test_too_many_changes_are_outside_but_rounding_is_not():
    x = torch.full((3, 8), 0.3)
    rows = x.clone()
    rows[:, :2], rows[1, 2], rows[2, 2:] = 1, 0.31, x[0, 0].nextafter(x[0, 0] + 1)
    region = ThreatModel(norm="l0").around(x, 2, "test")
    assert region.is_outside(rows).tolist() == [False, True, False]
    inside, distances = region.strictly_inside(rows, torch.full((3,), 2.0).double())
    assert torch.equal(inside, rows[:1].expand(3, -1)) and distances.tolist() == [2, 2, 2]


@pytest.mark.parametrize("spelling", ["Linf", "L2", "L1", "L0"])
def test_the_usual_spellings(spelling):
    model, x, y = linear_case(count=4)
    found, expected = (
        attacks.fgsm(model, x, y, eps=1, norm=n) for n in (spelling, spelling.lower())
    )
    assert torch.equal(found, expected)
    assert rk.training.PGD(1, norm=spelling) == rk.training.PGD(1, norm=spelling.lower())
    assert rk.training.Recipe(method="pgd-at", eps=1, norm=spelling).norm == spelling.lower()


@pytest.mark.parametrize(
    ("attack", "keywords", "message"),
    [
        (attacks.fab, {"eps": 1, "norm": "L1"}, r"fab: norm must be one of \('linf', 'l2'\)"),
        (attacks.deepfool, {"norm": "l0"}, "deepfool: norm must be one of"),
        (attacks.autoattack, {"eps": 1, "norm": "l1"}, "autoattack: norm must be one of"),
        (attacks.sigma_zero, {"norm": "l1"}, "sigma_zero: norm must be one of"),
        (attacks.fmn, {"norm": 1}, "fmn: norm must be one of .* not 1"),
        (attacks.sigma_zero, {"bounds": (0, None)}, "the bounds must be finite"),
        (attacks.pgd, {"eps": 8 / 255, "norm": "l0"}, "how many features or pixels may change"),
    ],
)
def test_refusals(attack, keywords, message):
    with pytest.raises(ValueError, match=message):
        attack(*linear_case(count=2), **keywords)


@each_sparse_norm
def test_training_attacks(norm):
    model, x, y = linear_case()
    for kind in (rk.training.PGD, rk.training.FastStep):
        x_adv = kind(2, norm=norm)(model, x, y)
        assert length(x_adv - x, norm).max() <= 2 + 1e-5
        can_be_fooled = exact_distance(model, x, y, norm) <= 2
        assert (model(x_adv).argmax(1) != y).sum() >= 0.7 * can_be_fooled.sum() > 0
    ramped = rk.training.PGD(2, norm=norm).scaled(0.1)(model, x, y)
    assert length(ramped - x, norm).max() <= 0.2 + 1e-5
