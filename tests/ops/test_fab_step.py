import math

import pytest
import torch
from hypothesis import strategies as st

from robustkernels.ops.fab_step import fab_step_
from robustkernels.reference import fab_step as reference
from tests.ops.iterate_tester import IterateTester
from tests.ops.tester import placed

each_norm = pytest.mark.parametrize("norm", ["l2", "linf"])
PROJECTION = {"overshoot": 0.0, "most_bias": 0.0}


class TestFab(IterateTester):
    fused = staticmethod(fab_step_)
    reference = staticmethod(reference.fab_step_)
    option_strategy = st.fixed_dictionaries(
        {"norm": st.sampled_from(["l2", "linf"]), "most_bias": st.sampled_from([0.1, 1.0])}
    )

    def make(self, batch, width):
        x = (1.4 * torch.rand(batch, width) - 0.2).clamp(0, 1)
        return {
            "x_adv": (x + 0.1 * torch.randn(batch, width)).clamp(0, 1),
            "x": x,
            "normal": torch.randn(batch, width) * (torch.rand(batch, width) < 0.9),
            "margin": 0.05 * width * torch.randn(batch),
        }

    def call(self, op, inputs, **options):
        assert op(*inputs.values(), **options) is None
        return ()

    def kernel_settings(self):
        return "linf", 0.05, 0.1

    @pytest.mark.parametrize(
        ("norm", "margin", "expected"),
        [
            ("linf", -0.5, [1.0, 0.2, 0.5]),
            ("linf", 0.3, [0.8, 0.6, 0.5]),
            ("l2", -0.05, [0.92, 0.49, 0.5]),
            ("l2", -0.5, [1.0, 0.2, 0.5]),
            ("linf", -9.0, [1.0, 0.0, 0.5]),
            ("l2", -9.0, [1.0, 0.0, 0.5]),
        ],
    )
    def test_known_projections(self, kernel, norm, margin, expected):
        x, normal = torch.tensor([[[0.9, 0.5, 0.5]], [[2.0, -1.0, 0.0]]], device=kernel.device)
        x_adv = x.clone()
        fab_step_(x_adv, x, normal, x.new_tensor([margin]), norm=norm, **PROJECTION)
        assert x_adv[0].tolist() == pytest.approx(expected, abs=1e-6)

    @each_norm
    @pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
    def test_lands_on_the_plane_however_uneven_the_normal(self, kernel, norm, scale):
        start, x, normal, _ = placed(self.make(5, 300), kernel.device).values()
        normal *= torch.logspace(0, -6, 300, device=kernel.device)
        margin = -0.99 * (normal * ((normal > 0).float() - start)).sum(1)  # Nearly out of reach.
        x_adv = start.clone()
        fab_step_(x_adv, x, normal * scale, margin * scale, norm=norm, **PROJECTION)
        torch.testing.assert_close((normal * (x_adv - start)).sum(1), -margin, rtol=1e-5, atol=0)

    @each_norm
    def test_stays_without_a_normal_or_a_margin(self, kernel, norm):
        start, x, normal, margin = placed(self.make(2, 8), kernel.device).values()
        x_adv = start.clone()
        fab_step_(x_adv, start, 0 * normal, margin, norm=norm)
        fab_step_(x_adv, x, normal, margin * math.nan, norm=norm)
        assert torch.equal(x_adv, start)

    def test_wrong_settings_are_named(self):
        self.refuses("norm", self.make(2, 4), norm="l1")
        self.refuses("overshoot", self.make(2, 4), overshoot=-1.0)
        self.refuses("most_bias", self.make(2, 4), most_bias=2.0)
