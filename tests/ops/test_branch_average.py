import math

import torch

import robustkernels as rk
from tests.ops.tester import BranchTests, OpTester, assert_identical, placed


class TestBranchAverage(BranchTests, OpTester):
    name = "branch_average"
    reduces = False

    def make(self, batch, width, branches=3):
        return {"logits": torch.randn(batch, branches, width)}

    def kernel_arguments(self, inputs):
        return inputs["logits"], False

    def test_is_the_log_of_the_mean_softmax(self, kernel):
        logits = torch.tensor([[[0.5, 0.25, 0.25], [0.1, 0.1, 0.8]]], device=kernel.device).log()
        expected = torch.tensor([[0.3, 0.175, 0.525]])
        torch.testing.assert_close(rk.branch_average(logits).exp().cpu(), expected)

    def test_classes_that_underflow_keep_their_digits(self, kernel):
        inputs = self.make(3, 70)
        inputs["logits"][..., 0] += 200
        inputs["logits"] = (inputs["logits"] * 64).round() / 64
        value, _ = self.compare(placed(inputs, kernel.device))
        assert value[:, 1:].max() < -190 and value.isfinite().all()

    def test_class_masked_in_one_branch(self, kernel):
        inputs = self.make(3, 10)
        inputs["logits"][:, 0, 4] = -math.inf
        value, _ = self.compare(placed(inputs, kernel.device))
        assert value.isfinite().all()

    def test_is_a_leaf_for_fx(self):
        traced = torch.fx.symbolic_trace(lambda a, b: rk.branch_average([a, b]))
        assert rk.branch_average in [node.target for node in traced.graph.nodes]
        a, b = torch.randn(2, 4, 10)
        assert_identical(traced(a, b), rk.branch_average([a, b]))
