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
from robustkernels._utils.identity import check_same
from robustkernels.models import load_checkpoint, save_checkpoint
from robustkernels.training.loop.packing import pack, unpack
from robustkernels.training.loop.run_identity import RunIdentity
from robustkernels.training.loop.state import State

LAST, BEST, METRICS = "last.safetensors", "best.safetensors", "metrics.jsonl"
_VERSION = 2


class RunFolder:
    """Only rank 0 touches the files, so machines need no shared disk."""

    def __init__(self, path: Location, identity: RunIdentity, ranks: Ranks) -> None:
        self.path, self._ranks = Path(path).expanduser(), ranks
        self._identity, self._settings = identity, identity.record()

    @contextmanager
    def opened(self, state: State, resume: bool) -> Iterator[None]:
        """Locks the folder, and with ``resume`` brings ``state`` to its last checkpoint."""
        with ExitStack() as stack:
            saved = self._ranks.on_first(lambda: self._claim(stack, state, resume))
            if saved:
                state.load_state_dict(*saved)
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
        model, metadata, extra = load_checkpoint(path, copy.deepcopy(state.final_model))
        record = metadata.get("training", {})
        if record.get("version") not in (1, _VERSION) or "state" not in record:
            raise ValueError(f"fit: {path} holds no training state of version 1 or {_VERSION}")
        if record["version"] == 1:
            self._identity.check_version_1(record["settings"], f"fit: the run in {self.path}")
        else:
            check_same(record["settings"], self._settings, f"fit: the run in {self.path}")
        weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        return weights, unpack(record["state"], extra)

    def _write(self, state: State, as_best: bool) -> None:
        record = {"version": _VERSION, "settings": self._settings}
        # A kill between the files is harmless: the epoch is repeated, or the metrics are rewritten.
        if as_best:
            about = record | {"epoch": asdict(state.history[-1])}
            save_checkpoint(state.final_model, self.path / BEST, metadata={"training": about})
        extra: dict[str, Tensor] = {}
        about = record | {"state": pack(state.state_dict(), "training", extra)}
        save_checkpoint(
            state.final_model, self.path / LAST, metadata={"training": about}, extra=extra
        )
        with replacing(self.path / METRICS) as file:
            file.writelines(f"{json.dumps(asdict(epoch))}\n".encode() for epoch in state.history)
