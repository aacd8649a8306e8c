"""Random numbers that depend only on a place in the run, so a checkpoint need hold none."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from robustkernels.models.seeding import seeded


def seed_for(*place: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=8).digest(), "little")


@contextmanager
def seeded_at(device: torch.device, *place: object) -> Iterator[None]:
    """Seeds torch, and also Python and NumPy, which a data set's transforms may draw from."""
    seed, python_state, numpy_state = seed_for(*place), random.getstate(), np.random.get_state()
    try:
        random.seed(seed)
        np.random.seed(seed >> 32)
        with seeded(seed, device):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
