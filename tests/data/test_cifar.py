import os
import pickle
import struct
import tarfile
from typing import ClassVar

import numpy as np
import pytest
import torch

from robustkernels.data import load_cifar10, load_cifar100

PIXELS = np.random.default_rng(0).integers(256, size=(3, 3072), dtype=np.uint8)
IMAGES = torch.from_numpy(PIXELS).view(3, 3, 32, 32) / 255
COARSE, FINE = [19, 0, 7], [99, 1, 50]


class Python2Pickler(pickle._Pickler):
    """Writes bytes with Python 2's string instructions, as the published files have them."""

    def save_string(self, value):
        short = len(value) < 256
        head = b"U" + bytes([len(value)]) if short else b"T" + struct.pack("<i", len(value))
        self.write(head + value)
        self.memoize(value)

    dispatch: ClassVar = pickle._Pickler.dispatch | {bytes: save_string}


def write_pickle(path, pixels=PIXELS, **labels):
    labels = labels or dict(fine_labels=FINE, coarse_labels=COARSE)
    batch = {
        b"filenames": [b"a.png"] * 3,
        **{k.encode(): v for k, v in labels.items()},
        b"data": pixels,
    }
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        Python2Pickler(file, 2).dump(batch)


def write_cifar100(root, version):
    folder = root / f"cifar-100-{version}"
    folder.mkdir()
    for part in ("train", "test"):
        if version == "python":
            write_pickle(folder / part)
        else:
            np.column_stack([COARSE, FINE, PIXELS]).astype(np.uint8).tofile(folder / f"{part}.bin")
    return folder


def pack(folder):
    archive = folder.parent / "packed" / f"{folder.name}.tar.gz"
    archive.parent.mkdir()
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, folder.name)
    return archive


@pytest.mark.parametrize("version", ["binary", "python"])
def test_each_version_is_read_from_its_folder_its_parent_and_its_archive(tmp_path, version):
    folder = write_cifar100(tmp_path, version)
    archive = pack(folder)
    for place in (folder, tmp_path, archive.parent):
        train, test = load_cifar100(place)
        assert torch.equal(train.images, IMAGES) and test.labels.tolist() == FINE
        assert load_cifar100(place, coarse=True).train.labels.tolist() == COARSE
    assert list(archive.parent.iterdir()) == [archive]


@pytest.mark.parametrize("order", ["C", "F"])
def test_pickles_give_what_torchvision_reads_from_them(tmp_path, monkeypatch, order):
    cifar = pytest.importorskip("torchvision").datasets.cifar
    folder = tmp_path / cifar.CIFAR10.base_folder
    for n, (name, _) in enumerate(cifar.CIFAR10.train_list + cifar.CIFAR10.test_list):
        write_pickle(folder / name, np.asarray(PIXELS + n, order=order), labels=[n, 9, 0])
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": []}))
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)
    for ours, train in zip(load_cifar10(tmp_path), (True, False), strict=True):
        theirs = cifar.CIFAR10(tmp_path, train)
        assert torch.equal(ours.images, torch.from_numpy(theirs.data).permute(0, 3, 1, 2) / 255)
        assert ours.labels.tolist() == theirs.targets


def test_nothing_in_a_pickle_is_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = write_cifar100(tmp_path, "python")
    write_pickle(folder / "test", MakesFolder())
    with pytest.raises(ValueError, match="no array of as many images"):
        load_cifar100(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_text("<html>"), "another data set"),
        (lambda path: write_pickle(path, labels=FINE), "named 'coarse_labels'"),
        (lambda path: write_pickle(path, PIXELS[:2]), "3 labels, but no array"),
        (lambda path: write_pickle(path, coarse_labels=[1], fine_labels=FINE), "differ in length"),
        (lambda path: write_pickle(path, coarse_labels=[1, 1, 257], fine_labels=FINE), "indices"),
        (lambda path: write_pickle(path, coarse_labels=[20] * 3, fine_labels=FINE), "out of range"),
    ],
)
def test_a_bad_pickle_is_named(tmp_path, spoil, cause):
    spoil(write_cifar100(tmp_path, "python") / "test")
    with pytest.raises(ValueError, match=f"cifar-100-python.test is .*{cause}"):
        load_cifar100(tmp_path)


@pytest.mark.parametrize(
    "spoil",
    [lambda raw: raw[:-2000], lambda raw: b"<html>", lambda raw: raw[:-8] + bytes(4) + raw[-4:]],
    ids=["truncated", "not gzip", "wrong checksum"],
)
def test_a_bad_archive_is_named(tmp_path, spoil):
    archive = pack(write_cifar100(tmp_path, "binary"))
    archive.write_bytes(spoil(archive.read_bytes()))
    with pytest.raises(ValueError, match=r"binary\.tar\.gz is truncated or damaged"):
        load_cifar100(archive.parent)


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no train\.bin or train in"):
        load_cifar100(tmp_path)
    folder = write_cifar100(tmp_path, "python")
    (folder / "test").unlink()
    with pytest.raises(FileNotFoundError, match=r"no test in .*cifar-100-python"):
        load_cifar100(tmp_path)
    with pytest.raises(ValueError, match=r"tar\.gz holds no test"):
        load_cifar100(pack(folder).parent)


def test_the_published_sample(shared_dir):
    folder = shared_dir / "data" / "cifar100-sample"
    fine, coarse = load_cifar100(folder).train, load_cifar100(folder, coarse=True).train
    pairs = set(zip(fine.labels.tolist(), coarse.labels.tolist(), strict=True))
    assert len(pairs) == len(fine.labels.unique()) == 100  # Each class has one superclass.
    assert fine.images.mean((0, 2, 3)).tolist() == pytest.approx([0.507, 0.487, 0.441], abs=0.02)
