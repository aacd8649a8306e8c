"""Input normalisation as a layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Normalize(nn.Module):
    """``(x - mean) / std`` along dimension 1 of a batch of images, signals or rows.

    ``nn.Sequential(Normalize(mean, std), model)`` takes images in [0, 1], so that an attack's
    ``eps`` and ``bounds`` are in pixel units.

    Args:
        mean: a number, or one for each channel or feature.
        std: the same, above 0.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, mean: float | Sequence[float] | Tensor, std: float | Sequence[float] | Tensor
    ) -> None:
        super().__init__()
        means, stds = _per_channel(mean), _per_channel(std)
        if len(means) != len(stds) and 1 not in (len(means), len(stds)):
            raise ValueError(f"Normalize: mean has {len(means)} channels, std has {len(stds)}")
        if not means.isfinite().all():
            raise ValueError(f"Normalize: mean must be finite, got {mean}")
        if not (stds.isfinite() & (stds > 0)).all():
            raise ValueError(f"Normalize: std must be positive and finite, got {std}")
        self.arguments = dict(mean=means.flatten().tolist(), std=stds.flatten().tolist())
        self.register_buffer("mean", means)
        self.register_buffer("std", stds)

    def forward(self, x: Tensor) -> Tensor:
        shape = [-1] + [1] * (x.dim() - 2)  # Without a branch, which a trace could not follow.
        return (x - torch.reshape(self.mean, shape)) / torch.reshape(self.std, shape)


def _per_channel(values: float | Sequence[float] | Tensor) -> Tensor:
    tensor = torch.as_tensor(values, dtype=torch.get_default_dtype())
    return tensor.detach().reshape(-1, 1, 1).clone()
