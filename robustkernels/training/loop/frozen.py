"""Keeps the layers that the user has frozen out of train mode."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.optim import Optimizer

from robustkernels._utils.modules import SET_APART, in_mode, set_mode


@contextmanager
def in_train_mode(model: nn.Module, frozen: Iterable[nn.Module]) -> Iterator[None]:
    with in_mode(model, training=True):
        for layer in frozen:
            set_mode(layer, False)
        yield


def trained_weights(optimizer: Optimizer) -> set[Tensor]:
    return {w for group in optimizer.param_groups for w in group["params"] if w.requires_grad}


def frozen_layers(model: nn.Module, optimizer: Optimizer) -> dict[nn.Module, bool]:
    """Those with statistics and no weight that is trained, and (True) those set to eval mode.

    A whole block in eval mode whose weights are trained is only as it was loaded, and trains.
    """
    trained, frozen = trained_weights(optimizer), {}

    def visit(layer: nn.Module, parent_trains: bool, is_fixed: bool) -> None:
        weights, children = list(layer.parameters()), list(layer.children())
        is_fixed = trained.isdisjoint(weights) if weights else is_fixed
        stands_out = not layer.training and (parent_trains or SET_APART in vars(layer))
        is_set_apart = stands_out and (is_fixed or not children)
        if is_set_apart or (is_fixed and list(layer.buffers(recurse=False))):
            frozen[layer] = is_set_apart
            return
        for child in children:
            visit(child, layer.training, is_fixed)

    visit(model, False, False)
    return frozen


def leave_in_eval_mode(model: nn.Module, frozen: dict[nn.Module, bool]) -> None:
    """That hides which layers the user had set to eval mode, so they are marked for later runs."""
    set_mode(model, False)
    for layer in model.modules():
        vars(layer).pop(SET_APART, None)
        if frozen.get(layer):
            vars(layer)[SET_APART] = True
