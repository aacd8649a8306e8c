import argparse

import pytest
import torch

from robustkernels.cli import inputs, main


@pytest.mark.parametrize(
    "has_gpu, flags, expected",
    [(True, [], "cuda"), (True, ["--device", "cpu"], "cpu"), (False, [], "cpu")],
)
def test_the_command_line_takes_a_gpu_if_there_is_one(monkeypatch, has_gpu, flags, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    inputs.add_device(parser := argparse.ArgumentParser())
    assert inputs.read_device(parser.parse_args(flags)).type == expected


def test_train_leaves_the_device_open_too(monkeypatch, tmp_path):
    asked = []
    monkeypatch.setattr(
        inputs, "read_device", lambda a: asked.append(a.device) or torch.device("cpu")
    )
    flags = ["--data", "digits", "--recipe", "standard", "--epochs", "1", "--limit", "64"]
    main(["train", *flags, "--quiet", "--out", str(tmp_path / "run")])
    main(["train", "--resume", str(tmp_path / "run"), "--quiet"])
    assert asked == [None, None]
