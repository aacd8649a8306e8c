"""Random numbers that depend on a seed, a purpose and a sample's index, and on nothing else."""

import hashlib
import math

import torch
from torch import Tensor

# SplitMix64's constants (Steele et al., 2014), as signed words.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def derived_seed(*parts: object) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def draw_seed(generator: torch.Generator | None) -> int:
    device = generator.device if generator else "cpu"
    return int(torch.randint(2**62, (), generator=generator, device=device))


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
