"""What the commands read, and what they may write over."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import robustkernels as rk
from robustkernels.cli import inputs, main, make_parser
from robustkernels.data import DataSource, ImageFolder

NETS = """
import torch

class ByBrightness(torch.nn.Module):
    def forward(self, x):
        return -(x.mean((1, 2, 3))[:, None] * 255 / 20 - torch.arange(12)) ** 2

def broken():
    return {}["absent"]
"""
NAMES = [f"kind {letter}" for letter in "lkjihgfedcba"]
TRAINED = {"grey": True, "size": 4, "shape": [1, 4, 4]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("bright.py").write_text(NETS)
    model = inputs.own_model("bright:ByBrightness")
    rk.models.save_checkpoint(model, "named.st", class_names=NAMES, preprocessing=TRAINED)
    rk.data.save_npz("set.npz", torch.zeros(2, 1, 4, 4), [0, 0])
    yield
    sys.modules.pop("bright", None)


def photos(labels):
    for name, label in labels.items():
        Path("photos", name).mkdir(parents=True)
        Image.new("L", (6, 6), 20 * label).save(f"photos/{name}/1.png")


def parsed(flags):
    return make_parser().parse_args(f"evaluate bright:ByBrightness --eps 0.1 {flags}".split())


@pytest.mark.parametrize(
    ("labels", "flags", "shape"),
    [
        ({"Kind_A": 11, "kind l": 0, "KIND-C": 9}, "--weights named.st", (1, 4, 4)),
        ({"kind a": 11, "kind b": 10, "kind k": 1}, "--weights named.st --limit 2", (1, 4, 4)),
        ({"x": 2, "y": 0}, "--weights named.st --classes y,z,x --size 5", (1, 5, 5)),
        ({"x": 2, "y": 0}, "--classes names.txt", (3, 6, 6)),
        ({str(n): n for n in range(12)}, "--classes numeric", (3, 6, 6)),
        ({"class_03": 3, "class_11": 11}, "--classes numeric", (3, 6, 6)),
        ({"10": 0, "9": 1}, "--classes sorted", (3, 6, 6)),
    ],
)
def test_folders_get_the_models_labels_and_preprocessing(labels, flags, shape):
    photos(labels)
    Path("names.txt").write_bytes(b"\xef\xbb\xbfy\r\nz \r\nx\r\n\r\n")
    model, data, _ = inputs.read_model_and_data(parsed(f"--data photos {flags}"))
    x, y = next(data.matched_to(model, 12).batches(99))
    assert x.shape[1:] == shape and torch.equal(model(x).argmax(1), y)


@pytest.mark.parametrize(
    ("labels", "flags", "cause"),
    [
        ({"kind a": 11, "other": 0}, "--weights named.st", "'other' fits none of.*--classes"),
        ({str(n): n for n in range(12)}, "", "ambiguous. Give --classes"),
        ({"x": 2, "y": 0}, "", "has 12 classes, but the data has 2.*--classes"),
        ({"x": 2}, "--size 30000", "size must be from 1 to 4096"),
        ({"kind a": 11}, "--weights named.st --bounds 0 255", r"read into \[0, 1\]"),
    ],
)
def test_an_unclear_folder_is_refused(labels, flags, cause):
    photos(labels)
    with pytest.raises(ValueError, match=cause):
        inputs.read_model_and_data(parsed(f"--data photos {flags}"))


def test_a_loader_is_relabelled_but_cannot_be_resized():
    photos({"kind a": 11, "kind b": 10})
    model = inputs.read_model(parsed("--data photos --weights named.st"))
    loader = DataLoader(ImageFolder("photos", grey=True, size=4))
    assert next(DataSource(loader).matched_to(model, 12).batches(2))[1].tolist() == [11, 10]
    with pytest.raises(ValueError, match=r"trained on images of shape \[1, 4, 4\]"):
        DataSource(DataLoader(ImageFolder("photos"))).matched_to(model, 12)
    in_memory = DataSource(rk.data.ImageSet.from_dataset(loader.dataset))
    assert in_memory.matched_to(model, 12).data.labels.tolist() == [11, 10]
    with pytest.raises(ValueError, match="labels are unknown"):
        in_memory.matched_to(torch.nn.Identity(), 12)


def test_the_names_of_a_network_count_behind_other_layers():
    photos({"kind a": 11, "kind b": 10})
    network = inputs.read_model(parsed("--data photos --weights named.st"))
    model = torch.nn.Sequential(rk.models.Normalize(0, 1), network)
    data = DataSource(ImageFolder("photos")).matched_to(model, lambda x: model(x).shape[1])
    x, y = next(data.batches(2))
    assert (x.shape, y.tolist()) == ((2, 1, 4, 4), [11, 10])


def test_threat_flags_follow_the_channels_or_the_features():
    np.save("mask.npy", np.arange(27) < 9)
    flags = "--data x --bounds -1/2,-1e-3,0 inf --scale 1 2 3 --mask mask.npy --levels 256"
    threat = inputs.read_threat(parsed(flags), (3, 3, 3))
    assert threat["bounds"][0].tolist() == [[[-0.5]], [[-0.001]], [[0]]]
    assert (threat["bounds"][1], threat["levels"]) == (None, 256)
    assert threat["scale"].tolist() == [[[1]], [[2]], [[3]]]
    assert threat["mask"].sum((1, 2)).tolist() == [9, 0, 0]
    assert inputs.read_threat(parsed("--data x --bounds -inf 0.1"), (3,)) == {"bounds": (None, 0.1)}
    with pytest.raises(ValueError, match="--scale has 2 values"):
        inputs.read_threat(parsed("--data x --scale 1,2"), (3, 2, 2))


def evaluate(flags, model="bright:ByBrightness"):
    return main(f"evaluate {model} --data set.npz --eps 0.2 --quiet {flags}".split())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--examples link.npz", "which is also the data"),
        ("--weights named.st --output ./named.st", "which is also the weights"),
        ("--output new --examples new", "also the file of --output"),
        ("--output bright.py", "is kept"),
        ("--examples other.npz", "is kept"),
        ("--plot-curve photos/x/1.png", "is kept"),
    ],
)
def test_no_output_replaces_another_file(flags, cause, capsys):
    photos({"x": 0})
    Path("link.npz").symlink_to("set.npz")
    rk.data.save_npz("other.npz", torch.zeros(1, 2), [0])

    def files():
        return {p: p.read_bytes() for p in Path().rglob("*") if p.is_file() and p.suffix != ".pyc"}

    before = files()
    assert evaluate(flags) == 1
    assert cause in capsys.readouterr().err and files() == before


def test_a_command_replaces_its_own_outputs_and_saves_before_it_prints(monkeypatch):
    pytest.importorskip("matplotlib")
    flags = "--output r.json --examples adv.npz --plot-curve c.jpg --plot-examples e.pdf"
    assert evaluate(flags) == 0
    monkeypatch.setattr(rk.evaluation.Report, "__str__", lambda _: 1 / 0)
    assert evaluate(f"{flags} --limit 1") == 1
    assert len(rk.evaluation.Report.load("r.json").samples) == len(rk.data.load_npz("adv.npz")) == 1


def test_an_error_in_the_users_code_gets_one_line(capsys):
    assert evaluate("", "bright:broken") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "KeyError: 'absent' (bright.py, line 9)" in line
