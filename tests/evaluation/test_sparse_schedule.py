"""`rk.evaluate` in L1 and L0."""

import math

import pytest
import torch
from torch import nn

import robustkernels as rk
from robustkernels.evaluation import sparse_schedule
from tests.attacks.linear import SHAPE, exact_distance, length, linear_case

each_norm = pytest.mark.parametrize("norm", ["l1", "l0", "l0-pixels"])
MASK = torch.rand(SHAPE, generator=torch.Generator().manual_seed(1)) < 0.7


def evaluate(model, x, y, **keywords):
    return rk.evaluate(model, (x, y), progress=False, **keywords)


def is_fooled(report):
    return torch.tensor([stage is not None for stage in report.samples.stage])


def middle_radius(exact, norm):
    return float(exact.median()) * (1.001 if norm == "l1" else 1)


@pytest.fixture
def short(monkeypatch):
    """Without the long runs, which cannot find more on a linear model."""
    monkeypatch.setattr(sparse_schedule, "_RESTARTS", sparse_schedule._RESTARTS[:1])
    monkeypatch.setattr(sparse_schedule, "_LEGS", (0, 10))
    monkeypatch.setattr(sparse_schedule, "_SIGMA_ZERO_STEPS", 10)


@each_norm
def test_exact_on_a_linear_model(norm):
    model, x, y = linear_case(classes=7)
    exact = exact_distance(model, x, y, norm, MASK)
    eps = middle_radius(exact, norm)
    report = evaluate(model, x, y, eps=eps, norm=norm.upper(), mask=MASK, keep_examples=True)
    assert torch.equal(is_fooled(report), exact <= eps)
    assert report.settings["norm"] == norm and not report.warnings
    shifts = report.adversarial - x
    assert length(shifts, norm).max() <= eps and not (shifts * ~MASK).any()


@each_norm
def test_exact_without_a_gradient(norm, short, monkeypatch):
    monkeypatch.setattr("robustkernels.evaluation.pool.escalated_stages", lambda *_: ())
    model, x, y = linear_case(classes=30)
    scale = torch.tensor([0.5, 1.0, 2.0]).view(3, 1, 1)
    exact = exact_distance(model, x, y, norm, MASK, scale)
    eps = middle_radius(exact, norm)
    report = evaluate(lambda x: model(x).detach(), x, y, eps=eps, norm=norm, mask=MASK, scale=scale)
    assert torch.equal(is_fooled(report), exact <= eps)


@each_norm
@pytest.mark.parametrize("has_gradient", [True, False])
def test_targeted(norm, has_gradient, short, monkeypatch):
    monkeypatch.setattr("robustkernels.evaluation.pool.escalated_stages", lambda *_: ())
    model, x, y = linear_case(classes=2)
    exact = exact_distance(model, x, y, norm)
    eps, seen = middle_radius(exact, norm), model if has_gradient else lambda x: model(x).detach()
    report = evaluate(seen, x, y, eps=eps, norm=norm, target=1 - y)
    assert torch.equal(is_fooled(report), exact <= eps)


@each_norm
def test_smallest_perturbations_of_a_linear_model(norm, short):
    model, x, y = linear_case(count=12)
    found = torch.tensor(evaluate(model, x, y, eps="minimal", norm=norm).samples.distance)
    ratios = found / exact_distance(model, x, y, norm)
    assert ratios.min() >= 1 - 1e-5 and ratios.max() <= 1.01


@each_norm
def test_a_curve_on_the_grid_does_not_depend_on_the_batches(norm, short):
    model, x, y = linear_case(count=12)
    exact = exact_distance(model, x, y, norm)
    for batch_size in (5, 12):
        report = evaluate(model, x, y, eps=[0, 1, 3], norm=norm, levels=256, batch_size=batch_size)
        expected = {eps: float((exact > eps).double().mean()) for eps in (0, 1, 3)}
        assert report.curve == pytest.approx(expected)


class DeadZone(nn.Module):
    """Three features can fool it, but have no gradient until they have moved. The rest mislead."""

    def forward(self, x):
        lead = 2 * (x[:, 50:53] - 0.4).relu().sum(1) + 0.01 * x[:, :50].sum(1) - 3
        return torch.stack([-lead, lead], 1)


@pytest.mark.parametrize("norm", ["l1", "l0"])
def test_finds_features_that_have_no_gradient_near_the_data(norm):
    x, y = 0.1 * torch.rand(8, 60), torch.zeros(8, dtype=torch.long)
    assert torch.equal(DeadZone()(rk.attacks.bim(DeadZone(), x, y, eps=3, norm=norm)).argmax(1), y)
    report = evaluate(DeadZone(), x, y, eps=3, norm=norm)
    assert report.robust_accuracy == 0 and "square" not in report.samples.stage


@pytest.mark.parametrize("norm", ["l1", "l0"])
def test_finds_them_in_a_random_model_too(norm):
    x, y = 0.1 * torch.rand(8, 60), torch.zeros(8, dtype=torch.long)
    report = evaluate(lambda x: DeadZone()(x + 0.01 * torch.randn_like(x)), x, y, eps=3, norm=norm)
    assert report.clean_accuracy == 1 and report.robust_accuracy < 0.01


def test_l1_without_bounds(short):
    model, x, y = linear_case()
    logits, weight = model(x), model[1].weight
    distances = (logits.gather(1, y[:, None]) - logits) / (weight - weight[y, None]).abs().amax(2)
    exact = distances.nan_to_num(math.inf).amin(1)
    report = evaluate(model, x, y, eps=middle_radius(exact, "l1"), norm="l1", bounds=None)
    assert torch.equal(is_fooled(report), exact <= report.eps) and not report.warnings


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"protocol": "autoattack"}, "autoattack runs only in linf and l2, not in l1"),
        ({"attacks": ["apgd", "fab"]}, "fab runs only in linf and l2"),
        ({"attacks": ["sigma_zero"]}, "sigma_zero runs only in l0 and l0-pixels"),
    ],
)
def test_attacks_that_lack_the_norm_are_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        evaluate(*linear_case(count=2), eps=1, norm="L1", **keywords)
