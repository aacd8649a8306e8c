"""The processes that train one model together."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from robustkernels._utils.distributed import Ranks
from robustkernels._utils.modules import device_of, in_mode
from robustkernels._utils.torch_private import broadcast_coalesced
from robustkernels.engine.backends import without_cudnn
from robustkernels.training.methods.passes import logits_model, parallel_wrapper


@contextmanager
def in_parallel(model: nn.Module, ranks: Ranks, x: Tensor) -> Iterator[nn.Module]:
    """``model`` in DistributedDataParallel, unless it is alone or in one already."""
    if ranks.count == 1 or parallel_wrapper(model) is not None:
        yield model
        return
    device = device_of(model)
    unused = _has_unused_weights(model, x)
    if device.type != "cuda":
        yield DistributedDataParallel(model, find_unused_parameters=unused)
        return
    with torch.cuda.device(device):
        group = distributed.new_group(backend="nccl")
        yield DistributedDataParallel(
            model, [device], process_group=group, find_unused_parameters=unused
        )
        distributed.destroy_process_group(group)


def _has_unused_weights(model: nn.Module, x: Tensor) -> bool:
    """Such as an auxiliary head's, for whose gradients the wrapper would wait."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    with in_mode(model, training=False), without_cudnn():  # Its RNNs have no eval backward.
        total = logits_model(model, x)(x).sum()
    return any(slope is None for slope in torch.autograd.grad(total, weights, allow_unused=True))


def broadcast_buffers(model: nn.Module) -> None:
    """Gives every rank the BatchNorm statistics of rank 0.

    The wrapper does so only before its own forward pass, which the next attack precedes.
    """
    wrapper = parallel_wrapper(model)
    if wrapper is not None and (buffers := list(wrapper.module.buffers())):
        broadcast_coalesced(wrapper.process_group, buffers, wrapper.broadcast_bucket_size, 0)
