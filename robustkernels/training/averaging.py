"""An exponential moving average of a model."""

import copy

import torch
from torch import Tensor, nn

from robustkernels._utils.modules import unwrap_model
from robustkernels._utils.torch_private import lerp_all_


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
        self.model = copy.deepcopy(self._source).eval()

    @torch.no_grad()
    def update(self) -> None:
        means, latest = [], []
        for mean, tensor in zip(_tensors(self.model), _tensors(self._source), strict=True):
            if mean.is_floating_point():
                means.append(mean)
                latest.append(tensor)
            else:
                mean.copy_(tensor)
        decay = min(self.decay, (1 + self.updates) / (10 + self.updates))
        lerp_all_(means, latest, 1 - decay)
        self.updates += 1


def _tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]
