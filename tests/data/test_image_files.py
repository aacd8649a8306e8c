import io
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from robustkernels import data


def write(path, mode, colour, size=(6, 4)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path)


def test_a_folder_takes_every_kind_of_image_and_skips_the_rest(tmp_path):
    write(tmp_path / "dog/b.PNG", "RGBA", (255, 0, 51, 255))
    write(tmp_path / "cat/deep/a.bmp", "L", 102)
    write(tmp_path / ".cache/c.png", "L", 0)
    write(tmp_path / "__MACOSX/cat/._a.png", "L", 0)
    for stray in ("cat/notes.txt", "cat/._a.png", "README"):
        (tmp_path / stray).write_text("no image")
    with pytest.warns(UserWarning, match="left out 2 file.*README, cat/notes.txt"):
        folder = data.ImageFolder(tmp_path)
    (cat, zero), (dog, one) = folder
    assert (folder.classes, zero, one) == (["cat", "dog"], 0, 1)
    torch.testing.assert_close(cat, torch.full((3, 4, 6), 0.4))
    assert dog[:, 0, 0].tolist() == pytest.approx([1, 0, 0.2])
    assert folder.read_as({"grey": True, "size": 5})[1][0].shape == (1, 5, 5)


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
    write(tmp_path / "a/3.tif", "F", 999)
    (tmp_path / "a/4.png").write_text("no image")
    for index, cause in enumerate(
        ["2.png has shape", "3.tif.*floats from 999", "decode .*4.png"], 1
    ):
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
        ({"x_test": [[0.5]], "y": [0]}, "keys .'x_test', 'y'."),
        ({"x": [[0.5]], "y": [-1]}, "indices from 0, not -1"),
        ({"x": np.zeros((1, 8, 8, 3)), "y": [0]}, "channels seem to be last.*--layout nhwc"),
        ({"x": np.array([[{}]]), "y": [0]}, "must hold numbers"),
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


def test_an_npz_is_laid_out_as_asked(tmp_path):
    x = np.random.default_rng(0).integers(256, size=(2, 6, 5, 3), dtype=np.uint8)
    np.savez(path := tmp_path / "set.npz", images=x, labels=[0.0, 1.0])
    assert data.load_npz(path, layout="nhwc").images[1, 2, 4, 3] == np.float32(x[1, 4, 3, 2]) / 255
    assert data.load_npz(path, layout="as-is").images.shape == x.shape
    np.savez(path, x=x[..., 0], y=[0, 1])
    assert data.load_npz(path, layout="nhw").images.shape == (2, 1, 6, 5)


def test_an_npz_is_refused_by_the_size_in_its_header(tmp_path):
    header = io.BytesIO()
    claim = dict(descr="|u1", fortran_order=False, shape=(10**6, 10**6))
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "set.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(ValueError, match="over the limit"):
        data.load_npz(tmp_path / "set.npz")


DRAWING = np.uint8([[0, 255], [51, 0]])


def drawn(ink, mode):
    return Image.fromarray(np.stack([np.full_like(DRAWING, ink), DRAWING], -1)).convert(mode)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("black.png", drawn(0, "RGBA"), 1 - DRAWING / 255),
        ("white.png", drawn(255, "LA"), DRAWING / 255),
        ("deep.png", Image.fromarray(DRAWING * np.uint16(3)), DRAWING / 21845),
        ("deep.pgm", Image.fromarray(DRAWING * np.uint16(257)), DRAWING / 255),
        ("float.tif", Image.fromarray(DRAWING / np.float32(255)), DRAWING / 255),
        ("rare.tga", Image.fromarray(DRAWING), DRAWING / 255),
        (".dotted.png", Image.fromarray(DRAWING), DRAWING / 255),
    ],
)
def test_no_image_is_blanked(name, image, expected, tmp_path):
    (tmp_path / "a").mkdir()
    image.save(tmp_path / "a" / name)
    found = data.ImageFolder(tmp_path)[0][0]
    torch.testing.assert_close(found, torch.tensor(expected).float().expand(3, 2, 2))


def test_no_image_is_dropped_or_read_twice(tmp_path):
    root = tmp_path / "set"
    write(root / "a/1.jfif", "L", 0)
    write(tmp_path / "elsewhere/2.png", "L", 0)
    Image.new("L", (6, 4)).save(root / "a/3", "png")
    Image.new("L", (6, 4)).save(root / "a/4.png", exif=b"Exif\0\0damaged!")
    (root / "a/linked").symlink_to(tmp_path / "elsewhere")
    (root / "a/loop").symlink_to(root)
    folder = data.ImageFolder(root)
    assert [path.name for path, _ in folder.files] == ["1.jfif", "3", "4.png", "2.png"]
    assert not data.ImageSet.from_dataset(folder).images.any()
    before = folder.fingerprint()
    write(tmp_path / "elsewhere/2.png", "L", 1)
    assert folder.fingerprint() != before


@pytest.mark.parametrize(
    ("folders", "are_classes"),
    [
        ("train/cat test/cat", False),
        ("seg_train/cat seg_test/cat seg_pred", False),
        ("Train val", False),
        ("train/cat", False),
        ("bus train bullet_train test_tube", True),
    ],
)
def test_the_parts_of_a_data_set_are_not_classes(folders, are_classes, tmp_path):
    for folder in folders.split():
        write(tmp_path / folder / "1.png", "L", 0)
    if are_classes:
        assert len(data.ImageFolder(tmp_path).classes) == 4
    else:
        with pytest.raises(ValueError, match="parts of a data set"):
            data.ImageFolder(tmp_path)
