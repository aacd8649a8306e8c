"""A run's files: its last and its best checkpoint, and its metrics."""

import copy
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from robustkernels._utils.distributed import Ranks
from robustkernels._utils.files import Location, replacing
from robustkernels.models import load_checkpoint, save_checkpoint
from robustkernels.training.loop.packing import pack, unpack
from robustkernels.training.loop.state import State

LAST, BEST, METRICS = "last.safetensors", "best.safetensors", "metrics.jsonl"
_VERSION = 1


class RunFolder:
    """Only rank 0 touches the files, so machines need no shared disk."""

    def __init__(self, path: Location, settings: dict[str, Any], ranks: Ranks) -> None:
        self.path, self._ranks = Path(path).expanduser(), ranks
        self._settings = json.loads(json.dumps(settings))  # As they will be read back.

    @contextmanager
    def opened(self, state: State, resume: bool) -> Iterator[None]:
        """Locks the folder, and with ``resume`` brings ``state`` to its last checkpoint."""
        with ExitStack() as stack:
            saved = self._ranks.on_first(lambda: self._claim(stack, state, resume))
            if saved:
                state.restore(*saved)
            self.save(state)
            yield

    def save(self, state: State, *, as_best: bool = False) -> None:
        self._ranks.on_first(lambda: self._write(state, as_best))

    def _claim(
        self, stack: ExitStack, state: State, resume: bool
    ) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        from filelock import FileLock, Timeout

        self.path.mkdir(parents=True, exist_ok=True)
        try:  # The system frees the lock if the process is killed.
            stack.enter_context(FileLock(self.path / ".lock", timeout=0))
        except Timeout:
            raise FileExistsError(f"fit: another process is training in {self.path}") from None
        found = [name for name in (LAST, BEST, METRICS) if (self.path / name).exists()]
        if found and not resume:
            raise FileExistsError(
                f"fit: {self.path} holds a run already; resume that one, or name another folder"
            )
        for name in (LAST, BEST, METRICS):
            for draft in self.path.glob(f".{name}.*.part"):  # Left by a kill during a write.
                draft.unlink()
        return self._read(state) if found else None

    def _read(self, state: State) -> tuple[dict[str, Tensor], dict[str, Any]]:
        path = self.path / LAST
        # A copy takes the weights, so that a refused checkpoint leaves the caller's model alone.
        model, metadata, extra = load_checkpoint(path, copy.deepcopy(state.product))
        record = metadata.get("training", {})
        if record.get("version") != _VERSION or "state" not in record:
            raise ValueError(f"fit: {path} holds no training state of version {_VERSION}")
        for name, value in self._settings.items():
            if (saved := record["settings"].get(name)) != value:
                raise ValueError(f"fit: the run in {self.path} has {name} = {saved}, not {value}")
        weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        return weights, unpack(record["state"], extra)

    def _write(self, state: State, as_best: bool) -> None:
        record = {"version": _VERSION, "settings": self._settings}
        # A kill between the files is harmless: the epoch is repeated, or the metrics are rewritten.
        if as_best:
            about = record | {"epoch": asdict(state.history[-1])}
            save_checkpoint(state.product, self.path / BEST, metadata={"training": about})
        extra: dict[str, Tensor] = {}
        about = record | {"state": pack(state.besides_product(), "training", extra)}
        save_checkpoint(state.product, self.path / LAST, metadata={"training": about}, extra=extra)
        with replacing(self.path / METRICS) as file:
            file.writelines(f"{json.dumps(asdict(epoch))}\n".encode() for epoch in state.history)
