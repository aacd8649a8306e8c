"""`attacks=`: ours by name, and anyone's function, which is never trusted."""

from functools import partial

import pytest
import torch
from torch import nn

import robustkernels as rk
from robustkernels.cli import main
from tests.attacks.test_optimum import boundaries, linear
from tests.evaluation.kit import Apply, answers, evaluate


def one_step(model, x, y, *, eps, **more):
    x.requires_grad_()
    nn.functional.cross_entropy(model.train()(x), y).backward()
    return x + eps * x.grad.sign()


def names(report):
    return [stage.name for stage in report.stages][2:]


@pytest.fixture
def halved():
    """A linear model and its data, with a radius that half of the samples withstand."""
    model, x, y = linear(2)
    exact = boundaries(model, x, y, 1).amin(1)
    return (
        model.requires_grad_(),
        (x, y),
        float(exact.quantile(0.5)),
        (exact > exact.quantile(0.5)).tolist(),
    )


@pytest.mark.parametrize(
    "name",
    [
        "fgsm",
        "bim",
        "pgd",
        "mim",
        "apgd",
        "deepfool",
        one_step,
        partial(rk.attacks.pgd, steps=20),
    ],
)
def test_one_attack_alone_finds_a_linear_models_figure(halved, name):
    model, data, eps, robust = halved
    report = evaluate(model, data, eps=eps, attacks=[name])
    assert report.is_robust() == robust and report.warnings == []
    assert names(report) == [report.protocol] and report.stages[-1].passes >= 12
    assert model.training and model.weight.grad is None


@pytest.mark.parametrize("name", ["fab", "square", "carlini_wagner", "ead", "jsma"])
def test_the_other_attacks_run_by_name(halved, name):
    model, data, *_ = halved
    assert evaluate(model, data, eps=0.3, attacks=[name]).robust_accuracy == 0


def test_attacks_run_in_order_on_what_the_others_left(halved):
    (model, data, eps, robust), sizes = halved, []

    def idle(model, x, y, *, eps, norm, bounds):
        sizes.append((len(x), eps, norm, bounds))
        return x.numpy()

    report = evaluate(model, data, eps=eps, attacks=[idle, "default", "fgsm", idle])
    assert (
        sizes == [(12, eps, "linf", (0, 1)), (6, eps, "linf", (0, 1))]
        and report.is_robust() == robust
    )
    assert names(report)[:2] + names(report)[-2:] == ["idle", "untargeted", "fgsm (2)", "idle (2)"]
    assert report.protocol == f"idle + {rk.evaluation.PROTOCOLS['schedule']} + fgsm + idle"


CHEATS = {
    "leaves the ball": lambda model, x, y, **_: 1 - x,
    "returns NaN": lambda model, x, y, **_: x * torch.nan,
    "moves the clean input": lambda model, x, y, **_: x.mul_(-1).add_(1),
    "changes the labels": lambda model, x, y, **_: (y.fill_(1), x)[1],
    "hooks the model": lambda model, x, y, **_: (model.register_forward_hook(lambda *a: -a[2]), x)[
        1
    ],
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_an_attack_cannot_cheat(halved, cheat):
    model, (x, y), eps, robust = halved
    mask = torch.arange(30) > 0
    report = evaluate(
        model, (x, y), eps=eps, mask=mask, attacks=[CHEATS[cheat]], keep_examples=True
    )
    assert all(found or not truth for found, truth in zip(report.is_robust(), robust, strict=True))
    assert (model(report.adversarial).argmax(1) == y).tolist() == report.is_robust()
    assert (report.adversarial.double() - x).abs().max() <= eps and torch.equal(
        report.adversarial[:, 0], x[:, 0]
    )
    assert ("outside the threat model" in str(report.warnings)) == (cheat in list(CHEATS)[:3])


def test_changed_weights_are_put_back_and_refused(halved):
    model, data, eps, _ = halved
    before = model.weight.clone()

    def tamper(model, x, y, **_):
        next(model.parameters()).data.neg_()
        return x

    with pytest.raises(ValueError, match="tamper changed the model's weights"):
        evaluate(model, data, eps=eps, attacks=[tamper])
    assert torch.equal(model.weight, before)


def test_warnings_go_by_the_kind_of_a_stage(digits):
    model, x, y = digits
    masked = nn.Sequential(Apply(lambda x: (x * 256).round() / 256), model)

    def square(_, x, y, *, eps):
        return rk.attacks.pgd(model, x, y, eps=eps)

    def is_flagged(*attacks):
        report = evaluate(masked, (x, y), attacks=attacks)
        return any(warning.startswith("Black-box") for warning in report.warnings)

    assert not is_flagged("bim", square)
    square.kind = "black-box"
    assert is_flagged("bim", square) and not is_flagged(square, "bim")


def test_a_function_is_seeded_and_resumed_by_value(halved, tmp_path):
    (model, data, eps, _), calls = halved, []

    def noisy(model, x, y, *, eps, share):
        calls.append(len(x))
        return x + share * eps * torch.randn_like(x).sign()

    run = partial(evaluate, model, data, eps=8 * eps, batch_size=5)
    first, count = run(attacks=[partial(noisy, share=1)], resume=tmp_path), len(calls)
    assert answers(run(attacks=[partial(noisy, share=1)], resume=tmp_path)) == answers(first)
    assert len(calls) == count == 3 and 0 < first.robust_accuracy < 1
    assert answers(run(attacks=[partial(noisy, share=1)])) == answers(first)
    with pytest.raises(ValueError, match="attacks"):
        run(attacks=[partial(noisy, share=0.5)], resume=tmp_path)


@pytest.mark.parametrize(
    ("keywords", "error", "cause"),
    [
        ({"attacks": []}, ValueError, "empty"),
        ({"attacks": ["pdg"]}, ValueError, "no attack is named 'pdg'"),
        ({"attacks": [3]}, TypeError, "a name or a function"),
        ({"attacks": [lambda model, x, y: (x, y)]}, ValueError, "returned a tuple"),
        ({"attacks": [lambda model, x, y: x], "scale": 2.0}, TypeError, "takes no scale"),
        ({"attacks": ["pgd"], "protocol": "autoattack"}, ValueError, "leaves out"),
    ],
)
def test_wrong_attacks_are_named(halved, keywords, error, cause):
    with pytest.raises(error, match=cause):
        evaluate(*halved[:2], **keywords)


def test_the_command_takes_names_and_functions(tmp_path):
    rk.models.save_checkpoint(rk.models.SmallCNN((1, 8, 8)), tmp_path / "m.safetensors")
    flags = f"--data digits --limit 30 --eps 0.1 --levels 17 --quiet --output {tmp_path}/r.json"
    attacks = "--attacks tests.evaluation.test_attacks:one_step pgd"
    assert main(f"evaluate {tmp_path}/m.safetensors {flags} {attacks}".split()) == 0
    report = rk.evaluation.Report.load(tmp_path / "r.json")
    assert names(report) == ["one_step", "pgd"] and report.settings["levels"] == 17


def test_an_attack_leaves_no_hook_and_must_take_the_radius_by_its_name(halved):
    model, data, eps, _ = halved

    def hooks(module, x, y):
        model.register_forward_hook(lambda module, x, logits: -logits)
        return x

    assert evaluate(model, data, eps=eps, attacks=[hooks]).robust_accuracy == 1
    with pytest.raises(TypeError, match="names it epsilon"):
        evaluate(model, data, eps=eps, attacks=[lambda model, x, y, epsilon=0.001: x])
