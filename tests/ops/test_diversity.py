import math
from typing import ClassVar

import pytest
import torch
from hypothesis import strategies as st

import robustkernels as rk
from tests.ops.tester import (
    BranchTests,
    LabelledLossTester,
    assert_close,
    assert_identical,
    placed,
    value_and_gradients,
)

JITTERS = st.sampled_from([1e-6, 1e-3, 0.5])


class DiversityTester(BranchTests, LabelledLossTester):
    def make(self, batch, width, branches=3):
        return {
            "logits": torch.randn(batch, branches, width),
            "labels": torch.randint(width, (batch,)),
        }

    def test_all_other_classes_masked(self, kernel):
        inputs = self.make(2, 4) | {"labels": torch.tensor([0, 1])}
        inputs["logits"][0, 1, 1:] = -math.inf
        results = self.compare(placed(inputs, kernel.device), reduction="none")
        assert all(result.isfinite().all() for result in results)

    @pytest.mark.parametrize("jitter", [0, -1e-6, math.nan, math.inf])
    def test_wrong_jitter(self, jitter):
        self.refuses("jitter", **self.make(4, 10), jitter=jitter)


class TestLogdetDiversity(DiversityTester):
    name = "logdet_diversity"
    option_strategies: ClassVar = {"jitter": JITTERS}
    # Where rows are nearly dependent, their rounding is magnified by up to 1 / sqrt(jitter), and
    # the Gram matrix's, in the reference too, by up to 1 / jitter.
    slack = 100.0

    def kernel_arguments(self, inputs):
        return inputs["logits"], inputs["labels"], 1e-6, "mean", False, True

    @pytest.mark.parametrize("classes", [10, 300])
    def test_identical_and_orthogonal_branches(self, kernel, classes):
        labels = torch.tensor([0], device=kernel.device)
        same = torch.randn(1, 1, classes, device=kernel.device).expand(1, 3, classes)
        value, gradient = value_and_gradients(self.fused, {"logits": same, "labels": labels})
        assert value.item() == pytest.approx(math.log(3 + 1e-6) + 2 * math.log(1e-6), abs=1e-5)
        assert gradient.abs().max() < 1e-6
        apart = 100 * torch.eye(classes, device=kernel.device)[None, 1:4]
        assert rk.logdet_diversity(apart, labels).item() == pytest.approx(0, abs=1e-5)

    def test_well_conditioned_inputs_need_no_slack(self, kernel):
        self.compare(placed(self.make(20, 200, 5), kernel.device), 1 / self.slack)

    def test_label_gets_no_gradient(self, kernel):
        inputs = placed(self.make(5, 10), kernel.device)
        _, gradient = value_and_gradients(self.fused, inputs)
        assert (gradient[torch.arange(5), :, inputs["labels"]] == 0).all()


class TestEnsembleDiversityLoss(DiversityTester):
    name = "ensemble_diversity_loss"
    option_strategies: ClassVar = {
        "gamma": st.sampled_from([1.0, 0.0, -2.0]),
        "mu": st.sampled_from([0.01, 0.0, -0.02]),
        "output_weight": st.sampled_from([1.0, 0.0, 0.3]),
        "jitter": JITTERS,
    }
    slack = 3.0

    def kernel_arguments(self, inputs):
        settings = [1.0, 2.0, 3.0], 1.0, 0.01, 1.0, 1e-6, "none", False, True
        return inputs["logits"], inputs["labels"], None, *settings

    @pytest.mark.parametrize("weights", [(1, 2, 3), (0.0, 0.5, 0.0)])
    def test_weights_as_numbers_or_a_tensor(self, kernel, weights):
        inputs = placed(self.make(5, 10), kernel.device)
        expected = self.compare(inputs, weights=weights)
        tensor = torch.tensor(weights, device=kernel.device)
        assert_identical(value_and_gradients(self.fused, inputs, weights=tensor), expected)

    def test_learnt_weights_get_their_gradient(self, device):
        inputs = self.make(3, 5) | {"weights": torch.tensor([1.0, 2.0, 3.0])}
        assert torch.autograd.gradcheck(*self.as_function(placed(inputs, device, torch.float64)))

    def test_second_derivatives_use_the_same_settings(self):
        inputs = placed(self.make(2, 5), "cpu", torch.float64)
        for weights in ([1, 2, 3], torch.tensor([1, 2, 3])):
            options = {"weights": weights, "gamma": 2.0, "mu": 0.5, "output_weight": 0.2}
            function, leaves = self.as_function(inputs, **options, jitter=1e-2, reduction="sum")
            (recorded,) = torch.autograd.grad(function(*leaves), leaves, create_graph=True)
            assert_close(*torch.autograd.grad(function(*leaves), leaves), recorded.detach())

    def test_graph_exported_without_gradients_still_trains(self):
        inputs, module = self.make(4, 10), rk.nn.EnsembleDiversityLoss()
        exported = torch.export.export(module, (), inputs).module()
        torch.testing.assert_close(
            value_and_gradients(exported, inputs), value_and_gradients(module, inputs)
        )

    def test_reduces_to_cross_entropy(self, kernel):
        logits, labels = placed(self.make(5, 10, 1), kernel.device).values()
        loss = rk.ensemble_diversity_loss(logits, labels, gamma=0, mu=0, output_weight=0)
        torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(logits[:, 0], labels))

    def test_masked_label_is_infinite_unless_its_branch_has_no_weight(self, kernel):
        inputs = self.make(1, 5) | {"labels": torch.tensor([2])}
        inputs["logits"][0, 0, 2] = -math.inf
        inputs = placed(inputs, kernel.device)
        assert self.fused(**inputs) == math.inf
        assert self.compare(inputs, weights=[0, 1, 1])[0].isfinite()

    @pytest.mark.parametrize("weights", [[], [1, 2], [1, -1, 1], [0, 0, 0], [1, math.nan, 1]])
    def test_wrong_weights(self, weights):
        self.refuses("weights", **self.make(4, 10), weights=weights)
        self.refuses("weights", **self.make(4, 10), weights=torch.tensor(weights))

    @pytest.mark.parametrize("name", ["gamma", "mu", "output_weight"])
    def test_wrong_coefficient(self, name):
        self.refuses(name, **self.make(4, 10), **{name: math.nan})

    def test_module(self):
        inputs = self.make(4, 10)
        options = {"gamma": 2.0, "mu": 0.5, "output_weight": 0.1, "jitter": 0.1, "reduction": "sum"}
        module = rk.nn.EnsembleDiversityLoss(torch.tensor([1.0, 2.0, 3.0]), **options)
        assert_identical(module(**inputs), self.fused(**inputs, weights=[1, 2, 3], **options))
        assert module.to("meta").weights.is_meta
