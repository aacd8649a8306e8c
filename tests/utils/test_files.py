import os
import stat

import pytest
import torch

from robustkernels._utils.files import replacing
from robustkernels.data import load_npz, save_npz

OURS = b'{"format": "ours"}'


def write(path, content=OURS + b"2"):
    with replacing(path, "ours") as file:
        file.write(content)


def test_a_link_stays_and_its_file_keeps_its_permissions(tmp_path):
    write(real := tmp_path / ("long" * 60), OURS + b"1")
    real.chmod(0o640)
    (link := tmp_path / "link").symlink_to(real)
    write(link)
    assert link.is_symlink() and real.read_bytes() == OURS + b"2"
    assert stat.S_IMODE(real.stat().st_mode) == 0o640


def test_a_pipe_is_written_through(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    save_npz(pipe, torch.ones(1, 2), [3])
    (tmp_path / "read.npz").write_bytes(os.read(reader, 4096))
    os.close(reader)
    assert pipe.is_fifo() and load_npz(tmp_path / "read.npz").labels.tolist() == [3]


@pytest.mark.parametrize(
    ("content", "mode", "cause"),
    [
        (b"notes on ours", 0o600, "is kept"),
        (b'{"runs": [%s]}' % OURS, 0o600, "is kept"),
        (b"report.json\0\0" + OURS, 0o600, "is kept"),
        (b"%PDF /Creator (ours) /Creator (TeX)", 0o600, "is kept"),
        (OURS, 0o400, "read-only"),
    ],
)
def test_a_foreign_or_protected_file_is_kept(content, mode, cause, tmp_path):
    (path := tmp_path / "file").write_bytes(content)
    path.chmod(mode)
    with pytest.raises(OSError, match=cause):
        write(path)
    assert path.read_bytes() == content and list(tmp_path.iterdir()) == [path]
