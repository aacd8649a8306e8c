"""Sizes past which data is refused at once, before it takes the machine's memory."""

from pathlib import Path

MOST_CLASSES = 100_000
LARGEST_SIZE = 4096  # Pixels along each side of a resized image.
MOST_ARRAY_VALUES = 2**32
MOST_FILE_BYTES = 2**28  # Of one unpacked file of a named set. The largest real one has 155 MB.


def check_file_size(path: Path, size: int) -> None:
    if size > MOST_FILE_BYTES:
        raise ValueError(f"{path} unpacks to over {MOST_FILE_BYTES:,} bytes, so it is not that set")
