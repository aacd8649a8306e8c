"""A run's files: its last and its best checkpoint, and its metrics."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from robustkernels._utils.distributed import Ranks
from robustkernels._utils.files import Location, replacing
from robustkernels._utils.identity import check_same
from robustkernels._utils.modules import copy_model
from robustkernels.models import load_checkpoint, save_checkpoint
from robustkernels.training.loop.constants import (
    Digests,
    check_constants,
    check_normalisation,
    constants_of,
)
from robustkernels.training.loop.packing import pack, unpack
from robustkernels.training.loop.run_identity import RunIdentity
from robustkernels.training.loop.state import State

LAST, BEST, METRICS = "last.safetensors", "best.safetensors", "metrics.jsonl"
RUN_FILES = (LAST, BEST, METRICS)
_LOCK = ".lock"
_VERSION = 2


def check_free(folder: Path, resume: bool) -> bool:
    """Raises if a run would replace a file that is not its own. Returns whether it goes on."""
    found = [name for name in RUN_FILES if os.path.lexists(folder / name)]
    if found and LAST not in found:
        raise FileExistsError(f"fit: a run would replace {folder / found[0]}; name another folder")
    if found and not resume:
        raise FileExistsError(
            f"fit: {folder} holds a run already; resume that one, or name another folder"
        )
    return bool(found)


@contextmanager
def removed_if_refused(paths: Sequence[Path], has_begun: Callable[[], bool]) -> Iterator[None]:
    """After an error before a run has begun, removes those files and folders that are new."""
    new = {p for path in paths for p in (path, *path.parents) if not os.path.lexists(p)}
    try:
        yield
    except Exception:
        for path in [] if has_begun() else sorted(new, reverse=True):
            with suppress(OSError):
                path.rmdir() if path.is_dir() else path.unlink()
        raise


class RunFolder:
    """Only rank 0 touches the files, so machines need no shared disk."""

    def __init__(self, path: Location, identity: RunIdentity, ranks: Ranks) -> None:
        self.path, self._ranks = Path(path).expanduser(), ranks
        self._identity, self._settings = identity, {} if ranks.rank else identity.record()
        self._constants: Digests | None = None

    @contextmanager
    def opened(self, state: State, resume: bool, has_begun: Callable[[], bool]) -> Iterator[None]:
        """Locks the folder, and with ``resume`` brings ``state`` to its last checkpoint."""
        is_first = self._ranks.rank == 0
        paths = [self.path / name for name in (_LOCK, *RUN_FILES)] if is_first else []
        with ExitStack() as stack:
            stack.enter_context(removed_if_refused(paths[:1], has_begun))
            self._ranks.on_first(lambda: self._lock(stack))
            # Only under the lock, or another process's files would count as new.
            stack.enter_context(removed_if_refused(paths[1:], has_begun))
            if saved := self._ranks.on_first(lambda: self._claim(state, resume)):
                state.load_state_dict(*saved)
                self._ranks.on_first(lambda: self._write_metrics(state))
            else:
                self.save(state)
            yield

    def save(self, state: State, *, as_best: bool = False) -> None:
        self._ranks.on_first(lambda: self._write(state, as_best))

    def _lock(self, stack: ExitStack) -> None:
        from filelock import FileLock, Timeout

        lock = self.path / _LOCK
        if lock.is_symlink() or (lock.exists() and lock.stat().st_size):  # Locking empties it.
            raise FileExistsError(f"fit: {lock} is not a run's lock; name another folder")
        self.path.mkdir(parents=True, exist_ok=True)
        try:  # The system frees the lock if the process is killed.
            stack.enter_context(FileLock(lock, timeout=0))
        except Timeout:
            raise FileExistsError(f"fit: another process is training in {self.path}") from None

    def _claim(self, state: State, resume: bool) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        saved = self._read(state) if check_free(self.path, resume) else None
        for name in RUN_FILES:
            for draft in self.path.glob(f".{name}.*.part"):  # Left by a kill during a write.
                draft.unlink()
        return saved

    def _read(self, state: State) -> tuple[dict[str, Tensor], dict[str, Any]]:
        path, describe = self.path / LAST, f"fit: the run in {self.path}"
        # A copy takes the weights, so that a refused checkpoint leaves the caller's model alone.
        model, metadata, extra = load_checkpoint(path, copy_model(state.final_model))
        record = metadata.get("training", {})
        if record.get("version") not in (1, _VERSION) or "state" not in record:
            raise ValueError(f"fit: {path} holds no training state of version 1 or {_VERSION}")
        if record["version"] == 1:
            self._identity.check_version_1(record["settings"], describe)
        else:
            check_same(record["settings"], self._settings, describe)
        weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        saved, self._constants = unpack(record["state"], extra), record.get("constants")
        check_normalisation(state.model, saved["unaveraged"] or weights, describe)
        has_trained = bool(saved["history"] or saved["tally"]["batches"])
        check_constants(state, self._constants or {}, has_trained, describe)
        return weights, saved

    def _write(self, state: State, as_best: bool) -> None:
        record = {"version": _VERSION, "settings": self._settings}
        source = self._identity.loader.source
        save = partial(
            save_checkpoint,
            state.final_model,
            class_names=source.class_names,
            preprocessing=source.preprocessing,
        )
        # A kill between the files is harmless: the epoch is repeated, or the metrics are rewritten.
        if as_best:
            about = record | {"epoch": asdict(state.history[-1])}
            save(self.path / BEST, metadata={"training": about})
        extra: dict[str, Tensor] = {}
        self._constants = constants_of(state, self._constants)
        about = record | {"state": pack(state.state_dict(), "training", extra)}
        about["constants"] = self._constants
        save(self.path / LAST, metadata={"training": about}, extra=extra)
        self._write_metrics(state)

    def _write_metrics(self, state: State) -> None:
        lines = "".join(f"{json.dumps(asdict(epoch))}\n" for epoch in state.history).encode()
        path = self.path / METRICS
        if not path.exists() or path.read_bytes() != lines:
            with replacing(path) as file:
                file.write(lines)
