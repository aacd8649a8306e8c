import torch

from benches.ops.contenders import BRANCH_SHAPES, each_contender, each_shape, forward_and_backward


@each_contender
@each_shape(BRANCH_SHAPES)
def test_branch_average(measure, device, shape, contender):
    inputs = {"logits": torch.randn(shape, device=device)}
    call = forward_and_backward("branch_average", contender, inputs, ["logits"])
    measure(call, "branch_average", shape, contender)
