import copy
import os

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from robustkernels import models
from robustkernels.data.tensor_file import TensorFormat
from robustkernels.models import load_checkpoint, load_weights, save_checkpoint

SHAPE = (3, 8, 8)
MODELS = {
    "cnn": lambda: models.SmallCNN(SHAPE, 4, widths=(3, 5), hidden=7),
    "double": lambda: models.SmallCNN(SHAPE).double(),
    "channels-last": lambda: models.CifarResNet(8, width=4).to(memory_format=torch.channels_last),
    "resnet18": lambda: models.ResNet18(width=2, preactivation=True),
    "wide": lambda: models.WideResNet(10, 1),
    "vgg": lambda: models.VGG16(width=2),
    "fused exits": lambda: copy.deepcopy(models.build_named("resnet8", SHAPE, 5, variant="F+D")),
    "plain exits": lambda: models.build_named("small-cnn", SHAPE, 5, variant="D"),
    "ensemble": lambda: models.build_named("small-cnn", SHAPE, 5, members=2),
    "sequence": lambda: nn.Sequential(models.Normalize([0.1, 0.2, 0.3], 0.5), MODELS["cnn"]()),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("name", MODELS)
def test_our_models_are_rebuilt(name, path):
    model = MODELS[name]()
    x = torch.rand(4, *SHAPE, dtype=next(model.parameters()).dtype)
    model(x)  # Moves BatchNorm's statistics.
    state = torch.get_rng_state()
    save_checkpoint(model, path, metadata={"epoch": 3}, extra={"step": torch.tensor(7)})
    rebuilt, metadata, extra = load_checkpoint(path)
    assert torch.equal(state, torch.get_rng_state())
    assert (metadata, extra) == ({"epoch": 3}, {"step": 7})
    assert all(weight.requires_grad for weight in rebuilt.parameters())
    torch.testing.assert_close(rebuilt(x), model.eval()(x))


def edited():
    model = MODELS["cnn"]()
    model.hidden[2] = nn.Tanh()
    return model


def foreign_exits():
    backbone = nn.Sequential(nn.Conv2d(3, 2, 1), nn.Conv2d(2, 2, 1))
    return models.MultiExit(backbone, ["0", "1"], 3, torch.zeros(1, *SHAPE), fusion=False)


@pytest.mark.parametrize("make", [edited, foreign_exits, lambda: nn.Conv2d(3, 2, 1)])
def test_another_model_must_be_supplied(make, path):
    model, x = make().eval(), torch.rand(2, *SHAPE)
    save_checkpoint(model, path)
    with pytest.raises(ValueError, match="cannot be rebuilt"):
        load_checkpoint(path)
    assert torch.equal(load_checkpoint(path, make().eval()).model(x), model(x))
    assert torch.equal(load_weights(make().eval(), path)(x), model(x))


def test_a_failed_write_leaves_the_old_file_alone(path, monkeypatch):
    save_checkpoint(MODELS["cnn"](), path)
    before = path.read_bytes()

    def fail(_):
        raise OSError("disk full")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        save_checkpoint(MODELS["cnn"](), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_wrong_files_are_named(path):
    model = MODELS["cnn"]()
    save_file(model.state_dict(), path)
    with pytest.raises(ValueError, match="not a robustkernels checkpoint"):
        load_checkpoint(path)
    with pytest.raises(
        ValueError, match=r"fit the model: classifier.bias is .4. in the file and .10."
    ):
        load_weights(models.SmallCNN(SHAPE), path)
    with pytest.raises(FileExistsError, match="not a robustkernels checkpoint, so it is kept"):
        save_checkpoint(model, path)
    path.unlink()
    TensorFormat("robustkernels checkpoint", 99).write(path, {}, {})
    with pytest.raises(ValueError, match="version 99"):
        load_checkpoint(path)
    TensorFormat("robustkernels checkpoint", 1).write(path, {}, {"architecture": {"class": "eval"}})
    with pytest.raises(ValueError, match="no model class 'eval'"):
        load_checkpoint(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        load_checkpoint(path)


def test_class_names_and_preprocessing_travel_with_the_weights(path):
    known = dict(class_names=list("abcd"), preprocessing={"size": 8})
    save_checkpoint(MODELS["cnn"](), path, **known)
    save_checkpoint(nn.DataParallel(load_checkpoint(path).model), path)
    for model in (load_checkpoint(path).model, load_weights(MODELS["cnn"](), path)):
        assert {name: getattr(model, name) for name in known} == known


def test_a_model_with_a_wrapper_inside_is_rebuilt(path):
    model, x = MODELS["sequence"](), torch.rand(2, *SHAPE)
    save_checkpoint(nn.Sequential(model[0], nn.DataParallel(model[1])), path)
    assert torch.equal(load_checkpoint(path).model(x), model(x))
