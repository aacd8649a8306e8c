"""The versions of an op that are timed side by side."""

import pytest
import torch

import robustkernels as rk
from robustkernels.ops import baselines

BRANCH_SHAPES = [(128, 3, 10), (1024, 3, 10), (128, 3, 100), (4096, 8, 100), (256, 4, 1000)]
# "empty" is the fused op on a batch of no samples: the cost of the path alone.
each_contender = pytest.mark.parametrize("contender", ["fused", "empty", "eager", "compiled"])


def each_shape(shapes):
    return pytest.mark.parametrize("shape", shapes, ids=lambda shape: "x".join(map(str, shape)))


def version_of(op, contender):
    if contender in ("fused", "empty"):
        return getattr(rk, op)
    if contender == "eager":
        return getattr(baselines, op)
    torch.compiler.reset()
    return torch.compile(getattr(baselines, op), fullgraph=True, dynamic=False)


def forward_and_backward(op, contender, inputs, trained, **options):
    """A call to time, once its results agree with the reference. `trained` get gradients."""

    if contender == "empty":
        inputs = {name: value[:0] for name, value in inputs.items()}
    function, tensors = version_of(op, contender), list(inputs.values())
    upstream = torch.ones_like(getattr(rk, op)(*tensors, **options))
    leaves = [inputs[name].requires_grad_() for name in trained]

    def run(function):
        value = function(*tensors, **options)
        # No graph outlives the call, so none ties the leaves to a stream before a capture.
        return value.detach(), *torch.autograd.grad(value, leaves, upstream)

    expected = run(getattr(rk.reference, op))
    tolerance = 1e-4 if contender == "fused" else 1e-2  # The plain formulas lose digits.
    for found, exact in zip(run(function), expected, strict=True):
        assert contender == "empty" or (found - exact).norm() <= tolerance * exact.norm()
    return lambda: run(function)
