"""Seeds that depend only on a place in a job, so that a checkpoint need hold no generator."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_for(*place: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=8).digest(), "little")


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch on the CPU and on `device`, Python and NumPy, then puts their states back."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # torch.manual_seed would also reseed the GPUs that this job does not use.
    accelerators = [] if device.type == "cpu" else [device]
    try:
        random.seed(seed)
        np.random.seed((seed >> 32) or seed)
        with torch.random.fork_rng(accelerators, device_type=device.type):
            torch.default_generator.manual_seed(seed)
            for accelerator in accelerators:
                state = torch.Generator(accelerator).manual_seed(seed).get_state()
                torch.get_device_module(accelerator).set_rng_state(state, accelerator)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
