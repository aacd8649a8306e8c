import gzip
import struct

import pytest
import torch

from robustkernels.data import load_fashion_mnist, load_mnist

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
PIXELS = (torch.arange(3 * 28 * 28) % 256).view(3, 28, 28)


def idx(values):
    header = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
    return header + bytes(values.flatten().tolist())


def write_mnist(folder, *, packed=False):
    folder.mkdir(parents=True, exist_ok=True)
    for name, values in {
        IMAGES: PIXELS,
        LABELS: torch.tensor([7, 0, 9]),
        "t10k-images-idx3-ubyte": PIXELS[:2],
        "t10k-labels-idx1-ubyte": torch.tensor([1, 2]),
    }.items():
        if packed:
            (folder / f"{name}.gz").write_bytes(gzip.compress(idx(values)))
        else:
            (folder / name).write_bytes(idx(values))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("subfolder", ["", "raw", "MNIST/raw"])
def test_every_layout_is_read(tmp_path, subfolder, packed):
    write_mnist(tmp_path / subfolder, packed=packed)
    train, test = load_mnist(tmp_path)
    assert torch.equal(train.images, PIXELS.unsqueeze(1) / 255)
    assert train.labels.tolist() == [7, 0, 9]
    assert test.labels.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (IMAGES, idx(PIXELS)[:-1], "truncated"),
        (IMAGES, b"", "truncated"),
        (IMAGES, b"<html>404 Not Found</html>", "not an IDX file of 28x28 images"),
        (IMAGES, idx(PIXELS[:, :27]), "not an IDX file of 28x28 images"),
        (LABELS, idx(PIXELS), "not an IDX file of labels"),
        (LABELS, idx(torch.tensor([1, 2])), "has 2 labels"),
        (LABELS, idx(torch.tensor([1, 2, 10])), "label 10"),
        (f"{IMAGES}.gz", gzip.compress(idx(PIXELS))[:-20], "truncated"),
        (f"{IMAGES}.gz", idx(PIXELS), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, name, content, cause):
    write_mnist(tmp_path, packed=name.endswith(".gz"))
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name} .*{cause}"):
        load_mnist(tmp_path)


def test_a_missing_file_or_folder_is_named(tmp_path):
    write_mnist(tmp_path)
    (tmp_path / LABELS).unlink()
    with pytest.raises(FileNotFoundError, match=LABELS):
        load_mnist(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent is not a folder"):
        load_mnist(tmp_path / "absent")


def test_the_published_files(shared_dir):
    train, test = load_mnist(shared_dir / "data" / "mnist")
    assert (len(train), len(test)) == (60_000, 10_000)
    assert test.labels[:5].tolist() == [7, 2, 1, 0, 4]
    assert train.images.mean().item() == pytest.approx(0.1307, abs=1e-4)


def test_one_set_is_not_taken_for_the_other(shared_dir):
    with pytest.raises(ValueError, match=f"{LABELS}.gz belongs to MNIST, not to FashionMNIST"):
        load_fashion_mnist(shared_dir / "data" / "mnist")


def test_a_sets_own_subfolder_comes_first(tmp_path):
    write_mnist(tmp_path)
    write_mnist(tmp_path / "FashionMNIST/raw")
    (tmp_path / "FashionMNIST/raw" / LABELS).write_bytes(idx(torch.tensor([3, 4, 5])))
    assert load_fashion_mnist(tmp_path).train.labels.tolist() == [3, 4, 5]
    assert load_mnist(tmp_path).train.labels.tolist() == [7, 0, 9]
