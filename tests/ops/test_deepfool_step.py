from typing import ClassVar

import pytest
import torch
from hypothesis import strategies as st

from robustkernels.ops.deepfool_step import deepfool_step_
from robustkernels.reference import deepfool_step as reference
from tests.ops.iterate_tester import IterateTester
from tests.ops.tester import placed

each_norm = pytest.mark.parametrize("norm", ["l2", "linf"])


class TestDeepFool(IterateTester):
    fused = staticmethod(deepfool_step_)
    reference = staticmethod(reference.deepfool_step_)
    options: ClassVar = {"extra": 1e-3}
    option_strategy = st.fixed_dictionaries(
        {"norm": st.sampled_from(["l2", "linf"]), "inward": st.booleans()}
    )

    def make(self, batch, width):
        return {
            "x_adv": (1.4 * torch.rand(batch, width) - 0.2).clamp(0, 1),
            "normals": torch.randn(batch, 3, width),
            "gaps": torch.rand(batch, 3),
        }

    def kernel_settings(self):
        return "l2", 0.02, 0.0, False

    @each_norm
    @pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
    def test_lands_on_the_nearest_boundary(self, kernel, norm, scale):
        x, normals, gaps = placed(self.make(5, 40), kernel.device).values()
        x_adv = x.clone()
        deepfool_step_(x_adv, normals * scale, gaps * scale, norm=norm, overshoot=0, bounds=None)
        left = gaps - (normals @ (x_adv - x)[..., None])[..., 0]
        torch.testing.assert_close(left.amin(1), torch.zeros_like(left[:, 0]), atol=1e-5, rtol=0)

    @each_norm
    def test_stays_without_a_gradient(self, kernel, norm):
        x, normals, gaps = placed(self.make(2, 8), kernel.device).values()
        x_adv = x.clone()
        assert not deepfool_step_(x_adv, 0 * normals, gaps, norm=norm, extra=0.1).any()
        assert torch.equal(x_adv, x)

    def test_wrong_settings_are_named(self):
        self.refuses("norm", self.make(2, 4), norm="l1")
        self.refuses("overshoot", self.make(2, 4), overshoot=-1.0)
