"""Augmentation of a whole batch at once, on its device."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Augment:
    """Moves each image by up to ``shift`` pixels along each axis, and fills the gap with zeros.

    Args:
        shift: the most pixels that an image moves by.
        flip: also mirror each image left to right, with probability 1/2.
    """

    shift: int = 0
    flip: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.shift, int) or self.shift < 0:
            raise ValueError(f"Augment: shift must be a count of pixels, got {self.shift!r}")

    def __call__(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """An augmented copy of a batch.

        Args:
            x: ``[B, C, H, W]``.
            generator: draws the moves, on any device; by default, torch's own.
        """
        if not (self.shift or self.flip):
            return x
        if x.ndim != 4:
            raise ValueError(f"Augment: x must be [B, C, H, W], got {list(x.shape)}")
        count, _, height, width = x.shape
        if self.shift >= min(height, width):
            raise ValueError(
                f"Augment: a shift of {self.shift} can leave nothing of a {height}x{width} image"
            )

        def draw(choices: int) -> Tensor:
            device = x.device if generator is None else generator.device
            return torch.randint(choices, (count,), generator=generator, device=device).to(x.device)

        padded = F.pad(x, [self.shift] * 4)
        views = torch.stack([padded, padded.flip(3)]) if self.flip else padded[None]
        # Every crop of every view, without a copy, so that one gather makes the batch.
        crops = views.unfold(3, height, 1).unfold(4, width, 1)
        offsets = 2 * self.shift + 1
        images = torch.arange(count, device=x.device)
        return crops[draw(len(views)), images, :, draw(offsets), draw(offsets)]
