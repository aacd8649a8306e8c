"""Training without a defence."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor, nn

from robustkernels.training.method import Method


class Standard(Method):
    """Cross-entropy on the clean batch."""

    def losses(self, model: nn.Module, x: Tensor, y: Tensor) -> Iterator[Tensor]:
        yield F.cross_entropy(model(x), y)
