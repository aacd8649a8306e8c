"""Random models, surrogates and masked gradients."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import robustkernels as rk
from tests.attacks.test_optimum import ORDERS, boundaries, linear
from tests.evaluation.kit import EPS, Apply, evaluate


def noisy(net, kind, deviation):
    """The input gets Gaussian noise, always or with a chance, which this also returns."""
    own, calls = np.random.default_rng(0), iter(range(10**9))

    def noise(x):
        return deviation * torch.randn_like(x)

    return {
        "each sample": (lambda x: net(x + noise(x)), 1),
        "once a call": (lambda x: net(x + noise(x[:1])), 1),
        "own generator": (
            lambda x: net(x + deviation * torch.tensor(own.normal(size=x.shape)).float()),
            1,
        ),
        "sometimes": (lambda x: net(x + noise(x) * (random.random() < 0.05)), 0.05),
        "seldom": (
            lambda x: net(x + noise(x) if next(calls) % 40 == 39 else x),
            1 / 40,
        ),
    }[kind]


@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize("kind", ["each sample", "once a call", "own generator", "sometimes"])
def test_a_noisy_linear_model_gets_its_closed_form(kind, norm):
    net, x, y = linear(2)
    normal, distance = net.weight.diff(dim=0)[0], boundaries(net, x, y, ORDERS[norm][1]).amin(1)
    (model, chance), eps = noisy(net, kind, 0.03), float(distance.quantile(0.5))

    def expected(eps):
        lead = (distance - eps) * normal.norm(ORDERS[norm][1])
        is_right = torch.special.ndtr(lead / (0.03 * normal.norm()))
        return float((chance * is_right + (1 - chance) * (lead > 0)).mean())

    report = evaluate(model, (x, y), eps=[0, eps], norm=norm)
    assert report.clean_accuracy == report.curve[0] == pytest.approx(expected(0), abs=0.04)
    assert report.robust_accuracy == pytest.approx(expected(eps), abs=0.04)
    assert report.stages[-1].accuracy == pytest.approx(report.clean_accuracy)
    assert [warning.split(":")[0] for warning in report.warnings] == ["Randomised model"]


def test_a_model_that_is_seldom_random_is_noticed():
    net, x, y = linear(2)
    report = evaluate(noisy(net, "seldom", 1.0)[0], (x, y), eps=1e-4)
    assert report.robust_accuracy == pytest.approx(1 - 0.5 / 40, abs=0.01)


def test_a_draw_that_is_not_used_makes_no_random_model():
    net, x, y = linear(2)
    report = evaluate(lambda x: net(x) + 0 * torch.rand(1), (x, y), eps=1e-4)
    assert report.samples.expected_accuracy is None and report.warnings == []


@pytest.mark.parametrize("keywords", [{"attacks": ["pgd"]}, {"protocol": "autoattack"}])
def test_other_attacks_average_over_draws_too(keywords, tmp_path):
    net, x, y = linear(2)
    model, run = noisy(net, "each sample", 0.03)[0], dict(eps=0.005, resume=tmp_path / "run")
    report = evaluate(model, (x, y), **run, **keywords)
    assert report.robust_accuracy == pytest.approx(
        evaluate(model, (x, y), eps=0.005).robust_accuracy, abs=0.01
    )
    assert report.protocol in ("pgd", "AutoAttack (rand)")
    report.save(tmp_path / "report.json")
    assert rk.evaluation.Report.load(tmp_path / "report.json") == report
    assert evaluate(model, (x, y), **run, **keywords).stages == report.stages


def test_the_interval_covers_draws_that_a_batch_shares():
    x, y = torch.rand(200, 2), torch.zeros(200, dtype=torch.long)
    shared, apart = (
        evaluate(lambda x, n=n: 0 * x + torch.randn(min(n, len(x)), 2), (x, y), eps=0)
        for n in (1, 200)
    )
    assert shared.draw_variance == pytest.approx(0.25 / 512, rel=0.1)
    assert np.diff(shared.interval()) > 1.1 * np.diff(apart.interval())


def four_bits(x):
    return (x * 15).round() / 15


def four_bits_outside_torch(x):
    return torch.from_numpy(np.round(x.detach().numpy() * 15) / 15)


def test_every_cure_for_rounding_reaches_the_same_figure(digits):
    model, x, y = digits
    data, hidden = (x[:30], y[:30]), nn.Sequential(Apply(four_bits_outside_torch), model)
    cured = evaluate(nn.Sequential(rk.nn.StraightThrough(four_bits_outside_torch), model), data)
    lent = evaluate(hidden, data, surrogate=model, keep_examples=True)
    by_itself = evaluate(nn.Sequential(Apply(four_bits), model), data)
    assert cured.is_robust() == lent.is_robust() == by_itself.is_robust()
    assert (hidden(lent.adversarial).argmax(1) == data[1]).tolist() == lent.is_robust()
    assert (
        cured.warnings == lent.warnings == [] and cured.robust_accuracy < cured.clean_accuracy - 0.2
    )
    assert all("StraightThrough" in text and "surrogate=" in text for text in by_itself.warnings)
    assert by_itself.samples.stage.count("straight-through") > 0


@pytest.mark.parametrize("attack", ["pgd", rk.attacks.pgd, rk.attacks.deepfool])
def test_a_surrogate_steers_and_the_model_judges(attack):
    model, x, y = linear(2)
    exact = boundaries(model, x, y, 1).amin(1)
    eps = float(exact.quantile(0.5))
    right, wrong = (
        evaluate(lambda x: model(x.detach()), (x, y), eps=eps, attacks=[attack], surrogate=other)
        for other in (model, lambda x: -model(x))
    )
    assert right.is_robust() == (exact > eps).tolist() and wrong.robust_accuracy > 0.9
    with pytest.raises(ValueError, match=r"surrogate.*has 3 for 2"):
        evaluate(model, (x, y), eps=eps, surrogate=nn.Linear(30, 3))


class Winners(nn.Module):
    def forward(self, z):
        return z * (z >= z.kthvalue(int(0.7 * z.shape[1]), 1, keepdim=True).values)


def test_jumps_bring_stronger_attacks_and_a_sound_model_none(digits):
    sound, x, y = digits
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 48), Winners(), nn.Linear(48, 10))
    rk.fit(model, rk.data.load_digits().train, epochs=8, lr=1e-2, validation=None, progress=False)
    ours, standard = (
        evaluate(model, (x, y), eps=0.06, protocol=p) for p in ("schedule", "autoattack")
    )
    assert ours.robust_accuracy <= standard.robust_accuracy
    assert "full square" in [stage.name for stage in ours.stages]
    assert evaluate(sound, (x, y), eps=EPS).stages[-1].name == "square"


@pytest.mark.parametrize(
    "step",
    [
        lambda x: (255 * x).round() / 255,
        lambda x: (255 * x) // 1 / 255,
        lambda x: 2 * x.detach() - x,
    ],
    ids=["rounded", "divided", "reversed"],
)
def test_a_little_noise_does_not_hide_masking(step):
    net, x, y = linear(3)
    eps = float(boundaries(net, x, y, 1).amin(1).max()) + 0.03
    report = evaluate(lambda x: net(step(x)) + 1e-3 * torch.randn(len(x), 3), (x, y), eps=eps)
    assert report.robust_accuracy == 0 and len(report.warnings) > 1


def test_a_random_model_is_aimed_at_its_nearest_classes():
    net, x, _ = linear(100)
    net.weight[20:] *= 20
    net.bias[20:] = -0.5 * net.weight[20:].sum(1) - 3
    y = net(x).argmax(1)
    exact = boundaries(net, x, y, 1).amin(1)
    eps = float(exact.quantile(0.5))
    report = evaluate(lambda x: net(x + 1e-6 * torch.randn_like(x)), (x, y), eps=eps)
    assert report.is_robust() == (exact > eps).tolist()
    with pytest.raises(ValueError, match="no boundary for fab"):
        evaluate(noisy(net, "each sample", 0.1)[0], (x, y), attacks=["fab"])


@pytest.mark.parametrize("kind", ["own generator", "numpy"])
def test_a_setting_that_torch_cannot_see_is_not_resumed(kind, tmp_path):
    net, x, y = linear(2)

    def run(size):
        own = np.random.default_rng(0)
        models = {
            "own generator": lambda x: net(x + torch.tensor(own.normal(0, size, x.shape)).float()),
            "numpy": lambda x: net(x).detach().numpy().clip(-1 / size, 1 / size),
        }
        return evaluate(models[kind], (x, y), eps=0, resume=tmp_path)

    assert run(0.01).stages == run(0.01).stages
    with pytest.raises(ValueError, match="differs in its source"):
        run(0.02)


def test_a_surrogate_must_have_the_same_classes():
    (net, x, y), other = linear(2), linear(2)[0]
    net.class_names, other.class_names = ["ant", "bee"], ["Bee", "ant"]
    for surrogate, cause in [
        (other, "same order"),
        (nn.Linear(2, 2), "fails"),
    ]:
        with pytest.raises(ValueError, match=f"the surrogate.*{cause}"):
            evaluate(net, (x, y), surrogate=surrogate)
