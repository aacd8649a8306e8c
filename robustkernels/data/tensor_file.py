"""Safetensors files whose header names their format and version, and holds a JSON record."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from robustkernels._utils.files import Location, replacing


def is_safetensors(path: Location) -> bool:
    """Such a file starts with the length of its JSON header."""
    source = Path(path).expanduser()
    if not source.is_file():
        raise FileNotFoundError(f"{source} is not a file")
    with source.open("rb") as file:
        return file.read(9)[5:] == b"\0\0\0{"


def read_tensors(path: Location) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the header of any safetensors file."""
    from safetensors import SafetensorError, safe_open

    source = Path(path).expanduser()
    try:
        with safe_open(source, "pt") as file:
            # Copies, so that nothing stays mapped to a file that may be replaced.
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
            return tensors, file.metadata() or {}
    except SafetensorError as error:
        raise ValueError(f"{source} is not a whole safetensors file ({error})") from error


@dataclass(frozen=True)
class TensorFormat:
    name: str
    version: int

    def write(self, path: Location, tensors: Mapping[str, Tensor], record: Any) -> None:
        from safetensors.torch import save

        # Copies, as safetensors refuses tensors that share memory or are not contiguous.
        layout = torch.contiguous_format
        dense = {
            k: v.detach().to("cpu", memory_format=layout, copy=True) for k, v in tensors.items()
        }
        header = {"format": self.name, "version": str(self.version), "record": json.dumps(record)}
        with replacing(path, self.name) as file:
            file.write(save(dense, header))

    def read(self, path: Location) -> tuple[dict[str, Tensor], Any]:
        tensors, header = read_tensors(path)
        return tensors, self.record(header, path)

    def record(self, header: Mapping[str, str], path: Location) -> Any:
        if header.get("format") != self.name or "record" not in header:
            raise ValueError(f"{path} is a safetensors file, but not a {self.name}")
        if header.get("version") not in [str(n) for n in range(1, self.version + 1)]:
            raise ValueError(
                f"{path} is a {self.name} of version {header.get('version')}, "
                f"and this release reads up to version {self.version}"
            )
        try:
            return json.loads(header["record"])
        except ValueError as error:
            raise ValueError(f"{path} is damaged: its record is not JSON ({error})") from error
