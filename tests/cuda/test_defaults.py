import argparse
from contextlib import nullcontext

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from robustkernels._utils.distributed import Ranks
from robustkernels.cli import inputs, main
from robustkernels.data import DataSource, ImageFolder
from robustkernels.evaluation.chunks import chunks
from robustkernels.training.loop.loader import Loader


@pytest.mark.parametrize(
    "gpus, processes, flags, expected",
    [
        (1, 1, "", "cuda:0"),
        (1, 1, "--device cpu", "cpu"),
        (0, 1, "", "cpu"),
        (2, 2, "", "cuda:1"),
        (1, 2, "", "cpu"),
        (1, 2, "--device cuda", None),
    ],
)
def test_the_command_line_takes_a_gpu_if_there_is_one(
    monkeypatch, gpus, processes, flags, expected
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    monkeypatch.setenv("LOCAL_RANK", str(processes - 1))
    inputs.add_device(parser := argparse.ArgumentParser())
    with nullcontext() if expected else pytest.raises(ValueError, match="each need a GPU"):
        assert str(inputs.read_device(parser.parse_args(flags.split()))) == expected


def test_train_leaves_the_device_open_too(monkeypatch, tmp_path):
    asked = []
    monkeypatch.setattr(
        inputs, "read_device", lambda a: asked.append(a.device) or torch.device("cpu")
    )
    flags = ["--data", "digits", "--recipe", "standard", "--epochs", "1", "--limit", "64"]
    main(["train", *flags, "--quiet", "--out", str(tmp_path / "run")])
    main(["train", "--resume", str(tmp_path / "run"), "--quiet"])
    assert asked == [None, None]


@pytest.mark.parametrize("device, workers, pins", [("cuda", 2, True), ("cpu", 0, False)])
def test_for_a_gpu_image_files_are_decoded_in_workers_and_pinned(
    monkeypatch, tmp_path, device, workers, pins
):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (4, 4)).save(tmp_path / name / "0.png")
    asked, pinned = [], []

    class Watched(DataLoader):
        def __init__(self, *arguments, num_workers, pin_memory, **settings):
            asked.append((num_workers, pin_memory))
            super().__init__(*arguments, **settings)

    monkeypatch.setattr("os.cpu_count", lambda: 4)
    monkeypatch.setattr("robustkernels.data.source.DataLoader", Watched)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(0) or tensor)
    source, device = DataSource(ImageFolder(tmp_path)), torch.device(device)
    asked.clear()
    next(chunks(source, 2, device, None))
    Loader(source, 2, Ranks(), 0, device, None).example()
    assert asked == [(workers, pins)] * 2 and bool(pinned) == pins
