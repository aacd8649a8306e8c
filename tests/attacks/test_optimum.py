"""Attacks on models whose answer is known."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.attacks.kit import Options, RowwiseNet, Spy, attacks, batch_for

ORDERS = {"linf": (math.inf, 1), "l2": (2, 2)}  # The norm, and its dual.


def linear(classes, device="cpu"):
    """Drawn on the CPU, so that every device gets the same numbers."""
    model = nn.Linear(30, classes).requires_grad_(False)
    model.bias.copy_(-0.5 * model.weight.sum(1))
    model, x = model.to(device), (0.5 + 0.03 * torch.randn(12, 30)).to(device)
    return model, x, model(x).argmax(1)


def boundaries(model, x, y, dual):
    """The distance to the boundary with each class."""
    normals, logits = model.weight - model.weight[y, None], model(x)
    gaps = logits.gather(1, y[:, None]) - logits
    return (gaps / normals.norm(p=dual, dim=2)).nan_to_num(math.inf)


@pytest.mark.parametrize("name", ["fgsm", "bim", "pgd", "mim"])
@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("loss", ["ce", "margin", "dlr", functional.cross_entropy])
def test_gradient_attacks_reach_the_worst_point_of_each_ball(device, name, norm, targeted, loss):
    model, x, y = linear(2, device)
    eps = torch.linspace(0, 0.2, len(x), device=device)
    normal = model.weight[1 - y] - model.weight[y]
    unit = normal.sign() if norm == "linf" else functional.normalize(normal)
    steps = {"steps": 60, "generator": torch.Generator().manual_seed(0)} if name == "pgd" else {}
    x_adv = getattr(attacks, name)(
        model,
        x,
        1 - y if targeted else y,
        eps=eps,
        norm=norm,
        loss=loss,
        targeted=targeted,
        **steps,
    )
    torch.testing.assert_close(x_adv, x + eps[:, None] * unit, atol=1e-5, rtol=0)


@pytest.mark.parametrize("decay", [0.0, 0.7])
def test_bim_and_mim_follow_their_textbook_form(decay):
    model = RowwiseNet().double()
    x, y = batch_for(model, 6, 12)
    expected, momentum = x, 0
    for _ in range(6):
        leaf = expected.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(functional.cross_entropy(model(leaf), y), leaf)
        momentum = decay * momentum + gradient / gradient.abs().mean(1, keepdim=True)
        expected = (expected + 0.03 * momentum.sign()).clamp(x - 0.1, x + 0.1).clamp(0, 1)
    settings = {"eps": 0.1, "steps": 6, "step_size": 0.03}
    x_adv = (
        attacks.mim(model, x, y, decay=decay, **settings)
        if decay
        else attacks.bim(model, x, y, **settings)
    )
    torch.testing.assert_close(x_adv, expected)


def test_kl_follows_its_textbook_form_and_leaves_the_flat_start():
    model = RowwiseNet().double()
    x, y = batch_for(model, 6, 12)
    clean = model(x).detach().softmax(1)

    def divergence(logits, _):
        return functional.kl_div(logits.log_softmax(1), clean, reduction="none").sum(1)

    def run(loss):
        return attacks.pgd(
            model, x, y, eps=0.1, loss=loss, generator=torch.Generator().manual_seed(0)
        )

    torch.testing.assert_close(run("kl"), run(divergence))
    saturated = attacks.bim(lambda x: 1000 * model(x), x, y, eps=0.1, loss="kl")
    assert ((saturated - x).abs().amax(1) > 0.09).all()


@pytest.mark.parametrize("norm", ORDERS)
def test_random_starts_fill_the_ball(norm):
    mask = torch.tensor([True, False, True]).expand(20_000, 3)
    x, y = torch.zeros(20_000, 3), torch.zeros(20_000, dtype=torch.long)
    noise = attacks.pgd(nn.Identity(), x, y, eps=1, norm=norm, steps=0, mask=mask, bounds=None)
    radii = noise.norm(p=ORDERS[norm][0], dim=1)
    assert radii.max() <= 1 and not noise[:, 1].any()
    assert (radii < 0.5).float().mean() == pytest.approx(0.25, abs=0.01)


def test_restarts_keep_a_success_or_else_the_highest_loss():
    model = RowwiseNet()
    x, y = batch_for(model, 64, 12)

    def run(restarts):
        settings = {"eps": 0.1, "steps": 0, "generator": torch.Generator().manual_seed(0)}
        logits = model(attacks.pgd(model, x, y, restarts=restarts, loss="margin", **settings))
        return logits.scatter(1, y[:, None], -math.inf).amax(1) - logits[range(64), y]

    once, often = run(1), run(8)
    assert (often >= once).all() and (often > 0).sum() > (once > 0).sum() > 0
    assert torch.equal(often[once > 0], once[once > 0])


def test_stopping_saves_passes_and_loses_no_success():
    model = RowwiseNet()
    x, y = batch_for(model, 64, 12)
    full, early = Spy(model), Spy(model)
    hits = (
        model(attacks.bim(full, x, y, eps=0.05, steps=50, options=Options(fast=False))).argmax(1)
        != y
    )
    stopped = attacks.bim(early, x, y, eps=0.05, steps=50, stop_on_success=True)
    assert full.sizes == [64] * 50
    assert 0 < hits.sum() < 48 and (model(stopped).argmax(1) != y)[hits].all()
    assert sum(early.sizes) < sum(full.sizes) / 4


@pytest.mark.parametrize("cause", ["nothing", "momentum", "noise", "a rare coin"])
def test_a_repeat_ends_a_sample_only_if_it_proves_a_cycle(cause):
    model, x, y = linear(2)
    noise = {"noise": lambda: 1e-6 * torch.randn(2), "a rare coin": lambda: torch.rand(1) < 1e-6}
    spy = Spy(lambda x: model(x) + 9 * torch.eye(2)[0] + noise.get(cause, int)())
    attack = attacks.mim if cause == "momentum" else attacks.bim
    attack(spy, x, torch.zeros_like(y), eps=0.1, steps=40, stop_on_success=True)
    steps = spy.sizes.count(len(x))
    assert steps < 10 if cause == "nothing" else steps > 40


@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize("classes", [2, 10, 40])
def test_deepfool_finds_the_nearest_boundary(device, norm, classes):
    model, x, y = linear(classes, device)
    order, dual = ORDERS[norm]
    found = (attacks.deepfool(model, x, y, norm=norm, candidates=None) - x).norm(p=order, dim=1)
    expected = 1.02 * (boundaries(model, x, y, dual).amin(1) + 1e-4)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


def test_deepfool_gets_past_bounds_that_block_most_of_its_step():
    def model(x):
        return torch.stack([0.5 + 0 * x[:, 0], 100 * (x[:, 0] - 1) + x[:, 1]], dim=1)

    assert model(attacks.deepfool(model, torch.tensor([[1.0, 0.0]]))).argmax() == 1


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("confidence", [0.0, 0.05])
def test_carlini_wagner_finds_the_nearest_boundary(device, targeted, confidence):
    model, x, y = linear(2, device)
    settings = {"steps": 200, "lr": 0.003, "confidence": confidence, "targeted": targeted}
    found = (attacks.carlini_wagner(model, x, 1 - y if targeted else y, **settings) - x).norm(dim=1)
    least = boundaries(model, x, y, 2).amin(1) + confidence / model.weight.diff(dim=0).norm()
    assert (found >= least).all() and (found <= 1.02 * least + 1e-3).all()


@pytest.mark.parametrize("rule", ["elastic_net", "l1"])
def test_ead_finds_the_sparse_optimum(device, rule):
    """One feature is twice as steep as any other, so the least L1 change moves it alone."""
    slopes = torch.cat([torch.tensor([2.0]), torch.rand(19)]).to(device)

    def model(x):
        score = (x - 0.5) @ slopes
        return torch.stack([torch.full_like(score, 0.4), score], dim=1)

    x = torch.full((1, 20), 0.5, device=device)
    change = attacks.ead(model, x, steps=300, rule=rule) - x
    assert change[0] @ slopes > 0.4
    if rule == "l1":
        assert change[0, 0] < 0.205 and not change[0, 1:].any()
    else:  # By this rule, an iterate that moves a second feature may be better still.
        assert change.square().sum() + 0.01 * change.abs().sum() < 0.205**2 + 0.01 * 0.205


@pytest.mark.parametrize("attack", [attacks.carlini_wagner, attacks.ead])
def test_one_round_uses_c_as_given(attack):
    model, x, y = linear(2)
    c = torch.tensor([1e-6, 100.0]).repeat(6)
    x_adv = attack(model, x, y, c=c, steps=50, search_steps=1, confidence=0.01)
    assert (x_adv != x).any(1).tolist() == [False, True] * 6


def test_without_abort_early_every_step_of_every_round_runs():
    model, x, y = linear(2)
    full, early = Spy(model), Spy(model)
    attacks.carlini_wagner(full, x, y, steps=100, search_steps=4, abort_early=False)
    attacks.carlini_wagner(early, x, y, steps=100, search_steps=4)
    assert full.sizes.count(12) >= 400
    assert sum(early.sizes) < 0.7 * sum(full.sizes) and len(set(early.sizes)) > 2


@pytest.mark.parametrize("theta", [0.25, -0.25])
def test_jsma_moves_the_fewest_pairs_within_its_budget(device, theta):
    slopes = torch.arange(-10.0, 10.0, device=device) + 0.5

    def model(x):
        score = (x - 0.5) @ slopes
        return torch.stack([torch.full_like(score, 6.0), score], dim=1)

    x, target = torch.full((1, 20), 0.5, device=device), torch.tensor([1], device=device)
    expected = x + theta * (slopes * theta > 6 / 4)
    assert torch.equal(attacks.jsma(model, x, target, theta=theta, gamma=0.2), expected)
    assert torch.equal(attacks.jsma(model, x, target, theta=theta, gamma=0.19), x)
    one_pair = attacks.jsma(model, x, target, theta=theta, gamma=0.19, keep_failures=True)
    assert torch.equal(one_pair, x + theta * (slopes * theta > 2))


def test_a_round_outlasts_an_overshoot():
    """Adam's first steps land far beyond these boundaries, and the way back is slow."""
    model = nn.Linear(2000, 2).requires_grad_(False)
    x = 0.3 + 0.4 * torch.rand(1, 2000)
    model.bias += torch.tensor([0.003, 0.0]) - model(x)[0]
    early, full = (
        (attacks.carlini_wagner(model, x, steps=100, search_steps=5, abort_early=flag) - x).norm()
        for flag in (True, False)
    )
    assert 0 < early <= 1.1 * full
