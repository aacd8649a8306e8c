"""Scales, grids and shaped radii, in every attack and in evaluation."""

import math
from functools import partial

import pytest
import torch
from torch import nn

import robustkernels as rk
from tests.attacks.kit import ALL, BUDGETED, RowwiseNet, attacks, batch_for, each_attack, fooled
from tests.attacks.test_optimum import ORDERS, boundaries, linear

evaluate = partial(rk.evaluate, progress=False)
each_norm = pytest.mark.parametrize("norm", ORDERS)


def as_bytes(x):
    return (x * 255).round() / 255


@each_attack
def test_a_scale_is_a_change_of_units(name):
    """Powers of two, so that both problems round alike."""
    net, scale = RowwiseNet(), 2.0 ** torch.arange(-4, 8)
    x, y = batch_for(net, 12, 12)
    scaled = ALL[name](lambda u: net(u / scale), x * scale, y, scale=scale, bounds=(0, scale))
    torch.testing.assert_close(scaled / scale, ALL[name](net, x, y), atol=1e-4, rtol=0)


@each_attack
def test_a_feature_without_a_budget_stays(name):
    model = RowwiseNet()
    x, y = batch_for(model, 12, 12)
    change = ALL[name](model, x, y, scale=torch.arange(12) % 3 * 0.7) - x
    assert change.any() and not change[:, ::3].any()


@each_attack
@pytest.mark.parametrize("on_grid", [True, False])
def test_examples_on_the_grid_fool_there(name, on_grid):
    model, x = RowwiseNet(), torch.rand(24, 12)
    x = as_bytes(x) if on_grid else x
    y = model(x).argmax(1)
    free, x_adv = ALL[name](model, x, y), ALL[name](model, x, y, levels=256)
    moved = (x_adv != x).any(1)
    assert torch.equal(x_adv[moved], as_bytes(x_adv)[moved])
    assert fooled(name, model, x_adv, y).sum() >= max(fooled(name, model, free, y).sum() - 2, 1)
    if name in BUDGETED:
        assert (x_adv - x).norm(2 if name == "mim" else math.inf, dim=1).max() <= 0.1 + 1e-6
    else:
        assert torch.equal(fooled(name, model, x_adv, y), moved)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_a_radius_of_eight_levels_reaches_all_eight(dtype):
    model, x = (
        nn.Linear(256, 2).to(dtype),
        (torch.arange(256.0, dtype=torch.float64)[None] / 255).to(dtype),
    )
    x_adv = attacks.fgsm(model, x, eps=8 / 255, levels=256)
    assert ((x_adv.double() - x)[0, 8:-8] * 255).round().abs().unique().tolist() == [8]


def test_a_small_l2_budget_goes_to_the_steepest_features():
    model, x = nn.Linear(400, 2, bias=False), torch.full((1, 400), 128 / 255)
    model.weight.data = torch.stack([torch.zeros(400), torch.linspace(1, 2, 400)])
    x_adv = attacks.fgsm(model, x, torch.tensor([0]), eps=3.1 / 255, norm="l2", levels=256)
    assert ((x_adv - x)[0] * 255).round().tolist() == [0] * 391 + [1] * 9


def test_the_grid_spans_each_channels_bounds_and_spares_masked_features():
    model, x = RowwiseNet(), torch.rand(8, 2, 6) * torch.tensor([[1.0], [4.0]])
    mask = torch.arange(6) > 0
    x_adv = attacks.pgd(model, x, eps=0.6, bounds=(0, [1, 4]), levels=5, mask=mask)
    assert torch.equal(x_adv[..., 0], x[..., 0]) and (x_adv - x).abs().max() <= 0.6
    assert not (x_adv[:, 0, 1:] * 4).frac().any() and not x_adv[:, 1, 1:].frac().any()


