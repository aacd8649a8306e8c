import math
from typing import ClassVar

import pytest
import torch
from hypothesis import strategies as st

import robustkernels as rk
from tests.ops.tester import (
    LabelledLossTester,
    LossTester,
    assert_close,
    assert_identical,
    each_dtype,
    floats_of,
    placed,
    value_and_gradients,
)

TEMPERATURES = st.sampled_from([1.0, 0.5, 4.0])


class KlTests:
    slack = 4.0

    def test_feature_maps_in_different_layouts(self, kernel):
        inputs = self.make(3, 10) | dict(
            features=torch.randn(3, 4, 5, 6), reference=torch.randn(3, 4, 5, 6)
        )
        inputs = placed(inputs, kernel.device)
        inputs["features"] = inputs["features"].contiguous(memory_format=torch.channels_last)
        self.compare(inputs)

    def test_mixed_dtypes_are_promoted(self, kernel):
        for dtype in (torch.float32, torch.float64):
            inputs = placed(self.make(3, 64), kernel.device, dtype)
            inputs["features"] = inputs["features"].bfloat16()
            assert self.compare(inputs)[0].dtype == dtype

    def test_each_input_alone_gets_its_gradient(self, kernel):
        inputs = placed(self.make(3, 40), kernel.device)
        function, leaves = self.as_function(inputs)
        expected = torch.autograd.grad(function(*leaves), leaves)
        for name, gradient in zip(floats_of(inputs), expected, strict=True):
            leaf = inputs[name].clone().requires_grad_()
            self.fused(**(inputs | {name: leaf})).backward()
            assert_close(leaf.grad, gradient.double())

    @each_dtype
    @pytest.mark.parametrize("width", [4096, 4097, 4100, 8200, 16384, 16388, 32768, 32776])
    def test_rows_shared_by_several_blocks(self, kernel, width, dtype):
        inputs = self.make(2, 10) | dict(
            features=torch.randn(2, width), reference=torch.randn(2, width)
        )
        inputs["features"][0, : width // 2] = -math.inf
        inputs["reference"][1] += torch.linspace(0, 5, width)
        self.compare(placed(inputs, kernel.device, dtype))

    def test_learnt_temperature_is_refused(self):
        learnt = torch.tensor(2.0, requires_grad=True)
        self.refuses("temperature", TypeError, **self.make(4, 10), temperature=learnt)

    @pytest.mark.parametrize("temperature", [0, -1, math.nan, math.inf])
    def test_wrong_temperature(self, temperature):
        self.refuses("temperature", **self.make(4, 10), temperature=temperature)


class TestFeatureKl(KlTests, LossTester):
    name = "feature_kl"
    option_strategies: ClassVar = {"temperature": TEMPERATURES}

    def make(self, batch, width, branches=None):
        return {"features": torch.randn(batch, width), "reference": torch.randn(batch, width)}

    def kernel_arguments(self, inputs):
        return inputs["features"], inputs["reference"], 2.0, "mean", False

    def test_direction(self, kernel):
        p, q = torch.tensor([[[0.9, 0.1]], [[0.5, 0.5]]], device=kernel.device).log()
        expected = 0.9 * math.log(0.9 / 0.5) + 0.1 * math.log(0.1 / 0.5)
        assert rk.feature_kl(p, q).item() == pytest.approx(expected, abs=1e-6)

    @pytest.mark.parametrize("width", [8, 512])
    def test_is_never_negative(self, kernel, width):
        features = torch.randn(100, width, device=kernel.device)
        near = features + 1e-5 * torch.randn_like(features)
        assert (rk.feature_kl(features, near, reduction="none") >= 0).all()
        assert rk.feature_kl(features, features) == 0

    def test_is_infinite_where_only_the_reference_is_masked(self, kernel):
        features = torch.tensor([[0.0, 0.0], [0.0, -200.0]], device=kernel.device)
        reference = torch.tensor([[0.0, -math.inf]] * 2, device=kernel.device)
        assert rk.feature_kl(features, reference, reduction="none").isposinf().all()

    def test_masking_with_the_lowest_float(self, kernel):
        inputs = self.make(3, 10)
        inputs["features"][:, 3] = torch.finfo(torch.float32).min
        self.compare(placed(inputs, kernel.device), temperature=0.5)

    def test_one_input_made_from_the_other(self):
        leaf = torch.randn(2, 5, dtype=torch.float64, requires_grad=True)
        plain = torch.autograd.grad(rk.feature_kl(leaf, 2 * leaf), leaf)
        recorded = torch.autograd.grad(rk.feature_kl(leaf, 2 * leaf), leaf, create_graph=True)
        torch.testing.assert_close(recorded, plain)

    def test_nothing_to_compare(self):
        self.refuses("features", **self.make(4, 0))
        self.refuses("features", features=torch.zeros(4), reference=torch.zeros(4))

    def test_module(self):
        inputs = self.make(4, 10)
        module = rk.nn.FeatureKLLoss(2.0, reduction="sum")
        assert_identical(module(**inputs), self.fused(**inputs, temperature=2.0, reduction="sum"))


class TestInformationBottleneckLoss(KlTests, LabelledLossTester):
    name = "information_bottleneck_loss"
    options: ClassVar = {"beta": 0.5}
    option_strategies: ClassVar = {
        "temperature": TEMPERATURES,
        "beta": st.sampled_from([0, 1e-3, 2]),
    }

    def make(self, batch, width, branches=3):
        features = width * max(1, branches // 2)
        return {
            "logits": torch.randn(batch, width),
            "labels": torch.randint(width, (batch,)),
            "features": torch.randn(batch, features),
            "reference": torch.randn(batch, features),
        }

    def kernel_arguments(self, inputs):
        return *inputs.values(), 0.5, 2.0, "sum", False

    def test_many_classes_with_few_features(self, kernel):
        inputs = self.make(3, 5000) | dict(features=torch.randn(3, 8), reference=torch.randn(3, 8))
        self.compare(placed(inputs, kernel.device))

    def test_beta_zero_is_cross_entropy(self, kernel):
        inputs = placed(self.make(5, 10), kernel.device)
        expected = torch.nn.functional.cross_entropy(inputs["logits"], inputs["labels"])
        value, _, features, _ = value_and_gradients(self.fused, inputs, beta=0)
        torch.testing.assert_close(value, expected)
        assert (features == 0).all()

    @pytest.mark.parametrize("beta", [-1, math.nan])
    def test_wrong_beta(self, beta):
        self.refuses("beta", **self.make(4, 10), beta=beta)

    def test_module(self):
        inputs, options = self.make(4, 10), {"beta": 0.1, "temperature": 2.0, "reduction": "sum"}
        module = rk.nn.InformationBottleneckLoss(**options)
        assert_identical(module(**inputs), self.fused(**inputs, **options))


@pytest.mark.parametrize("samples, width", [(2, 33), (37, 100)])
def test_a_transposed_matrix_gives_the_bits_of_a_plain_one(samples, width):
    matrices = torch.randn(2, width, samples, generator=torch.Generator().manual_seed(0))
    results = []
    for pair in (matrices.mT, matrices.mT.contiguous()):
        leaves = [matrix.detach().requires_grad_() for matrix in pair]
        losses = rk.feature_kl(*leaves, reduction="none")
        results.append((losses, *torch.autograd.grad(losses.sum(), leaves)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
