import pytest
import torch
from torch import nn

import robustkernels as rk
from tests.attacks.kit import Options, RowwiseNet, batch_for
from tests.evaluation.kit import answers, evaluate
from tests.second_device.graphs import Graph
from tests.second_device.memory import DEVICE


class Watched(RowwiseNet):
    """A model that logs its passes gets no fast copy, so it sees them all."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def forward(self, x):
        self.sizes.append(len(x))
        return super().forward(x)


@pytest.mark.parametrize("norm, eps", [("linf", 0.1), ("l2", [0.2, 0.3])])
def test_the_report_is_the_cpus_and_the_batches_have_few_sizes(norm, eps):
    model = Watched()
    data = batch_for(model, 45, 12)
    settings = dict(norm=norm, eps=eps, batch_size=32, keep_examples=True)
    expected = evaluate(model, data, **settings)
    model.to(DEVICE).sizes.clear()
    report = evaluate(model, data, options=Options(replay=True), **settings)
    assert 0 < report.robust_accuracy < 1 and answers(report) == answers(expected)
    assert torch.equal(report.adversarial, expected.adversarial)
    assert len(set(model.sizes)) <= 8 and max(model.sizes) == 32
    assert Graph.captures and not Graph.alive


def test_a_run_goes_on_from_another_device(tmp_path):
    model = RowwiseNet()
    x, y = batch_for(model, 12, 12)
    settings = dict(attacks=["pgd", "deepfool"], batch_size=4)
    expected = evaluate(model, (x, y), **settings)
    evaluate(model, (x[:8], y[:8]), resume=tmp_path, **settings)
    resumed = evaluate(model.to(DEVICE), (x.to(DEVICE), y.to(DEVICE)), resume=tmp_path, **settings)
    assert answers(resumed) == answers(expected)


def test_exits_a_threat_model_on_the_host_and_float16():
    backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.ReLU())
    x = torch.rand(6, 3, 8, 8).mul(255).round() / 255
    model = rk.models.MultiExit(backbone, ["1", "3"], 3, x, pyramid_width=4, exit_width=4)
    rk.fit(model, (x, torch.arange(6) % 3), epochs=30, lr=0.03, progress=False)
    y = model.eval()(x).argmax(1)
    threat = dict(eps=0.5, mask=torch.rand(8, 8) < 0.8, scale=[1, 2, 1], levels=256)
    options = Options(replay=True, precision=torch.float16)
    report = evaluate(model.to(DEVICE), (x, y), options=options, keep_examples=True, **threat)
    right = model.cpu()(report.adversarial).argmax(1) == y
    assert right.float().mean() == pytest.approx(report.robust_accuracy) and not right.all()
    assert "exits" in [stage.name for stage in report.stages]


class Noisy(Watched):
    def forward(self, x):
        return super().forward(x + 0.05 * torch.randn_like(x))


def host_attack(model, x, y, *, eps, **_):
    return x.cpu() + eps


GOALS = {
    "minimal": (Watched, dict(eps="minimal", attacks=["deepfool"])),
    "target": (Watched, dict(target=[1, 2] * 5)),
    "surrogate": (Watched, dict(attacks=["apgd"])),
    "outside": (Watched, dict(attacks=[host_attack, "deepfool"])),
    "random": (Noisy, dict()),
    "l1": (Watched, dict(norm="l1", eps=0.5)),
    "l0": (Watched, dict(norm="l0", eps=2)),
    "many": (lambda: nn.Linear(12, 40), dict(eps=0.02)),
}


@pytest.mark.parametrize("name", GOALS)
def test_other_goals_and_models(name):
    build, settings = GOALS[name]
    model = build()
    data = batch_for(model, 10, 12)
    settings = settings | dict(batch_size=16, surrogate=model if name == "surrogate" else None)
    expected = evaluate(model, data, **settings)
    vars(model.to(DEVICE))["sizes"] = []
    report = evaluate(model, data, options=Options(replay=True), **settings)
    assert report.robust_accuracy < 1 and len(set(model.sizes)) <= 8
    assert build is Noisy or report.samples.stage == expected.samples.stage