@each_norm
def test_evaluation_is_exact_with_a_budget_for_each_feature_and_a_mask(norm):
    model, x, y = linear(3)
    scale, mask = torch.rand(30) * 3, torch.rand(12, 30) < 0.7
    normals = (model.weight - model.weight[y, None]) * (scale * mask)[:, None]
    gaps = model(x).gather(1, y[:, None]) - model(x)
    exact = (gaps / normals.norm(ORDERS[norm][1], dim=2)).nan_to_num(math.inf).amin(1)
    eps = float(exact.quantile(0.5))
    report = evaluate(
        model, (x, y), eps=eps, norm=norm, scale=scale, mask=mask, batch_size=5, keep_examples=True
    )
    shifts = (report.adversarial.double() - x) / scale
    assert report.is_robust() == (exact > eps).tolist() and report.warnings == []
    assert shifts.norm(ORDERS[norm][0], dim=1).max() <= eps and not shifts[~mask].any()


def test_evaluation_on_the_grid_gets_only_whole_levels():
    model, x, _ = linear(3)
    x = as_bytes(x)
    y = model(x).argmax(1)
    exact = boundaries(model, x, y, 1).amin(1) * 255
    report = evaluate(model, (x, y), eps=[0.9 / 255, 1.9 / 255], levels=256, keep_examples=True)
    assert (
        report.curve[0.9 / 255] == 1
        and report.is_robust() == (exact > 1).tolist() != (exact > 1.9).tolist()
    )
    assert torch.equal(report.adversarial, as_bytes(report.adversarial))


@pytest.mark.parametrize(
    "kind", [rk.training.PGD, rk.training.FastStep, rk.training.Scatter, rk.training.Distributional]
)
def test_training_attacks_keep_to_the_threat_model(kind):
    model, x = RowwiseNet(), torch.rand(12, 12)
    y, scale, mask = model(x).argmax(1), torch.linspace(0.1, 2, 12), torch.arange(12) != 5
    change = (kind((0.09, 0.1), scale=scale, mask=mask)(model, x, y) - x).abs()
    assert not change[:, 5].any() and ((change / scale).amax(0)[mask] - 0.08).abs().max() < 0.0201
    x_adv = kind(0.1, levels=256).scaled(1e-3)(model, x, y)
    assert torch.equal(x_adv, as_bytes(x))


@pytest.mark.parametrize(
    ("shape", "eps"),
    [
        ((3, 3, 4, 4), torch.full((3, 1, 1), 0.1)),
        ((4, 4), torch.full((4,), 0.1)),
        ((4, 4), [0.1, 0.3, 0.2, 0.4]),
        ((9, 4), torch.tensor([0.1, 0.2, 0.3, 0.4]).numpy()),
        ((9, 4), torch.full((1, 4), 0.1)),
    ],
)
def test_an_eps_shaped_like_a_sample_is_refused(shape, eps):
    x, model = torch.rand(shape), lambda x: x.flatten(1)
    with pytest.raises(ValueError, match="pass it as scale="):
        attacks.pgd(model, x, eps=eps)
    with pytest.raises(ValueError, match="pass it as scale="):
        evaluate(model, (x, model(x).argmax(1)), eps=eps)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"scale": -1.0}, "scale must be finite"),
        ({"scale": torch.ones(5)}, "scale of shape"),
        ({"levels": 1}, "levels must be"),
        ({"levels": 256, "bounds": None}, "must be finite"),
        ({"levels": 2}, "Round x to the grid"),
    ],
)
def test_a_wrong_threat_is_named(keywords, cause):
    with pytest.raises(ValueError, match=f"^pgd: .*{cause}"):
        attacks.pgd(RowwiseNet(), torch.rand(4, 12), eps=0.1, **keywords)


def test_an_unknown_keyword_is_refused():
    with pytest.raises(TypeError, match=r"deepfool.*'eps'"):
        attacks.deepfool(RowwiseNet(), torch.rand(4, 12), eps=0.1)
