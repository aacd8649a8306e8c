"""Keeps each finished chunk in a folder, so that an interrupted evaluation can go on."""

import re
from pathlib import Path

import torch
from torch import Tensor

from robustkernels._utils.files import Location
from robustkernels._utils.identity import check_same
from robustkernels.data.tensor_file import TensorFormat
from robustkernels.evaluation.chunks import Chunk, ChunkResult
from robustkernels.evaluation.fingerprint import Fingerprint
from robustkernels.evaluation.settings import PROTOCOLS, Settings

_FORMAT = TensorFormat("robustkernels evaluation chunk", 2)
_LOGIT_ROWS = 16
_EXAMPLES = ("images", "adversarial")


class ChunkStore:
    def __init__(self, folder: Location, settings: Settings, model: Fingerprint) -> None:
        self.folder, self._model = Path(folder).expanduser(), model
        self.folder.mkdir(parents=True, exist_ok=True)
        self._settings = settings.identity()
        self._logits: dict[int, Tensor] = {}

    def load(self, chunk: Chunk, all_logits: Tensor, is_random: bool) -> ChunkResult | None:
        """Every chunk comes here, with its clean logits, before it is saved."""
        # A model with a generator of its own never gives the same logits again.
        logits = all_logits[: _LOGIT_ROWS if self._model.responses else 0].to("cpu", copy=True)
        if not self._path(chunk).exists():
            self._logits[chunk.first_index] = logits
            return None
        tensors, record = _FORMAT.read(self._path(chunk))
        examples = {name: tensors.pop(name) for name in _EXAMPLES if name in tensors}
        owner = f"evaluate: resume in a new folder, as the run in {self.folder}"
        # An earlier schedule's chunk is kept, and the report then names that schedule too.
        saved = record["settings"] | {
            "protocol": re.sub(
                r"robustkernels schedule \d+", PROTOCOLS["schedule"], record["settings"]["protocol"]
            )
        }
        check_same(saved, self._settings, owner)
        if record["data"] != chunk.digest():
            raise ValueError(f"{owner} has other data, or the same in another order")
        present = Fingerprint(self._model.digests, {"logits": logits, **self._model.responses})
        if part := Fingerprint(record.get("model", {}), tensors).difference(present):
            raise ValueError(f"{owner} has another model, which differs in its {part}")
        result = record["result"]
        if not is_random and not _could_predict(all_logits, result["samples"]["clean_prediction"]):
            raise ValueError(f"{owner} has another model, which differs in its predictions")
        if "model" not in record:  # Version 1, in which only Square was black-box.
            result["evidence"]["black_box"] = result["samples"]["stage"].count("square")
            result["protocol"] = record["settings"]["protocol"]
        return ChunkResult(result, examples)

    def save(self, chunk: Chunk, result: ChunkResult) -> None:
        record = {"settings": self._settings, "data": chunk.digest(), "model": self._model.digests}
        tensors = {"logits": self._logits.pop(chunk.first_index), **self._model.responses}
        _FORMAT.write(
            self._path(chunk), tensors | result.examples, record | {"result": result.record}
        )

    def _path(self, chunk: Chunk) -> Path:
        return self.folder / f"from-{chunk.first_index:09d}.safetensors"


def _could_predict(logits: Tensor, classes: list[int]) -> bool:
    """Up to another device's rounding. Version 1 stored some class for a NaN."""
    logits, predicted = logits.cpu(), torch.tensor(classes)
    lags = logits.amax(1) - logits.gather(1, predicted.clamp_min(0)[:, None])[:, 0]
    is_nan = logits.isnan().any(1)
    return not ((lags > 0.01 * logits.abs().amax(1)) | (~is_nan & (predicted < 0))).any()
