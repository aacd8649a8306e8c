import pytest
import torch
from torch import nn

from robustkernels import models
from robustkernels.cli import export, main
from robustkernels.models.costs import Cost
from robustkernels.models.onnx_runtime import runner


def own_backbone():
    return nn.Sequential(nn.Conv2d(1, 2, 1), nn.Flatten(), nn.Linear(32, 3))


def own_exits():
    return models.MultiExit(own_backbone(), ["0"], 3, torch.zeros(1, 1, 4, 4), fusion=False)


def table(output):
    """The parameters in each row."""
    rows = [line.rsplit(maxsplit=4) for line in output.splitlines() if line[-1:].isdigit()]
    return {row[0]: int(row[1].replace(",", "")) for row in rows}


def parameters(model):
    return sum(weight.numel() for weight in model.parameters())


def test_a_checkpoint_is_exported_and_compared(tmp_path, capsys):
    model = models.build_named("small-cnn", (1, 8, 8), 10, variant="D")
    checkpoint, output = tmp_path / "model.safetensors", tmp_path / "model.onnx"
    models.save_checkpoint(model, checkpoint)
    assert main(["export", str(checkpoint), "--output", str(output)]) == 0
    x = torch.rand(7, 1, 8, 8)
    torch.testing.assert_close(torch.from_numpy(runner(output.read_bytes())(x.numpy())), model(x))
    plain = parameters(models.SmallCNN((1, 8, 8)))
    expected = {
        "this model": parameters(model),
        "plain backbone": plain,
        "ensemble of 3": 3 * plain,
    }
    assert table(capsys.readouterr().out) == expected


@pytest.mark.parametrize(
    ("words", "rows"),
    [
        ([f"{__name__}:own_exits"], [13]),
        ([f"{__name__}:own_exits", "--backbone", f"{__name__}:own_backbone"], [13, 103, 309]),
        ([f"{__name__}:own_backbone", "--image-shape", "1", "4", "4"], [103, 309]),
        ([f"{__name__}:own_exits", "--no-costs"], []),
    ],
)
def test_the_rows_for_a_users_own_model(tmp_path, capsys, monkeypatch, words, rows):
    def counted(models, *_, **__):
        return {name: Cost(parameters(model), 0, 0, 0.0) for name, model in models.items()}

    monkeypatch.setattr(export, "export_onnx", lambda *_: 0.0)
    monkeypatch.setattr(export, "measure_costs", counted)
    assert main(["export", *words, "--output", str(tmp_path / "model.onnx")]) == 0
    assert list(table(capsys.readouterr().out).values()) == rows


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("net.safetensors --output net.onnx", "pass --image-shape"),
        ("net.safetensors --output net.onnx --image-shape 1 8 8", "fails on images of shape [1, 8"),
        ("net.safetensors --output ./net.safetensors", "would overwrite net.safetensors"),
        ("net.safetensors --output absent/net.onnx", "cannot write"),
        ("absent.safetensors --output net.onnx", "absent.safetensors is not a file"),
    ],
)
def test_mistakes_are_named_and_write_nothing(tmp_path, capsys, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    models.save_checkpoint(models.CifarResNet(8, width=2), "net.safetensors")
    assert main(["export", *words.split()]) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["net.safetensors"]


class GivesADict(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, x):
        return {"features": x, "logits": super().forward(x.flatten(1))}


def test_the_logits_are_taken_out_of_a_dict(tmp_path):
    flags = f"--image-shape 1 2 2 --no-costs --output {tmp_path}/model.onnx"
    assert main(["export", f"{__name__}:GivesADict", *flags.split()]) == 0
    run = runner((tmp_path / "model.onnx").read_bytes())
    assert run(torch.zeros(5, 1, 2, 2).numpy()).shape == (5, 3)
