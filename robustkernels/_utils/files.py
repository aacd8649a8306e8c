"""Writes files so that a crash, or a slip in a path, loses nothing."""

import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

Location = str | os.PathLike[str]

_SEARCHED_BYTES = 1 << 22  # At each end of a file, for its kind.
_MARKS = (
    rb'\{\s*"format":\s*"KIND"',  # JSON
    rb'.{4}\0{4}\{"__metadata__":.*"format":"KIND"',  # safetensors
    rb"PK\x03\x04.*KIND\Z",  # A zip file's comment
    rb"\x08.*KIND",  # ONNX
    rb"(?:\x89PNG|\xff\xd8|RIFF|II\*|MM\0\*|%PDF|%!PS).*KIND",  # Figures
    rb"<\?xml.{,2000}<dc:title>KIND<",  # SVG
)
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


@contextmanager
def replacing(path: Location, kind: str | None = None) -> Iterator[BinaryIO]:
    """A new file, which takes the place of ``path`` if the block ends without an error.

    It keeps the old file's permissions. A link, a pipe or a terminal is written through.

    Args:
        path: where to write. Missing folders are made.
        kind: a field's value in every file of this writer. A file without it is not replaced.
    """
    check_replaceable(path, kind)
    if is_stream(path):
        with Path(path).expanduser().open("ab") as file:
            yield file
        return
    target = Path(os.path.realpath(Path(path).expanduser()))
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:32]}.{uuid.uuid4().hex}.part")
    try:
        draft.touch(0o600 if target.exists() else 0o666, exist_ok=False)
        with draft.open("r+b") as file:
            if target.exists():
                _copy_permissions(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def check_replaceable(path: Location, kind: str | None = None) -> None:
    """Raises now what ``replacing`` would raise about the file that is at ``path``."""
    target = Path(path).expanduser()
    if is_stream(target) or not target.exists():
        if target.is_symlink() and os.path.islink(os.path.realpath(target)):
            raise OSError(f"cannot write {path}: it is a loop of links")
        return
    if not target.is_file():
        raise FileExistsError(f"cannot write {path}: it is a folder or a device; name a file")
    if not target.stat().st_mode & 0o222 or not os.access(target, os.W_OK):
        raise PermissionError(f"cannot write {path}: it is read-only")
    if kind and target.stat().st_size and not _holds(target, kind):
        raise FileExistsError(
            f"{path} exists and is not a {kind}, so it is kept: choose another name, or delete it"
        )


def is_stream(path: Location) -> bool:
    target = Path(path).expanduser()
    return target.is_fifo() or target.is_char_device() or str(target).startswith(_DESCRIPTORS)


def is_same_file(first: Location, second: Location) -> bool:
    """Also through links, and if neither exists yet."""
    one, other = (os.path.realpath(os.path.expanduser(path)) for path in (first, second))
    return one == other or (all(map(os.path.exists, (one, other))) and os.path.samefile(one, other))


def _holds(path: Path, kind: str) -> bool:
    """In the file's own header, and not in a user's notes, archive or collection of such files."""
    with path.open("rb") as file:
        ends = file.read(_SEARCHED_BYTES)
        file.seek(max(len(ends), path.stat().st_size - _SEARCHED_BYTES))
        ends += file.read()
    if ends.count(b"/Creator") > 1:  # A document that includes one of our figures.
        return False
    marks = (mark.replace(b"KIND", re.escape(kind.encode())) for mark in _MARKS)
    return kind.encode() in ends and any(re.match(mark, ends, re.DOTALL) for mark in marks)


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode)
    try:
        if status.st_gid != new.stat().st_gid:
            shutil.chown(new, group=status.st_gid)
        shutil.copystat(old, new)  # With access control lists.
    except OSError:  # The group may be another now, and it gets nothing.
        mode &= ~stat.S_IRWXG
    if stat.S_IMODE(new.stat().st_mode) != mode:
        with suppress(OSError):  # Some file systems have no modes.
            new.chmod(mode)
