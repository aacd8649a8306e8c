"""An exponential moving average of a model."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from robustkernels._utils.modules import copy_model, in_mode, unwrap_model
from robustkernels._utils.torch_private import hooks_of, lerp_all_

_SINGULAR_VECTORS = ("._u", "._v", "weight_u", "weight_v")
_POWER_ITERATIONS = 2


class WeightAverage:
    """``self.model`` follows the weights and BatchNorm statistics of ``model``, at each ``update``.

    Update n decays by at most (1 + n) / (10 + n), so that the first weights are soon forgotten.

    Args:
        model: what is trained.
        decay: the part of the average that an update keeps.
    """

    def __init__(self, model: nn.Module, decay: float = 0.999) -> None:
        if not 0 < decay < 1:
            raise ValueError(f"WeightAverage: decay must be between 0 and 1, not {decay}")
        self.decay, self.updates = decay, 0
        self._source = unwrap_model(model)
        self.model = copy_model(self._source).eval()
        self._spectral = [f for layer in self.model.modules() for f in _power_iterations(layer)]

    @torch.no_grad()
    def update(self) -> None:
        """Take in the model's present weights."""
        means, latest = [], []
        for (name, mean), (_, tensor) in zip(
            *map(_tensors, (self.model, self._source)), strict=True
        ):
            if tensor.requires_grad or name.rpartition(".")[2].startswith("running_"):
                means.append(mean)
                latest.append(tensor)
            elif not (self._spectral and name.endswith(_SINGULAR_VECTORS)):
                mean.copy_(tensor)  # A count, a frozen weight, or a constant that may be infinite.
        decay = min(self.decay, (1 + self.updates) / (10 + self.updates))
        lerp_all_(means, latest, 1 - decay)
        self.updates += 1
        for iterate in self._spectral * _POWER_ITERATIONS:
            iterate()


def _tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]


def _power_iterations(layer: nn.Module) -> list[Callable[[], object]]:
    """The mean of singular vectors is not that of the mean weight, so the average finds its own."""
    hooks = [hook for hook in hooks_of(layer) if isinstance(hook, SpectralNorm)]
    found: list[Callable[[], object]] = [partial(h.compute_weight, layer, True) for h in hooks]

    def evaluate() -> None:
        with in_mode(layer, training=True):
            layer()

    if isinstance(layer, ParametrizationList) and any(hasattr(part, "_u") for part in layer):
        found.append(evaluate)
    return found if any(weight.requires_grad for weight in layer.parameters(False)) else []
