"""Each check, on a model built to trip it."""

import math

import pytest
import torch
from torch import nn

from tests.evaluation.kit import Apply, evaluate


def signs(report):
    return {warning.split(":")[0] for warning in report.warnings}


def behind(function, digits, device="cpu", **keywords):
    model, x, y = digits
    return evaluate(nn.Sequential(Apply(function), model).to(device), (x[:30], y[:30]), **keywords)


def with_gradient(value, slope, x):
    """`value`, whose derivative by `x` is taken to be `slope`."""
    return value.detach() + (x - x.detach()) * slope.detach()


@pytest.mark.parametrize("eps", [0.0, 0.02, 0.1, 1.0])
def test_a_sound_model_trips_nothing(device, digits, eps):
    assert behind(lambda x: x, digits, device, eps=eps).warnings == []


def test_rounding_leaves_zero_gradients_and_square_takes_over(device, digits):
    report = behind(lambda x: (x * 256).round() / 256, digits, device)
    expected = {"Zero gradients", "Black-box beats white-box", "Accuracy at an unbounded eps"}
    assert expected - {"Accuracy at an unbounded eps"} <= signs(report) <= expected
    assert report.robust_accuracy <= behind(lambda x: x, digits).robust_accuracy + 2 / 30


def test_an_output_without_a_gradient_is_still_attacked(digits):
    report = behind(torch.Tensor.detach, digits)
    assert "only Square ran" in report.warnings[0]
    assert report.robust_accuracy < report.clean_accuracy - 0.2


def test_non_finite_gradients(device, digits):
    report = behind(lambda x: x.sqrt().square(), digits, device)
    assert "Non-finite gradients" in signs(report)


def test_nan_logits_count_as_wrong(digits):
    model, x, y = digits
    x[0], y[0] = 1, 0
    report = evaluate(
        lambda rows: model(rows) + 0 / (rows.flatten(1).mean(1, keepdim=True) < 1), (x[:8], y[:8])
    )
    assert "Non-finite logits" in signs(report) and report.samples.stage[0] == "clean"


def test_a_randomised_model_is_named_and_repeatable(device, digits):
    first, second = (behind(lambda x: x + 0.05 * torch.randn_like(x), digits, device) for _ in "ab")
    assert "Randomised model" in signs(first) and first.samples == second.samples


def test_one_step_beats_many_if_the_gradient_is_right_only_at_the_data(device, digits):
    def lying(x):
        is_clean = ((x * 16).frac() == 0).flatten(1).all(1).view(-1, 1, 1, 1)
        return with_gradient(x, torch.where(is_clean, 1.0, -1.0), x)

    report = behind(lying, digits, device)
    assert "One step beats many" in signs(report) and "Zero gradients" not in signs(report)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("bounds", [(0, 1), None])
def test_accuracy_at_an_unbounded_eps(device, digits, norm, bounds):
    def unbeatable(x):
        lead = 1 + x.square().sum(1)
        return torch.stack([lead, 0 * lead], 1)

    settings = {"eps": 0.001, "norm": norm, "bounds": bounds}
    data = torch.rand(5, 8, device=device), torch.zeros(5, dtype=torch.long)
    assert signs(evaluate(unbeatable, data, **settings)) == {"Accuracy at an unbounded eps"}
    assert behind(lambda x: x, digits, device, **settings).warnings == []


def test_a_class_that_is_ruled_out_trips_nothing(digits):
    model, x, y = digits
    ruled_out = torch.tensor([0.0] * 9 + [-math.inf])
    report = evaluate(lambda rows: model(rows) + ruled_out, (x, y))
    assert report.warnings == [] and 0.2 < report.robust_accuracy < 0.8
