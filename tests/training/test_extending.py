"""A user's own losses and methods."""

import copy
import re
import sys
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import robustkernels as rk
from robustkernels.cli import main
from robustkernels.models import load_checkpoint
from robustkernels.training import METHODS, PGD, Method, Standard, named_recipe
from tests.training.kit import assert_same_weights

WEIGHT = torch.linspace(1, 2, 10)


def one_hot(z, y):
    return F.one_hot(y, z.shape[1]).to(z.dtype)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (F.cross_entropy, F.cross_entropy),
        (partial(F.cross_entropy, reduction="none"), F.cross_entropy),
        (nn.CrossEntropyLoss(WEIGHT), partial(F.cross_entropy, weight=WEIGHT.double())),
        (nn.NLLLoss(), F.cross_entropy),
        (nn.KLDivLoss(reduction="batchmean"), F.cross_entropy),
        (nn.MultiMarginLoss(), F.multi_margin_loss),
        (F.mse_loss, lambda z, y: F.mse_loss(z, one_hot(z, y))),
        (nn.BCEWithLogitsLoss(), lambda z, y: F.binary_cross_entropy(z.sigmoid(), one_hot(z, y))),
    ],
)
def test_any_torch_loss_is_a_training_loss(loss, expected, linear, batch, device):
    model, x, y = linear.double().eval(), batch[0].double(), batch[1]
    value = expected(model(x), y)
    (found,) = Standard(loss=loss).losses(model.to(device), x.to(device), y.to(device))
    assert_close(found.cpu(), value)


@pytest.mark.parametrize("loss", [nn.BCEWithLogitsLoss(), nn.BCELoss()])
def test_a_binary_loss_reads_two_classes_as_one_logit(loss):
    logits, y = torch.randn(8, 2), torch.arange(8) % 2
    assert_close(Standard(loss=loss).loss(logits, y), F.cross_entropy(logits, y))


@dataclass
class Annealed(Method):
    attack = PGD(0.1, steps=1)
    rate: float = 0.5
    batches: int = field(default=0, init=False)
    head: nn.Module = field(default_factory=lambda: nn.BatchNorm1d(10, affine=False), init=False)

    def objective(self, model, x, y, x_adv):
        self.batches += 1
        logits = model(x_adv)
        self.head(logits.detach())
        return self.loss(logits - self.head.running_mean, y) * self.rate**self.batches


def test_state_survives_a_ramp_and_a_resume(linear, batch, tmp_path):
    def train(method, **options):
        model = copy.deepcopy(linear)
        options |= dict(epochs=3, batch_size=16, eps_ramp=0.9, progress=False)
        rk.fit(model, batch, method=method, **options)
        return model

    def interrupt(epoch, _):
        if epoch.epoch == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(first := Annealed(), out=tmp_path, on_epoch=interrupt)
    with pytest.raises(ValueError, match=r"method = Annealed.*rate=0.5.*rate=0.9"):
        train(Annealed(0.9), out=tmp_path, resume=True)
    assert first.batches == 4
    assert_same_weights(train(last := Annealed(), out=tmp_path, resume=True), train(Annealed()))
    assert last.batches == 6


def test_the_registry_builds_the_class_that_was_registered(monkeypatch):
    monkeypatch.setitem(METHODS, "annealed", Annealed)
    method = named_recipe(method="annealed", rate=0.1, steps=4, eps=0.2).make_method()
    assert (type(method), method.rate, method.attack) == (Annealed, 0.1, PGD(0.2, steps=4))
    for name, kind in METHODS.items():
        assert type(named_recipe(method=name).make_method(nn.Identity())) is kind
    with pytest.raises(ValueError, match="TRADES is registered as 'trades' already"):
        type("Other", (Standard,), {}, name="trades")


PLAIN_CLASS = """
class Plain(rk.training.Method):
    def __init__(self, eps=0.1, beta: int = 1, layers: tuple[int, ...] = (1,)):
        super().__init__(attack=rk.training.FastStep(eps))
        self.beta, self.layers = beta, layers

    def objective(self, model, x, y, x_adv):
        return self.beta * self.loss(model(x_adv), y)
"""


def test_the_manuals_method_runs_from_the_command_line(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    source = re.search(r"from dataclasses import dataclass, field\n.*?\nmethod = ", page, re.S)[0]
    header = "import torch, robustkernels as rk\nfrom torch.nn.functional import nll_loss\n"
    (tmp_path / "anchors.py").write_text(f"{header}{source}None\n{PLAIN_CLASS}")
    (tmp_path / "run.toml").write_text('method = "anchors:ClassAnchors"\nmomentum = "1/2"\n')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def settings_after(words):
        short = "--data digits --limit 16 --epochs 1 --quiet"
        assert main(["train", *words.split(), *short.split()]) == 0
        checkpoint = load_checkpoint(f"{words.split()[-1]}/last.safetensors")
        return checkpoint.metadata["training"]["settings"]["method"]

    with pytest.raises(SystemExit):
        main(["train", "--method", "anchors:ClassAnchors", "--help"])
    assert re.search(r"--pull PULL\s+the weight of the distance", capsys.readouterr().out)
    found = settings_after("--pull 2 run.toml --steps 1 --loss anchors:nll_loss --out run")
    assert (found["pull"], found["momentum"], found["attack"]["steps"]) == (2, 0.5, 1)
    assert settings_after("--pull 2 --resume run") == found
    assert main(["train", "--resume", "run", "--pull", "3"]) == 1
    assert "has pull = 2, not 3" in capsys.readouterr().err
    found = settings_after("--method anchors:Plain --beta 3 --layers 1 2 --eps 0.2 --out plain")
    assert (found["beta"], found["layers"], found["attack"]["eps"]) == (3, [1, 2], 0.2)
    del sys.modules["anchors"]
