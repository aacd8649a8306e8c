"""Keeps each finished chunk in a folder, so that an interrupted evaluation can go on."""

from pathlib import Path

import torch
from torch import Tensor

from robustkernels._utils.files import Location
from robustkernels.data.tensor_file import TensorFormat
from robustkernels.evaluation.chunk import ChunkResult
from robustkernels.evaluation.settings import Settings
from robustkernels.evaluation.stream import Chunk

_FORMAT = TensorFormat("robustkernels evaluation chunk", 1)
# A model is known by its logits, as it may be any function. Another device rounds them otherwise.
_FINGERPRINT_ROWS = 16
_SAME_LOGITS = 1e-3


class ChunkStore:
    def __init__(self, folder: Location, settings: Settings) -> None:
        self.folder = Path(folder).expanduser()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.settings = settings.record() | {"keep_examples": str(settings.keep_examples)}

    def save(self, chunk: Chunk, logits: Tensor, result: ChunkResult) -> None:
        record = {"settings": self.settings, "data": chunk.digest(), "result": result.record}
        _FORMAT.write(
            self._path(chunk), {"logits": logits[:_FINGERPRINT_ROWS], **result.examples}, record
        )

    def load(self, chunk: Chunk, logits: Tensor) -> ChunkResult | None:
        if not self._path(chunk).exists():
            return None
        tensors, record = _FORMAT.read(self._path(chunk))
        for name, value in self.settings.items():
            if (saved := record["settings"].get(name)) != value:
                raise self._mismatch(f"{name}={saved}, not {value}")
        if record["data"] != chunk.digest():
            raise self._mismatch("other data, or the same in another order")
        before, now = tensors.pop("logits").nan_to_num(0, 0, 0), logits[:_FINGERPRINT_ROWS].cpu()
        slack = _SAME_LOGITS * float(before.abs().max())
        if before.shape != now.shape or not torch.allclose(
            now.nan_to_num(0, 0, 0), before, 0, slack
        ):
            raise self._mismatch("another model")
        return ChunkResult(record["result"], tensors)

    def _path(self, chunk: Chunk) -> Path:
        return self.folder / f"from-{chunk.first_index:09d}.safetensors"

    def _mismatch(self, difference: str) -> ValueError:
        return ValueError(
            f"evaluate: {self.folder} holds a run with {difference}; resume in a new folder"
        )
