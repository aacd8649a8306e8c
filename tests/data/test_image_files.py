import numpy as np
import pytest
import torch
from PIL import Image

from robustkernels import data


def write(path, mode, colour, size=(6, 4)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path)


def test_a_folder_takes_every_kind_of_image_and_skips_the_rest(tmp_path):
    write(tmp_path / "dog/b.PNG", "RGBA", (255, 0, 51, 9))
    write(tmp_path / "cat/deep/a.bmp", "L", 102)
    write(tmp_path / ".cache/c.png", "L", 0)
    write(tmp_path / "__MACOSX/cat/._a.png", "L", 0)
    for stray in ("cat/notes.txt", "cat/._a.png", "README"):
        (tmp_path / stray).write_text("no image")
    folder = data.ImageFolder(tmp_path)
    (cat, zero), (dog, one) = folder
    assert (folder.classes, zero, one) == (["cat", "dog"], 0, 1)
    torch.testing.assert_close(cat, torch.full((3, 4, 6), 0.4))
    assert dog[:, 0, 0].tolist() == pytest.approx([1, 0, 0.2])
    assert data.ImageFolder(tmp_path, grey=True, size=5)[1][0].shape == (1, 5, 5)


def test_a_photo_is_turned_upright(tmp_path):
    upright = Image.fromarray(np.arange(6, dtype=np.uint8).reshape(2, 3))
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: turn clockwise to view.
    (tmp_path / "a").mkdir()
    upright.save(tmp_path / "a/1.png")
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a/2.png", exif=exif)
    (first, _), (second, _) = data.ImageFolder(tmp_path)
    assert torch.equal(first, second)


def test_a_folder_names_the_file_at_fault(tmp_path):
    with pytest.raises(ValueError, match="no images in subfolders"):
        data.ImageFolder(tmp_path)
    write(tmp_path / "a/1.png", "L", 0)
    write(tmp_path / "a/2.png", "L", 0, (3, 3))
    write(tmp_path / "a/3.png", "I;16", 999)
    (tmp_path / "a/4.png").write_text("no image")
    for index, cause in enumerate(["2.png has shape", "3.png has more", "decode .*4.png"], 1):
        with pytest.raises(ValueError, match=cause):
            data.ImageFolder(tmp_path)[index]


def test_npz_keeps_floats_exactly_and_scales_bytes(tmp_path):
    path, x, y = tmp_path / "set.npz", torch.rand(3, 1, 2, 2), torch.tensor([2, 0, 1])
    data.save_npz(path, x, y)
    assert all(map(torch.equal, data.load_npz(path)[:], (x, y)))
    np.savez(path, x=np.uint8([[51, 255]]), y=np.uint8([1]))
    assert data.load_npz(path).images[0].tolist() == pytest.approx([0.2, 1])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"images": [[0.5]], "y": [0]}, "named x and y"),
        ({"x": np.array([[{}]]), "y": [0]}, "file of numbers"),
        ({"x": [[7]], "y": [0]}, "floats or bytes"),
        ({"x": [[0.5]], "y": [[0.0, 1.0]]}, "one-hot labels"),
        ({"x": [[0.5]], "y": [0, 1]}, "1 inputs but 2 labels"),
    ],
)
def test_a_wrong_npz_is_named(arrays, cause, tmp_path):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(ValueError, match=f"set.npz.*{cause}"):
        data.load_npz(tmp_path / "set.npz")


def test_cifar_records(tmp_path):
    pixels = bytes([255] * 1024 + [0] * 1024 + [51] * 1024)
    for name in ("train.bin", "test.bin"):
        (tmp_path / name).write_bytes(bytes([19, 99]) + pixels)
    image, label = data.load_named("cifar100", tmp_path).test[0]
    assert label == 99 and image[:, 5, 5].tolist() == pytest.approx([1, 0, 0.2])
    assert data.load_named("cifar100-coarse", tmp_path).train.labels.tolist() == [19]

    archive = tmp_path / "cifar-10-batches-bin"
    archive.mkdir()
    for n in range(1, 6):
        (archive / f"data_batch_{n}.bin").write_bytes(bytes([n]) + pixels)
    with pytest.raises(FileNotFoundError, match=r"no test_batch\.bin"):
        data.load_cifar10(tmp_path)
    for content, cause in [(pixels, "truncated"), (bytes([10]) + pixels, "damaged")]:
        (archive / "test_batch.bin").write_bytes(content)
        with pytest.raises(ValueError, match=f"test_batch.bin is {cause}"):
            data.load_cifar10(tmp_path)
    (archive / "test_batch.bin").write_bytes(bytes([9]) + pixels)
    assert data.load_cifar10(tmp_path).train.labels.tolist() == [1, 2, 3, 4, 5]


def test_a_large_jpeg_gives_the_picture_of_its_full_decoding(tmp_path):
    (tmp_path / "a").mkdir()
    coarse = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((1603, 1201)).save(tmp_path / "a/1.jpg")
    Image.open(tmp_path / "a/1.jpg").save(tmp_path / "a/2.bmp")
    (reduced, _), (whole, _) = data.ImageFolder(tmp_path, size=48)
    assert (reduced - whole).abs().mean() < 2 / 255  # It may be stretched by part of a pixel.


def test_labels_in_a_column_are_the_same_labels(tmp_path):
    np.savez(tmp_path / "set.npz", x=np.zeros((3, 2)), y=np.array([[2], [0], [1]], np.uint8))
    assert data.load_npz(tmp_path / "set.npz").labels.tolist() == [2, 0, 1]
