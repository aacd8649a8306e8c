"""The processes that share an evaluation."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from torch import distributed

T = TypeVar("T")

# A rank that has finished waits for the slowest, which can take far longer than a training step.
_PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    group: Any = None

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value, self.group)
        return values

    def check_same(self, value: object, message: str) -> None:
        if any(other != value for other in self.gather(value)):
            raise ValueError(message)


@contextmanager
def joined_ranks(share: bool) -> Iterator[Ranks]:
    """The ranks of the default process group, which is started if torchrun has left it to us."""
    if not (share and distributed.is_available()):
        yield Ranks()
        return
    is_launched = distributed.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1
    if is_launched and not distributed.is_initialized():
        distributed.init_process_group("gloo")
        atexit.register(_leave)
    if not distributed.is_initialized() or distributed.get_world_size() == 1:
        yield Ranks()
        return
    group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size(), group)
    finally:
        distributed.destroy_process_group(group)


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
