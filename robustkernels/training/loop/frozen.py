"""Keeps the layers that the user has frozen out of train mode."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.optim import Optimizer

from robustkernels._utils.modules import in_mode, set_mode


@contextmanager
def in_train_mode(model: nn.Module, frozen: list[nn.Module]) -> Iterator[None]:
    with in_mode(model, training=True):
        for layer in frozen:
            set_mode(layer, False)
        yield


def trained_weights(optimizer: Optimizer) -> set[Tensor]:
    return {w for group in optimizer.param_groups for w in group["params"] if w.requires_grad}


def frozen_layers(model: nn.Module, optimizer: Optimizer) -> list[nn.Module]:
    """Those with statistics and no weight that is trained, and those that were set to eval mode.

    A whole block in eval mode whose weights are trained is only as it was loaded, and trains.
    """
    trained = trained_weights(optimizer)

    def visit(layer: nn.Module, parent_trains: bool, is_fixed: bool) -> Iterator[nn.Module]:
        weights, children = list(layer.parameters()), list(layer.children())
        is_fixed = trained.isdisjoint(weights) if weights else is_fixed
        is_set_apart = parent_trains and not layer.training and (is_fixed or not children)
        if is_set_apart or (is_fixed and list(layer.buffers(recurse=False))):
            yield layer
            return
        for child in children:
            yield from visit(child, layer.training, is_fixed)

    return list(visit(model, False, False))
