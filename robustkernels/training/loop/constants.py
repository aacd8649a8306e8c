"""The tensors of a model that a run leaves as they are, so that a resume can see others."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from robustkernels._utils.identity import digest
from robustkernels.data.classes import listed
from robustkernels.models import Normalize
from robustkernels.training.loop.frozen import trained_weights
from robustkernels.training.loop.state import State

Digests = Mapping[str, str]


def constants_of(state: State, before: Digests | None = None) -> Digests:
    """Digests of the buffers and frozen weights, or those of `before` that still hold."""
    trained = trained_weights(state.optimizer)
    tensors = dict(state.model.named_parameters()) | dict(state.model.named_buffers())
    if before is None:
        return {name: digest(tensor) for name, tensor in tensors.items() if tensor not in trained}
    return {n: found for n, found in before.items() if n in tensors and digest(tensors[n]) == found}


def check_constants(state: State, saved: Digests, has_trained: bool, describe: str) -> None:
    """Those that a checkpoint holds may only have been drawn anew, so they get a warning."""
    same, stored = constants_of(state, saved), state.model.state_dict()
    buffers = dict(state.model.named_buffers())
    # Until a batch has run, a buffer that will change looks like a constant.
    others = [name for name in saved if name not in same and (has_trained or name not in buffers)]
    if unsaved := [name for name in others if name in buffers and name not in stored]:
        raise ValueError(
            f"{describe} has other values in {listed(unsaved)}, which no checkpoint holds "
            "(persistent=False); build the model with the run's values"
        )
    if others:
        warnings.warn(
            f"{describe} has other values in {listed(others, 3)}, which it does not train. They "
            "replace the model's; to train with the model's own, name another folder",
            stacklevel=2,
        )


def check_normalisation(model: nn.Module, saved: Mapping[str, Tensor], describe: str) -> None:
    """It is a setting, though it lies among the weights."""
    for prefix, layer in model.named_modules():
        for name, now in layer.named_buffers(prefix) if isinstance(layer, Normalize) else ():
            if not torch.allclose(before := saved.get(name, now).cpu(), now.cpu()):
                values = [
                    ", ".join(f"{v:.6g}" for v in t.flatten().tolist()) for t in (before, now)
                ]
                raise ValueError(f"{describe} has {name} = {values[0]:.100}, not {values[1]:.100}")
