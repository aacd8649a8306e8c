import copy

import pytest
import torch

import robustkernels as rk
from robustkernels.training import EnsembleDiversity


def test_every_setting_reaches_the_loss(multi_exit, batch):
    settings = {"weights": (1, 2, 3), "gamma": 0.5, "mu": 0.2, "output_weight": 2, "jitter": 1e-3}
    (loss,) = EnsembleDiversity(**settings).losses(multi_exit, *batch)
    branches = multi_exit.branches(batch[0])
    expected = rk.reference.ensemble_diversity_loss(branches, batch[1], **settings)
    torch.testing.assert_close(loss, expected)


def test_mu_raises_the_held_out_log_determinant(multi_exit, digits):
    def log_determinant(mu):
        model, method = copy.deepcopy(multi_exit), EnsembleDiversity(mu=mu)
        rk.fit(model, digits.train, method=method, epochs=2, batch_size=64, lr=0.01, progress=False)
        return rk.logdet_diversity(model.branches(digits.test.images), digits.test.labels)

    assert log_determinant(0.5) > log_determinant(0) + 1


def test_a_model_with_one_exit_is_refused(resnet, batch):
    with pytest.raises(TypeError, match=r"CifarResNet has no branches\(x\)"):
        rk.fit(resnet, batch, method=EnsembleDiversity(), epochs=1, progress=False)
