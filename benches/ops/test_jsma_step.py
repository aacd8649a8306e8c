from functools import partial

import torch

from benches.ops.contenders import each_contender
from benches.ops.iterates import batch_of, checked_call, each_row_shape
from robustkernels.ops.jsma_step import jsma_step_


def plain(x_adv, x, grad):
    saliency, chosen = (grad * ((x_adv == x) & (x < 1))).topk(2)
    moved = x_adv.gather(1, chosen) + 0.5 * (saliency > 0)
    x_adv.scatter_(1, chosen, moved.clamp_(max=1))
    return saliency[:, 0] > 0


@each_contender
@each_row_shape
def test_jsma_step(measure, device, shape, contender):
    x = torch.rand(batch_of(shape, contender), device=device)
    tensors = x.clone(), x, torch.randn_like(x)
    call = checked_call(contender, partial(jsma_step_, theta=0.5), plain, tensors)
    measure(call, "jsma_step_", shape, contender)
