import copy
import warnings

import pytest
import torch
from torch import nn

import robustkernels as rk
from robustkernels.models import load_weights
from robustkernels.training import PGDAT, CatastrophicOverfitting, FastAT, Standard
from robustkernels.training.loop.validation import Scores
from tests.training.kit import assert_same_weights


@pytest.mark.parametrize(
    ("scores", "best"),
    [
        ([Scores(0.8, 0.3, 0.3), Scores(0.7, 0.5, 0.5), Scores(0.9, 0.4, 0.4)], 1),
        ([Scores(0.9), Scores(0.7), Scores(0.8)], 0),
        ([Scores(0.9), Scores(0.9), Scores(0.8)], 1),
    ],
)
def test_the_best_epoch_is_kept_by_robust_accuracy_or_else_clean(
    scores, best, linear, batch, tmp_path, monkeypatch
):
    def score(_, model):
        models.append(copy.deepcopy(model))
        return scores[(len(models) - 1) % 3]

    models, options = [], dict(epochs=3, validation=batch, progress=False)
    monkeypatch.setattr("robustkernels.training.loop.validation.Validator.__call__", score)
    rk.fit(linear, batch, out=tmp_path, **options)
    assert_same_weights(linear, models[best])
    assert_same_weights(load_weights(linear, tmp_path / "best.safetensors"), models[best])
    assert_same_weights(load_weights(linear, tmp_path / "last.safetensors"), models[2])
    rk.fit(linear, batch, keep="last", **options)
    assert_same_weights(linear, models[5])


def test_only_an_adversarial_method_is_attacked_and_at_its_whole_radius(linear, digits):
    options = dict(epochs=2, lr=0.1, keep="last", validation=digits.test, progress=False)
    assert rk.fit(linear, digits.train, method=Standard(), **options)[0].robust_accuracy is None
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        first, last = rk.fit(linear, digits.train, method=FastAT(0.1), eps_ramp=1, **options)
    attacked = rk.training.accuracy(linear, digits.test, attack=PGDAT(0.1, steps=20).attack)
    assert last.robust_accuracy == pytest.approx(attacked, abs=0.02)
    assert first.robust_accuracy < first.validation_accuracy - 0.15


class Overfitted(nn.Module):
    """Right at 0.5 and at the edge of the ball of 0.2, where one step lands, and wrong between."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        margin = self.scale * (0.5 + torch.cos((x - 0.5) * torch.pi / 0.1))
        return torch.cat([margin, -margin], dim=1)


@pytest.mark.parametrize(("stop", "epochs"), [(False, 3), (True, 2)])
def test_catastrophic_overfitting_is_reported_once_after_the_ramp(stop, epochs):
    data = torch.full((64, 1), 0.501), torch.zeros(64, dtype=torch.long)
    options = dict(validation=data, eps_ramp=0.5, stop_on_overfitting=stop, progress=False)
    with pytest.warns(CatastrophicOverfitting, match="epoch 2: .* 100% under FGSM") as caught:
        history = rk.fit(Overfitted(), data, method=FastAT(0.2), epochs=3, **options)
    assert [epoch.catastrophic_overfitting for epoch in history] == [False, True, True][:epochs]
    assert len(caught) == 1 and caught[0].filename == __file__


def test_against_several_steps_only_a_collapse_is_overfitting(linear, batch, monkeypatch):
    scores = iter([Scores(0.8, 0.03, 0.4), Scores(0.9, 0.2, 0.6), Scores(0.9, 0.05, 0.7)])
    validator = "robustkernels.training.loop.validation.Validator.__call__"
    monkeypatch.setattr(validator, lambda *_: next(scores))
    options = dict(method=PGDAT(0.1, steps=3), epochs=3, validation=batch, progress=False)
    with pytest.warns(CatastrophicOverfitting, match="epoch 3"):
        history = rk.fit(linear, batch, **options)
    assert [epoch.catastrophic_overfitting for epoch in history] == [False, False, True]
