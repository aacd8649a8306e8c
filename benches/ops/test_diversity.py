import pytest
import torch

from benches.ops.contenders import BRANCH_SHAPES, each_contender, each_shape, forward_and_backward


@each_contender
@each_shape(BRANCH_SHAPES)
@pytest.mark.parametrize("op", ["ensemble_diversity_loss", "logdet_diversity"])
def test_diversity(measure, device, op, shape, contender):
    inputs = {
        "logits": torch.randn(shape, device=device),
        "labels": torch.randint(shape[2], shape[:1], device=device),
    }
    measure(forward_and_backward(op, contender, inputs, ["logits"]), op, shape, contender)
