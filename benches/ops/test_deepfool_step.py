import torch

from benches.ops.contenders import each_contender, each_shape
from benches.ops.iterates import batch_of, checked_call
from robustkernels.ops.deepfool_step import deepfool_step_


def plain(x_adv, normals, gaps):
    lengths = torch.linalg.vector_norm(normals, dim=2)
    distance, nearest = (gaps / lengths).min(1)
    chosen = torch.arange(len(gaps), device=gaps.device), nearest
    x_adv.addcmul_(normals[chosen], (1.02 * distance / lengths[chosen])[:, None]).clamp_(0, 1)
    return lengths


@each_contender
@each_shape([(128, 9, 784), (128, 2, 3072), (16, 2, 150_528)])
def test_deepfool_step(measure, device, shape, contender):
    normals = torch.randn(batch_of(shape, contender), device=device)
    tensors = torch.rand_like(normals[:, 0]), normals, torch.rand_like(normals[..., 0])
    call = checked_call(contender, deepfool_step_, plain, tensors)
    measure(call, "deepfool_step_", shape, contender)
