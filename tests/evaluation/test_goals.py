"""The smallest perturbation, targets, many classes, and unbalanced ones."""

import pytest
import torch
from torch import nn

import robustkernels as rk
from robustkernels.cli import main
from tests.attacks.test_optimum import ORDERS, boundaries, linear
from tests.evaluation.kit import evaluate


@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize("classes", [2, 10, 40])
def test_minimal_distances_are_those_of_the_closed_form(norm, classes):
    model, x, y = linear(classes)
    exact = boundaries(model, x, y, ORDERS[norm][1]).amin(1).double()
    y[0], exact[0] = (y[0] + 1) % classes, 0
    report = evaluate(model, (x, y), eps="minimal", norm=norm, keep_examples=True)
    found = torch.tensor(report.samples.distance, dtype=torch.float64)
    torch.testing.assert_close(found, exact, rtol=0.005, atol=1e-6)
    torch.testing.assert_close(
        (report.adversarial.double() - x).norm(ORDERS[norm][0], dim=1), found
    )
    assert (model(report.adversarial).argmax(1) != y).all() and report.warnings == []
    assert report.median_distance == float(found[1:].median())
    assert list(report.curve.values()) == pytest.approx([n / 12 for n in range(11, -1, -1)])


def test_the_minimal_curve_matches_runs_at_each_radius(digits, tmp_path):
    model, x, y = digits
    data, radii = (x[:30], y[:30]), [0.05, 0.08, 0.11]
    report = evaluate(model, data, eps="minimal", resume=tmp_path / "run")
    assert {eps: report.accuracy_at(eps) for eps in radii} == evaluate(model, data, eps=radii).curve
    report.save(tmp_path / "report.json")
    assert rk.evaluation.Report.load(tmp_path / "report.json") == report
    assert report.stages == evaluate(model, data, eps="minimal", resume=tmp_path / "run").stages
    assert f"Median smallest perturbation: {report.median_distance:.4g}" in str(report)


def test_minimal_without_gradients_or_without_any_example():
    model, x, y = linear(2)
    x, y = x[:2], y[:2]
    report = evaluate(lambda x: model(x.detach()), (x, y), eps="minimal", attacks=["square"])
    assert report.samples.distance == pytest.approx(
        boundaries(model, x, y, 1).amin(1).tolist(), rel=0.02
    )
    report = evaluate(
        lambda x: model(x) + 1e3 * torch.eye(2)[0], (x, 0 * y), eps="minimal", attacks=["pgd"]
    )
    assert (report.robust_accuracy, report.median_distance) == (1, None)


def test_a_steep_class_with_the_lowest_logit_is_found():
    model, x, _ = linear(300)
    model.bias[0] += 3
    steep = torch.arange(280, 300, 7)
    model.weight[steep] *= 60
    model.bias[steep] = -0.5 * model.weight[steep].sum(1) - 8
    y = model(x).argmax(1)
    exact = boundaries(model, x, y, 1)
    eps = float(exact.amin(1).quantile(0.5))
    assert torch.isin(exact.argmin(1), steep).all()
    assert evaluate(model, (x, y), eps=eps).is_robust() == (exact.amin(1) > eps).tolist()


def test_a_targeted_evaluation_counts_only_the_target():
    model, x, y = linear(3)
    model.weight[2], model.bias[2] = model.weight[1], model.bias[1] - 100  # It can never win.
    y = model(x).argmax(1)
    exact = boundaries(model, x, y, 1).amin(1)
    eps = float(exact[y == 0].median()) * 1.001
    report = evaluate(model, (x, y), eps=eps, target=1, keep_examples=True)
    is_reached = (y == 0) & (exact < eps)
    assert report.is_robust() == (~is_reached).tolist() and report.warnings == []
    assert report.target_success_rate == is_reached.sum().item() / (y == 0).sum().item()
    assert (model(report.adversarial).argmax(1)[is_reached] == 1).all()
    assert report.stages[-1].accuracy == report.robust_accuracy
    unreachable = evaluate(model, (x, y), eps=0.3, target=torch.full((12,), 2), batch_size=5)
    assert (unreachable.robust_accuracy, unreachable.target_success_rate) == (1, 0)


def test_targets_are_reached_as_often_as_by_long_attacks(digits):
    model, x, y = digits
    targets = (y + 3) % 10
    report = evaluate(model, (x, y), eps=0.2, target=targets)
    x_adv = rk.attacks.apgd(model, x, targets, eps=0.2, targeted=True, restarts=3)
    assert (
        0.1
        < (model(x_adv).argmax(1) == targets).double().mean()
        <= report.target_success_rate
        < 0.9
    )


def test_balanced_accuracy_shows_a_lost_rare_class():
    x, y = torch.tensor([[0.9, 0.1]] * 9 + [[0.45, 0.55]]), torch.tensor([0] * 9 + [1])
    report = evaluate(nn.Identity(), (x, y), eps=0.1)
    assert (report.robust_accuracy, report.balanced_robust_accuracy) == (0.9, 0.5)
    assert report.balanced_clean_accuracy == 1 and "balanced at eps 0.1" in str(report)


def test_the_command_takes_minimal_a_target_and_a_surrogate(tmp_path):
    torch.manual_seed(3)
    rk.models.save_checkpoint(rk.models.SmallCNN((1, 8, 8)), model := tmp_path / "m.safetensors")
    flags = f"--data digits --limit 3 --quiet --output {tmp_path}/r.json --attacks fgsm"
    assert (
        main(f"evaluate {model} {flags} --eps minimal --target 4 --surrogate {model}".split()) == 0
    )
    report = rk.evaluation.Report.load(tmp_path / "r.json")
    assert report.is_minimal and report.samples.target == [4] * 3 and report.settings["surrogate"]


def test_the_targeted_median_leaves_out_the_target_class():
    model, x, y = linear(2)
    target, exact = int(y.mode().values), boundaries(model, x, y, 1).amin(1)
    report = evaluate(model, (x, y), eps="minimal", target=target)
    assert report.median_distance == pytest.approx(
        float(exact[y != target].quantile(0.5)), rel=0.01
    )
    for wrong, cause in [(2, "classes 0 to 1"), (0.5, "target must be a class")]:
        with pytest.raises((ValueError, TypeError), match=cause):
            evaluate(model, (x, y), target=wrong)
