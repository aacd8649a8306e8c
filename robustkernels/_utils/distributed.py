"""The processes that share a job."""

import atexit
import functools
import os
import pickle
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from torch import distributed

T = TypeVar("T")

MEETING_SECONDS = 30.0
# A rank that has finished waits for the slowest, which can take far longer than a training step.
_PATIENCE = timedelta(days=7)
_POLL_SECONDS = 0.01
_own_lone_jobs: list[str] = []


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

    def each(self, action: Callable[[], T]) -> list[T]:
        """Every rank's result of `action`. If it raises on any rank, all raise."""
        with self.failing_together():
            result = action()
        return self.gather(result)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block, which must need no other rank, raises on any rank, all raise."""
        try:
            yield
        except Exception as error:
            self.gather(_portable(error) if self.count > 1 else None)
            raise
        for failure in self.gather(cast(Exception | None, None)):
            if failure is not None:
                raise failure

    def on_first(self, action: Callable[[], T]) -> T:
        """Runs `action` on rank 0 alone. Every rank gets its result, or raises its error."""
        return cast(T, self.each(lambda: None if self.rank else action())[0])

    def sum(self, values: Sequence[float]) -> Sequence[float]:
        if self.count == 1:
            return values
        total = torch.tensor(values, dtype=torch.float64, device="cpu")
        distributed.all_reduce(total, group=self.group)
        return total.tolist()


@contextmanager
def joined_ranks(
    share: bool,
    job: str = "evaluate",
    *,
    option: str = "share",
    may_go_alone: bool = True,
    seconds: float | None = None,
) -> Iterator[Ranks]:
    """The ranks of the default process group, which is started if torchrun has left it to us.

    Args:
        share: False gives this rank alone.
        job: ranks meet only for a job of the same name, which messages begin with.
        option: the caller's name for `share`.
        may_go_alone: what a rank does if the others have not come in time: go on alone with a
            warning, or raise.
        seconds: how long it waits for them; by default `MEETING_SECONDS`.
    """
    (store, rank, count), seconds = _find_store(share), seconds or MEETING_SECONDS
    if count == 1:
        yield Ranks()
        return
    # While this rank may be busy alone, the others wait for it at their next job.
    with _announced(store, job, may_go_alone or not share):
        if not (share and _meet(store, job, rank, count, seconds, patient=not may_go_alone)):
            missing = f"{job}: the other ranks did not make this call within {seconds:g} s"
            advice = f"Pass {option}=False where a rank works alone"
            if share and not may_go_alone:
                raise RuntimeError(
                    f"{missing}. {advice}; if they are only slow, call "
                    "torch.distributed.barrier() first"
                )
            if share:
                warnings.warn(f"{missing}, so rank {rank} goes on alone. {advice}", stacklevel=4)
            yield Ranks()
            return
    _start_group()
    group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
    try:
        yield Ranks(rank, count, group)
    finally:
        distributed.destroy_process_group(group)


def _find_store(share: bool) -> tuple[Any, int, int]:
    """Where the ranks can leave word for each other, this rank, and their number."""
    if not distributed.is_available():
        return None, 0, 1
    is_launched = distributed.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1
    if is_launched and not distributed.is_initialized():
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            return _launchers_store()
        if share:
            _start_group()
    if not distributed.is_initialized():
        return None, 0, 1
    world: Any = distributed.group.WORLD
    return _ours(world.get_group_store()), world.rank(), world.size()


@functools.cache
def _launchers_store() -> tuple[Any, int, int]:
    store, rank, count = next(distributed.rendezvous("env://"))  # type: ignore[attr-defined]
    return _ours(store), rank, count


def _ours(store: Any) -> Any:
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # The store outlives a restart.
    return distributed.PrefixStore(f"robustkernels/{attempt}", store)  # type: ignore[attr-defined]


@contextmanager
def _announced(store: Any, job: str, is_lone: bool) -> Iterator[None]:
    if not is_lone:
        yield
        return
    store.add("lone jobs", 1)
    _own_lone_jobs.append(job)
    try:
        yield
    finally:
        _own_lone_jobs.pop()
        with suppress(distributed.DistError):  # The store's host may have ended meanwhile.
            store.add("lone jobs", -1)


def _meet(store: Any, job: str, rank: int, count: int, seconds: float, patient: bool) -> bool:
    """Whether all ranks came. No collective is used, as the others may be in one of their own.

    One key holds the number of the meeting and the ranks that wait for it, and changes atomically.
    So either all ranks see it take place, or a rank that gives up leaves no trace.
    """
    key, me, joined = f"meeting/{job}", str(rank), None
    deadline = time.monotonic() + seconds
    store.compare_set(key, "", "0")
    while True:
        state = store.get(key).decode()
        number, *waiting = state.split()
        if joined not in (None, number):
            return True
        others = [other for other in waiting if other != me]
        if patient and store.add("lone jobs", 0) > len(_own_lone_jobs):
            deadline = time.monotonic() + seconds
        if len(others) == count - 1:
            if _replace(store, key, state, str(int(number) + 1)):
                return True
        elif joined is None:
            joined = (
                number if _replace(store, key, state, " ".join([number, *others, me])) else None
            )
        elif time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        elif _replace(store, key, state, " ".join([number, *others])):
            return False


def _replace(store: Any, key: str, old: str, new: str) -> bool:
    return bool(store.compare_set(key, old, new).decode() == new)


def _start_group() -> None:
    if not distributed.is_initialized():
        distributed.init_process_group("gloo")
        atexit.register(_leave)


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
