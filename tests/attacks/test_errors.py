import math

import pytest
import torch

from tests.attacks.kit import ALL, Options, RowwiseNet, attacks, each_attack

X, Y = torch.linspace(0, 1, 36).view(3, 12), torch.arange(3)


@each_attack
@pytest.mark.parametrize(
    "wrong, error, message",
    [
        ({"x": X * 4 - 2}, ValueError, "normalised.*rk.models.Normalize"),
        ({"bounds": ([0] * 12, [1] * 11 + [0.5])}, ValueError, "leaves the bounds"),
        ({"x": X.where(X > 0, math.nan)}, ValueError, "NaN"),
        ({"x": (X * 255).byte()}, TypeError, "floating-point"),
        ({"y": torch.eye(4)[:3]}, TypeError, "soft"),
        ({"y": Y[:2]}, ValueError, "one class index per sample"),
        ({"bounds": (1, 0)}, ValueError, "lower <= upper"),
        ({"bounds": ([0, 0], 1)}, ValueError, "per channel"),
        ({"mask": torch.ones(5)}, ValueError, "mask"),
        ({"model": lambda x: (x, x)}, TypeError, "returned a tuple"),
        ({"model": lambda x: x[:, :1]}, ValueError, "one logit"),
        ({"model": lambda x: x[:, :2]}, ValueError, "has 2 classes"),
        ({"model": lambda x: x.detach()}, ValueError, "no gradient"),
        (
            {"model": lambda x: x.detach() * torch.ones(12, requires_grad=True)},
            ValueError,
            "no gradient",
        ),
        ({"options": Options(replay=True)}, ValueError, "CUDA"),
    ],
)
def test_every_attack_names_the_cause(name, wrong, error, message):
    arguments = {"model": RowwiseNet(), "x": X, "y": Y} | wrong
    if message == "no gradient":
        if name == "square":
            pytest.skip("it takes no gradient")
        arguments["y"] = torch.full((3,), 11)  # Still correct, so that there is something to do.
    model, x, y = (arguments.pop(key) for key in ("model", "x", "y"))
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        ALL[name](model, x, y, **arguments)


@pytest.mark.parametrize(
    "name, wrong, message",
    [
        ("pgd", {"eps": 8}, "did you mean 8/255"),
        ("pgd", {"eps": -0.1}, "eps must be finite"),
        ("pgd", {"eps": [0.1, 0.2]}, "one per sample"),
        ("pgd", {"eps": 0.1, "step_size": math.nan}, "step_size"),
        ("pgd", {"eps": 0.1, "norm": "l3"}, "norm must be"),
        ("pgd", {"eps": 0.1, "loss": "hinge"}, "loss must be"),
        ("pgd", {"eps": 0.1, "loss": lambda logits, y: logits}, "one value per sample"),
        ("pgd", {"eps": 0.1, "restarts": 0}, "restarts"),
        ("pgd", {"eps": 0.1, "targeted": True}, "needs target classes"),
        ("bim", {"eps": 0.1, "loss": "kl", "targeted": True, "y": Y}, "has no target"),
        ("bim", {"eps": 0.1, "steps": 2.5}, "steps"),
        ("mim", {"eps": 0.1, "decay": -1}, "decay"),
        ("deepfool", {"shortlist": 0}, "shortlist"),
        ("carlini_wagner", {"lr": 0}, "lr"),
        ("carlini_wagner", {"c": -1}, "c must be"),
        ("ead", {"rule": "l0"}, "rule"),
        ("jsma", {"target": Y, "gamma": 10}, "gamma"),
        ("jsma", {"target": Y, "theta": 0}, "theta"),
    ],
)
def test_wrong_settings_are_named(name, wrong, message):
    with pytest.raises(ValueError, match=f"^{name}: .*{message}"):
        getattr(attacks, name)(RowwiseNet(), X, **wrong)


def test_wrong_options_are_named():
    with pytest.raises(ValueError, match="precision"):
        Options(precision="bfloat16")
    with pytest.raises(ValueError, match="poll_interval"):
        Options(poll_interval=0)


@each_attack
def test_rounding_dust_is_clipped(name):
    x_adv = ALL[name](RowwiseNet(), X * (1 + 2e-6) - 1e-6, Y)
    assert x_adv.min() >= 0 and x_adv.max() <= 1


def test_an_eps_that_spans_the_bounds_is_allowed():
    corners = attacks.fgsm(torch.nn.Linear(12, 4), X, Y, eps=1)
    assert set(corners.unique().tolist()) == {0, 1}
