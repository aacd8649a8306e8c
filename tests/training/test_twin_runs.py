"""Training on the kernels ends at the weights that training on the reference gives."""

import copy
from unittest.mock import Mock

import pytest
import torch

import robustkernels as rk
from robustkernels.training import TRADES, EnsembleDiversity, InformationBottleneck

# Float32 takes fewer updates: one rounding can flip a ReLU or a sign, and then the runs part.
PRECISIONS = pytest.mark.parametrize(
    ("dtype", "images", "tolerance"), [(torch.float64, 640, 1e-10), (torch.float32, 128, 1e-5)]
)
STEP = ("attacks.norms.Linf", "linf_step_", "step_")


@pytest.fixture
def check_twins(digits, monkeypatch, dtype, images, tolerance):
    def train(model, method):
        model = copy.deepcopy(model)
        x, y = digits.train[:images]
        optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
        options = {"epochs": 1, "batch_size": 32, "optimizer": optimizer, "progress": False}
        rk.fit(model, (x.to(dtype), y), method=method, validation=None, **options)
        return model.state_dict()

    def check(model, method, ops):
        fused = train(model, method)
        stand_ins = []
        for module, name, *alias in ops:
            stand_ins.append(Mock(wraps=getattr(rk.reference, name)))
            monkeypatch.setattr(f"robustkernels.{module}.{(alias or [name])[0]}", stand_ins[-1])
        torch.testing.assert_close(fused, train(model, method), rtol=0, atol=tolerance)
        assert all(stand_in.called for stand_in in stand_ins)
        assert all(not torch.equal(fused[name], start) for name, start in model.named_parameters())

    return check


@PRECISIONS
def test_ensemble_diversity(check_twins, multi_exit, dtype):
    method = EnsembleDiversity(weights=(1, 2, 3), mu=0.1)
    check_twins(
        multi_exit.to(dtype), method, [("training.methods.losses", "ensemble_diversity_loss")]
    )


@PRECISIONS
def test_information_bottleneck(check_twins, resnet, dtype):
    method = InformationBottleneck(resnet.to(dtype), eps=0.1, beta=1.0)
    ops = [("training.methods.information_bottleneck", "information_bottleneck_loss"), STEP]
    check_twins(resnet, method, ops)


@PRECISIONS
def test_trades(check_twins, resnet, dtype):
    # An attack without signs: beside the clean image, rounding alone decides some of the KL's.
    method = TRADES(attack=lambda model, x, y: 0.8 * x)
    check_twins(resnet.to(dtype), method, [("training.methods.trades", "feature_kl")])
