import math

import pytest
import torch

from benches.ops.contenders import each_contender, each_shape, forward_and_backward

SHAPES = [(128, 512), (256, 2048), (1024, 2048)]
BEYOND_CACHE = (16384, 2048)


def features_of(shape, device):
    return {name: torch.randn(shape, device=device) for name in ("features", "reference")}


@each_contender
@each_shape([*SHAPES, BEYOND_CACHE])
def test_feature_kl(measure, device, shape, contender):
    if shape == BEYOND_CACHE and device.type != "cuda":
        pytest.skip("this shape measures a GPU's memory bandwidth")
    call = forward_and_backward("feature_kl", contender, features_of(shape, device), ["features"])
    # Both inputs are read twice, and one gradient is written.
    measure(call, "feature_kl", shape, contender, moved=5 * 4 * math.prod(shape))


@each_contender
@each_shape(SHAPES)
def test_information_bottleneck_loss(measure, device, shape, contender):
    op = "information_bottleneck_loss"
    inputs = {
        "logits": torch.randn(shape[0], 10, device=device),
        "labels": torch.randint(10, shape[:1], device=device),
    } | features_of(shape, device)
    call = forward_and_backward(op, contender, inputs, ["logits", "features"], beta=1e-3)
    measure(call, op, shape, contender)
