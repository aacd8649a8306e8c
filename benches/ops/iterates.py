"""Times the attacks' own ops beside a plain float32 formula, eager and compiled."""

import torch

from benches.ops.contenders import each_shape

each_row_shape = each_shape([(128, 784), (128, 3072), (16, 150_528)])


def batch_of(shape, contender):
    return (0 if contender == "empty" else shape[0], *shape[1:])


def checked_call(contender, fused, plain, tensors):
    """A call to time, once the two agree on their results and on what they write."""
    torch.compiler.reset()
    versions = {"eager": plain, "compiled": torch.compile(plain, fullgraph=True, dynamic=False)}
    function = versions.get(contender, fused)
    if contender != "empty":
        found, expected = ([tensor.clone() for tensor in tensors] for _ in range(2))
        torch.testing.assert_close(
            (function(*found), found), (plain(*expected), expected), atol=1e-4, rtol=1e-3
        )
    return lambda: function(*tensors)
