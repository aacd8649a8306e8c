import math
from typing import ClassVar

import torch
from hypothesis import strategies as st

from robustkernels.ops import penalty_step as ops
from robustkernels.reference import penalty_step as reference
from tests.ops.iterate_tester import IterateTester
from tests.ops.tester import placed


def make(batch, width, **states):
    x = torch.rand(batch, width)
    return {
        "x_adv": (x + 0.1 * torch.randn_like(x)).clamp(0, 1),
        "x": x,
        "grad": torch.randn_like(x),
        **{name: fill(x) for name, fill in states.items()},
        "best": torch.rand_like(x),
        "best_size": torch.where(torch.arange(batch) % 4 < 2, math.inf, 0.0),
        "success": torch.arange(batch) % 2 == 0,
        "c": 2 * torch.rand(batch),
    }


class PenaltyTester(IterateTester):
    def test_only_a_smaller_success_is_kept(self, kernel):
        inputs = placed(self.make(4, 20), kernel.device)
        before = {name: value.clone() for name, value in inputs.items()}
        size, distance = self.call(self.fused, inputs)
        assert torch.equal(inputs["best"], torch.cat([before["x_adv"][:1], before["best"][1:]]))
        assert size.tolist() == [distance[0], math.inf, 0, 0]

    def test_huge_gradients_leave_the_state_finite(self, kernel):
        inputs = placed(self.make(4, 20), kernel.device)
        inputs["grad"] = inputs["grad"].sign() * 3e38
        self.call(self.fused, inputs)
        assert all(value.isfinite().all() for value in inputs.values() if value.dim() == 2)


class TestCarliniWagner(PenaltyTester):
    fused = staticmethod(ops.carlini_wagner_step_)
    reference = staticmethod(reference.carlini_wagner_step_)
    options: ClassVar = {"lr": 0.1, "step": 3}
    option_strategy = st.fixed_dictionaries({"step": st.sampled_from([0, 7, 5000])})

    def make(self, batch, width):
        fills = {"latent": lambda x: 3 * torch.randn_like(x), "mean": torch.randn_like}
        return make(batch, width, **fills, square=lambda x: 0.5 + torch.rand_like(x))

    def kernel_settings(self):
        return 0.1, 3

    def test_follows_torchs_adam(self, kernel):
        inputs = placed(self.make(3, 20), kernel.device, torch.float64)
        inputs["mean"].zero_(), inputs["square"].zero_(), inputs["success"].zero_()
        latent = inputs["latent"].clone().requires_grad_()
        inputs["x_adv"] = (latent.detach().tanh() + 1) / 2
        adam = torch.optim.Adam([latent], lr=0.1)
        for step in range(5):
            point = (latent.tanh() + 1) / 2
            margin = (inputs["grad"] * point).sum(1)
            adam.zero_grad()
            ((point - inputs["x"]).square().sum() - inputs["c"] @ margin).backward()
            adam.step()
            self.call(self.fused, inputs, step=step)
        torch.testing.assert_close(inputs["x_adv"], (latent.detach().tanh() + 1) / 2)

    def test_wrong_settings_are_named(self):
        self.refuses("lr", self.make(2, 4), lr=-1.0)
        self.refuses("step", self.make(2, 4), step=-1)


class TestEad(PenaltyTester):
    fused = staticmethod(ops.ead_step_)
    reference = staticmethod(reference.ead_step_)
    options: ClassVar = {"lr": 0.05, "beta": 0.03, "momentum": 0.6}
    option_strategy = st.fixed_dictionaries({"rule": st.sampled_from(["elastic_net", "l1"])})

    def make(self, batch, width):
        return make(batch, width, shrunk=torch.rand_like)

    def kernel_settings(self):
        return 0.05, 0.03, 0.6, "l1"

    def test_small_changes_shrink_to_exactly_nothing(self, kernel):
        inputs = placed(self.make(4, 20), kernel.device)
        self.call(self.fused, inputs, beta=5.0)
        assert torch.equal(inputs["shrunk"], inputs["x"])

    def test_wrong_settings_are_named(self):
        self.refuses("beta", self.make(2, 4), beta=-1.0)
        self.refuses("rule", self.make(2, 4), rule="l0")
