"""The processes that train one model together."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar, cast

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from robustkernels._utils.distributed import Ranks
from robustkernels._utils.modules import device_of
from robustkernels._utils.torch_private import broadcast_coalesced
from robustkernels.training.methods.passes import parallel_wrapper

T = TypeVar("T")


def from_leader(ranks: Ranks, action: Callable[[], T]) -> T:
    """Runs ``action`` on rank 0 alone. Every rank gets its result, or raises its error."""
    if ranks.count == 1:
        return action()
    outcome: list[object] = [None, None]
    if ranks.rank == 0:
        try:
            outcome[0] = action()
        except Exception as error:
            outcome[1] = error
    distributed.broadcast_object_list(outcome, 0, ranks.group)
    if isinstance(outcome[1], Exception):
        raise outcome[1]
    return cast(T, outcome[0])


def summed(ranks: Ranks, values: Sequence[float]) -> Sequence[float]:
    if ranks.count == 1:
        return values
    total = torch.tensor(values, dtype=torch.float64)
    distributed.all_reduce(total, group=ranks.group)
    return total.tolist()


@contextmanager
def in_parallel(model: nn.Module, ranks: Ranks) -> Iterator[nn.Module]:
    """``model`` in DistributedDataParallel, unless it is alone or in one already."""
    if ranks.count == 1 or parallel_wrapper(model) is not None:
        yield model
        return
    device = device_of(model)
    if device.type != "cuda":
        yield DistributedDataParallel(model)
        return
    with torch.cuda.device(device):
        group = distributed.new_group(backend="nccl")
        yield DistributedDataParallel(model, [device], process_group=group)
        distributed.destroy_process_group(group)


def share_buffers(model: nn.Module) -> None:
    """Gives every rank the BatchNorm statistics of rank 0.

    The wrapper does so only before its own forward pass, which the next attack precedes.
    """
    wrapper = parallel_wrapper(model)
    if wrapper is not None and (buffers := list(wrapper.module.buffers())):
        broadcast_coalesced(wrapper.process_group, buffers, wrapper.broadcast_bucket_size, 0)
