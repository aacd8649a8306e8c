import importlib.util
import json

import pytest
import torch
from torch import nn

import robustkernels as rk
from tests.attacks.test_optimum import ORDERS, boundaries, linear
from tests.evaluation.kit import EPS, Apply, evaluate

each_norm = pytest.mark.parametrize("norm", ORDERS)


@each_norm
@pytest.mark.parametrize("classes", [2, 3, 10])
def test_a_linear_model_gets_its_exact_curve(device, norm, classes):
    model, x, y = linear(classes, device)
    exact = boundaries(model, x, y, ORDERS[norm][1]).amin(1).cpu()
    radii = [0.0, *exact.quantile(torch.tensor([0.25, 0.5, 0.75])).tolist()]
    report = evaluate(model, (x, y), eps=radii, norm=norm)
    assert [report.is_robust(eps) for eps in radii] == [(exact > eps).tolist() for eps in radii]
    assert list(report.curve.values()) == [1, 0.75, 0.5, 0.25]
    assert {stage.eps: stage.accuracy for stage in report.stages} == report.curve
    assert report.robust_accuracy == 0.25 and report.warnings == []


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 0.5)])
def test_every_counted_failure_is_real_and_inside_the_ball(device, digits, norm, eps):
    model, x, y = digits
    y[0] = (y[0] + 1) % 10
    report = evaluate(model.to(device), (x, y), eps=eps, norm=norm, keep_examples=True)
    predictions = model(report.adversarial.to(device)).argmax(1).cpu()
    sizes = (report.adversarial.double() - x).flatten(1).norm(ORDERS[norm][0], dim=1)
    assert (predictions == y).tolist() == report.is_robust()
    assert predictions.tolist() == report.samples.adversarial_prediction
    assert sizes.tolist() == pytest.approx([d or 0 for d in report.samples.distance])
    assert sizes.max() <= eps and report.adversarial.min() >= 0 and report.adversarial.max() <= 1
    assert report.samples.stage[0] == "clean" and torch.equal(report.images, x)
    assert 0.2 < report.robust_accuracy < report.clean_accuracy - 0.2 and report.warnings == []


def test_the_schedule_matches_autoattack_with_a_tenth_of_the_passes(digits):
    model, *data = digits
    ours, standard = evaluate(model, data), evaluate(model, data, protocol="autoattack")
    assert ours.robust_accuracy <= standard.robust_accuracy
    assert ours.passes < standard.passes / 10
    assert [s.name for s in standard.stages][2:] == ["apgd-ce", "apgd-t", "fab-t", "square"]
    assert "AutoAttack" in standard.protocol and standard.warnings == []
    assert "autoattack" not in (str(ours) + json.dumps(ours.to_dict())).lower()


def test_a_curve_reuses_work(digits):
    model, *data = digits
    radii = [0.03, 0.06, EPS]
    together, apart = (
        evaluate(model, data, eps=radii),
        [evaluate(model, data, eps=e) for e in radii],
    )
    assert together.curve == {report.eps: report.robust_accuracy for report in apart}
    assert together.passes < 0.6 * sum(report.passes for report in apart)


class SureExits(nn.Module):
    """Its output has no gradient. That of its exits is intact."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def branches(self, x):
        logits = self.model(x)
        return torch.stack([logits, 2 * logits], 1)

    def forward(self, x):
        return (1e6 * self.branches(x)).softmax(2).mean(1).add(1e-9).log()


def test_the_exits_lead_where_the_output_cannot(device, digits):
    model, *data = digits
    exits = nn.Sequential(rk.models.Normalize(0, 1), SureExits(model)).to(device)
    report, truth = evaluate(exits, data), evaluate(model, data).robust_accuracy
    assert report.robust_accuracy <= truth + 2 / 60
    assert report.samples.stage.count("exits") > 10
    assert evaluate(lambda x: exits(x), data, device=device).robust_accuracy > truth + 0.2


def test_a_multi_exit_model_is_judged_on_its_output(device):
    model = rk.models.build_named("small-cnn", (1, 8, 8), 3, variant="D").to(device)
    for head in model.exits:
        head[-1].weight.data *= 20
    x = torch.rand(12, 1, 8, 8, device=device)
    report = evaluate(model, (x, model(x).argmax(1)), eps=0.02, keep_examples=True)
    assert next(stage for stage in report.stages if stage.name == "exits").passes > 0
    assert (
        model(report.adversarial.to(device)).argmax(1) == model(x).argmax(1)
    ).tolist() == report.is_robust()


def test_the_model_and_the_random_state_are_left_alone(digits):
    model, *data = digits
    model = nn.Sequential(nn.BatchNorm2d(1), nn.Dropout(), model).train()
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        report = evaluate(model, data)
    assert torch.equal(state, torch.get_rng_state())
    assert model.training and model[0].num_batches_tracked == 0
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    assert report.samples == evaluate(model.eval(), data).samples


def test_low_precision_searches_and_full_precision_confirms(digits):
    model, x, y = digits
    options = rk.attacks.EngineOptions(precision=torch.bfloat16)
    report = evaluate(model, (x, y), options=options, keep_examples=True)
    assert (model(report.adversarial).argmax(1) == y).tolist() == report.is_robust()
    assert report.robust_accuracy <= evaluate(model, (x, y)).robust_accuracy + 0.05


@pytest.mark.parametrize(
    "output", [lambda z: (50 * z).softmax(1), lambda z: 1e-4 * z, lambda z: 1e4 * z]
)
def test_the_scale_of_the_output_does_not_matter(digits, output):
    model, *data = digits
    report = evaluate(nn.Sequential(model, Apply(output)), data)
    assert report.is_robust() == evaluate(model, data).is_robust() and report.warnings == []


@pytest.mark.parametrize(
    ("keywords", "error", "cause"),
    [
        ({"eps": 8}, ValueError, "8/255"),
        ({"eps": []}, ValueError, "eps must"),
        ({"eps": [0.1, -1]}, ValueError, "eps must"),
        ({"eps": "8/255"}, TypeError, "eps must"),
        ({"norm": "l3"}, ValueError, "norm"),
        ({"protocol": "fast"}, ValueError, "protocol"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"keep_examples": -1}, ValueError, "keep_examples"),
        ({"bounds": (0, 0.5)}, ValueError, "Normalize"),
        ({"data": (torch.rand(0, 64), torch.zeros(0).long())}, ValueError, "empty"),
        ({"data": (torch.rand(1, 64), torch.tensor([10]))}, ValueError, "10 classes"),
        ({"data": (torch.rand(1, 64), torch.rand(1, 10))}, TypeError, "soft labels"),
        ({"data": torch.rand(2, 64)}, TypeError, "data must be"),
        ({"data": torch.utils.data.DataLoader(torch.rand(2, 64))}, TypeError, "a pair"),
    ],
)
def test_wrong_arguments_are_named(digits, keywords, error, cause):
    with pytest.raises(error, match=cause):
        evaluate(digits[0], **{"data": digits[1:]} | keywords)


def test_a_verified_model_is_not_taken_below_its_proof(shared_dir):
    spec = importlib.util.spec_from_file_location("zoo", shared_dir / "data/models/zoo.py")
    zoo = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(zoo)
    indices = json.loads((shared_dir / "data/models/sdp200_test_indices.json").read_text())
    data = rk.data.load_mnist(shared_dir / "data/mnist").test[torch.tensor(indices["mnist"])]
    report = evaluate(zoo.load("mnist_cnn_a_adv"), data, eps=0.3)
    assert 0.76 <= report.robust_accuracy <= 0.765 and report.warnings == []
