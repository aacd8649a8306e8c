import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from robustkernels import reference
from robustkernels.ops.sparse_step import l0_step_, l1_step_
from tests.ops.iterate_tester import IterateTester
from tests.ops.tester import placed, seeds


class SparseTester(IterateTester):
    def rows(self, batch, width):
        x = (1.4 * torch.rand(batch, width) - 0.2).clamp(0, 1)
        return {
            "x_adv": x + 0.4 * torch.randn(batch, width) * (torch.rand(batch, width) < 0.5),
            "x": x,
            "grad": torch.randn(batch, width) * (torch.rand(batch, width) < 0.9),
        }

    def call(self, op, inputs, **options):
        assert op(*inputs.values(), **options) is None
        return ()

    def stepped(self, kernel, *values, **options):
        """One sample, given as lists and numbers."""
        tensors = [torch.tensor([value], device=kernel.device).float() for value in values]
        self.fused(*tensors, **options)
        return tensors[0][0].tolist()

    @pytest.mark.parametrize("scale", [1e-30, 1e30])
    def test_the_size_of_the_gradient_does_not_matter(self, kernel, scale):
        inputs = placed(self.make(3, 100), kernel.device)
        scaled = inputs | {"x_adv": inputs["x_adv"].clone(), "grad": inputs["grad"] * scale}
        self.call(self.fused, inputs), self.call(self.fused, scaled)
        torch.testing.assert_close(scaled["x_adv"], inputs["x_adv"])

    def test_gradients_that_are_not_finite(self, kernel):
        inputs = placed(self.make(3, 20), kernel.device)
        inputs["grad"][:, :3] = torch.tensor([math.nan, math.inf, -math.inf])
        finite = inputs | {"x_adv": inputs["x_adv"].clone(), "grad": inputs["grad"].nan_to_num()}
        self.call(self.fused, inputs), self.compare(finite)
        assert torch.equal(inputs["x_adv"], finite["x_adv"])

    def test_a_point_inside_keeps_its_exact_values(self, kernel):
        inputs = placed(self.make(4, 70), kernel.device)
        start = inputs["x_adv"].clamp_(0, 1).clone()
        inputs["step_size"].zero_(), inputs["eps"].fill_(math.inf)
        self.call(self.fused, inputs)
        assert torch.equal(inputs["x_adv"], start)

    def test_no_budget_gives_the_clean_point(self, kernel):
        inputs = placed(self.make(4, 70), kernel.device)
        inputs["eps"].zero_()
        self.call(self.fused, inputs)
        assert torch.equal(inputs["x_adv"], inputs["x"])

    def test_wrong_sizes_are_named(self):
        for name, value in itertools.product(["step_size", "eps"], [-1.0, math.nan]):
            self.refuses(name, self.make(1, 4) | {name: torch.tensor([value])})


class TestL1(SparseTester):
    fused = staticmethod(l1_step_)
    reference = staticmethod(reference.l1_step_)
    slack = 4.0

    def make(self, batch, width):
        # The last feature to move inherits the rounding of the whole step, so that stays short.
        sizes = {"step_size": 0.1 * min(width, 100), "eps": 0.2 * width, "stride": 1.0}
        return self.rows(batch, width) | {
            name: most * (0.05 + torch.rand(batch)) for name, most in sizes.items()
        }

    def kernel_settings(self):
        return ()

    def test_known_projection(self, kernel):
        # The first is held by its bound, so only the others pay.
        found = self.stepped(kernel, [2.0, 0.1, 0.55], [0.9, 0.5, 0.5], [0, 0, 0], 0, 0.3, 0)
        assert found == pytest.approx([1.0, 0.3, 0.5])

    @pytest.mark.parametrize(
        ("stride", "expected"), [(9, [1, 1, 0.2, 0.8, 0.5]), (0.2, [1, 1, 0.3, 0.7, 0.7])]
    )
    def test_known_steps(self, kernel, stride, expected):
        x = [1.0, 0.9, 0.5, 0.5, 0.5]
        found = self.stepped(kernel, x, x, [9, 3, -2, 2, 1], 0.7, 0.7, stride)
        assert found == pytest.approx(expected)

    def test_projection_is_the_nearest_point(self, kernel):
        """No point of the region lies beyond the plane through the result: not even the best."""

        @given(seed=seeds, width=st.sampled_from([3, 40, 300]), size=st.sampled_from([1, 30]))
        def check(seed, width, size):
            torch.manual_seed(seed)
            start, x, _, _, eps, _ = placed(self.make(3, width), kernel.device).values()
            start, eps = x + size * (start - x), eps / 4
            nearest, farthest = start.clone(), x.clone()
            l1_step_(nearest, x, x, 0 * eps, eps, eps)
            reference.l1_step_(farthest, x, start - nearest, eps, eps, eps)
            assert ((nearest - x).abs().sum(1) <= eps * (1 + 1e-6) + 1e-6).all()
            beyond = ((start - nearest) * (farthest - nearest)).sum(1)
            assert (beyond <= 1e-5 * size**2 * width).all()

        check()

    def test_a_tiny_ball_far_from_the_point(self, kernel):
        found = self.stepped(kernel, [1e6, 9e5], [0, 0], [0, 0], 0, 1e-3, 0, bounds=None)
        assert found == pytest.approx([1e-3, 0])


class TestL0(SparseTester):
    fused = staticmethod(l0_step_)
    reference = staticmethod(reference.l0_step_)

    def make(self, batch, width):
        # Few enough that float32 and float64 rank the pixels at the cut alike.
        eps = min(width, 200) * torch.rand(batch)
        return self.rows(batch, width) | {"step_size": 2 * torch.rand(batch), "eps": eps}

    def kernel_settings(self):
        return (2,)

    @pytest.mark.parametrize(("channels", "pixels"), [(3, 64), (3, 37), (5, 1)])
    def test_pixels_match_the_reference(self, kernel, channels, pixels):
        inputs = placed(self.make(5, channels * pixels), kernel.device)
        inputs["eps"] /= channels
        upper = 1 + torch.rand(1, channels * pixels, device=kernel.device)
        mask = torch.rand_like(inputs["x"]) < 0.7
        self.compare(inputs, channels=channels, bounds=(0, upper), mask=mask)

    def test_projection_is_the_nearest_point(self, kernel):
        start, x, grad, size, eps = placed(self.make(20, 6), kernel.device).values()
        found = start.clone()
        l0_step_(found, x, grad, 0 * size, eps)
        subsets = torch.tensor([*itertools.product([False, True], repeat=6)], device=x.device)
        distances = (torch.where(subsets[:, None], start.clamp(0, 1), x) - start).norm(dim=2)
        least = distances.masked_fill(subsets.sum(1, keepdim=True) > eps, math.inf).amin(0)
        assert ((found != x).sum(1) <= eps).all()
        torch.testing.assert_close((found - start).norm(dim=1), least)

    @pytest.mark.parametrize("width", [5, 64, 1001])
    def test_the_first_of_equal_features_are_kept(self, kernel, width):
        start = [0.5] * (width - 1) + [0.75]
        found = self.stepped(kernel, start, [0] * width, [0] * width, 0, 3.9)
        assert found == [0.5, 0.5] + [0] * (width - 3) + [0.75]

    def test_bounds_that_leave_out_zero(self, kernel):
        found = self.stepped(kernel, [3, 3, 3], [3, 3, 3], [1, -3, 2], 9, 2, bounds=(2, 4))
        assert found == [3, 2, 4]

    def test_wrong_channels_are_named(self):
        self.refuses("channels", self.make(2, 4), channels=3)
