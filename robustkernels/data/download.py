"""Fetches a data set's files."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from robustkernels._utils.files import replacing

_TIMEOUT = 30  # Seconds of silence.
_BLOCK_BYTES = 1 << 16


@dataclass(frozen=True)
class Download:
    """The files under ``url`` with the MD5 of each, and the ``subfolder`` that they belong in."""

    url: str
    checksums: Mapping[str, str]
    subfolder: str = ""

    def fetch(self, folder: Path, *, progress: bool = True) -> None:
        """Fetches the files that are not there yet."""
        for name, md5 in self.checksums.items():
            if not (path := folder / self.subfolder / name).exists():
                _download(self.url + name, path, md5, progress)


def _download(url: str, path: Path, md5: str, progress: bool) -> None:
    from http.client import HTTPException
    from urllib.request import urlopen

    from tqdm.auto import tqdm

    digest = hashlib.md5(usedforsecurity=False)
    try:
        with urlopen(url, timeout=_TIMEOUT) as response, replacing(path) as file:
            size = response.length
            with tqdm(
                desc=path.name, total=size, unit="B", unit_scale=True, disable=not progress
            ) as bar:
                while block := response.read(_BLOCK_BYTES):
                    digest.update(block)
                    bar.update(file.write(block))
            if digest.hexdigest() != md5:
                raise OSError(
                    f"it is truncated or not the published file: {file.tell()} bytes came, "
                    f"with the MD5 {digest.hexdigest()} in place of {md5}"
                )
    except (OSError, HTTPException) as error:
        raise OSError(f"cannot download {url} to {path}: {error}") from error
