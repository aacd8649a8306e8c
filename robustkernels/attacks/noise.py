"""The source of every attack's random numbers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robustkernels._utils.seeds import seed_for

# SplitMix64's constants (Steele et al., 2014), as signed words.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))

_NUMBERS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Noise:
    """Random rows for the samples of a batch. A sample's never depend on which others are left.

    Args:
        like: rows [B, D] whose dtype and device the noise takes.
        generator: where the numbers come from; by default, torch's global generator.
        keys: each sample's place in a data set. With them, a number depends on ``seed``, its
            purpose and that place alone, however the data is batched.
        seed: goes with ``keys``.
    """

    like: Tensor
    generator: torch.Generator | None = None
    keys: Tensor | None = None
    seed: int = 0

    def draw(self, samples: Tensor, purpose: object, width: int, normal: bool = False) -> Tensor:
        """A row for each sample, uniform in (-1, 1).

        Args:
            samples: rows of the batch.
            purpose: a name, or a tuple of names and numbers, that no other draw has.
            width: the numbers in a row.
            normal: whether to draw from the standard normal distribution instead.
        """
        if self.keys is not None:
            rows = keyed_uniform(self._seed_of(purpose), self.keys[samples], width).to(self.like)
            return rows.erfinv_().mul_(math.sqrt(2)) if normal else rows
        generator, count = self.generator, len(self.like)
        rows = self.like.new_empty(count, width, device=(generator or self.like).device)
        rows = (
            rows.normal_(generator=generator)
            if normal
            else rows.uniform_(-1, 1, generator=generator)
        )
        return rows.to(self.like) if len(samples) == count else rows.to(self.like)[samples]

    def common(self, purpose: object, *shape: int) -> Tensor:
        """Numbers in [0, 1) for all the samples together.

        Args:
            purpose: as in ``draw``.
            shape: of the result.
        """
        generator = self.generator
        if self.keys is not None:
            generator = torch.Generator().manual_seed(self._seed_of(purpose))
        device = (generator or self.like).device
        return torch.rand(shape, generator=generator, device=device).to(self.like.device)

    def each_common(self, purposes: Sequence[object], *shape: int) -> Iterator[Tensor]:
        """``common`` for each purpose. A copy to a GPU waits for it, so several go at once.

        Args:
            purposes: as in ``draw``.
            shape: of each result.
        """
        is_on_host = self.keys is not None or self.generator is not None
        source = replace(self, like=torch.empty(0, device="cpu")) if is_on_host else self
        size = max(_NUMBERS_AT_ONCE // math.prod(shape), 8)
        for first in range(0, len(purposes), size):
            block = [source.common(each, *shape) for each in purposes[first : first + size]]
            yield from torch.stack(block).to(self.like)

    def reseeded(self, *place: object) -> "Noise":
        """Keyed noise for another round of the same attacks.

        Args:
            place: tells that round from others.
        """
        return replace(self, seed=seed_for(*place))

    def _seed_of(self, purpose: object) -> int:
        return seed_for(self.seed, purpose) >> 1


def keyed_uniform(seed: int, keys: Tensor, width: int) -> Tensor:
    """For each int64 key, a row of `width` numbers in (-1, 1), of 16 bits and never 0."""
    counters = torch.arange(math.ceil(width / 4), device=keys.device) * _STRIDE
    words = _mixed(_mixed(keys * _STRIDE + seed)[:, None] + counters)
    return words.view(torch.int16)[:, :width].float().add_(0.5).div_(2**15)


def _mixed(words: Tensor) -> Tensor:
    for shift, factor in _ROUNDS:
        high_bits = (words >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        words = high_bits.bitwise_xor_(words).mul_(factor)
    return words
