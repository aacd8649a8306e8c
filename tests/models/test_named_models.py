import pytest
import torch
from torch import nn

from robustkernels.models import (
    NAMES,
    MultiExit,
    Normalize,
    build_named,
    load_checkpoint,
    save_checkpoint,
)
from robustkernels.models.architecture import image_shape_of, plain_backbone


@pytest.mark.parametrize("name", NAMES)
def test_every_backbone_takes_exits(name):
    with torch.device("meta"):
        model = build_named(name, (1, 28, 28), 7, variant="F+D")
        exits = 2 if name == "small-cnn" else 3
        assert model.branches(torch.rand(2, 1, 28, 28)).shape == (2, exits, 7)


@pytest.mark.parametrize(
    ("variant", "exits", "fused"),
    [("B", 1, False), ("F", 3, True), ("D", 3, False), ("F+D", 3, True)],
)
def test_variants_have_the_papers_exits_and_fusion(variant, exits, fused):
    layers = list(build_named("resnet8", (3, 8, 8), 10, variant=variant).modules())
    assert sum(isinstance(layer, nn.Linear) for layer in layers) == exits
    assert any(getattr(layer, "kernel_size", None) == (1, 1) for layer in layers) == fused


def test_members_start_from_different_weights():
    logits = build_named("small-cnn", (1, 8, 8), 10, members=2).branches(torch.rand(3, 1, 8, 8))
    assert not torch.allclose(logits[:, 0], logits[:, 1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(name="alexnet"), "no model is named 'alexnet'; choose from small-cnn"),
        (dict(name="resnet50"), "no model is named 'resnet50'"),
        (dict(name="resnet34"), r"6n \+ 2"),
        (dict(variant="FD"), r"choose from B, F, D, F\+D"),
        (dict(variant="D", members=3), "plain backbones"),
        (dict(members=0), "members must be at least 1"),
        (dict(num_classes=1), "num_classes must be at least 2"),
        (dict(image_shape=(8, 8)), r"must be \(C, H, W\)"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        build_named(**dict(name="resnet8", image_shape=(3, 8, 8), num_classes=10) | change)


@pytest.mark.parametrize("options", [{}, dict(variant="F"), dict(variant="D"), dict(members=2)])
def test_a_checkpoint_knows_its_image_shape_and_its_plain_backbone(options, tmp_path):
    def build(**options):
        return nn.Sequential(Normalize(0.5, 0.2), build_named("resnet8", (1, 8, 9), 3, **options))

    save_checkpoint(build(**options), tmp_path / "model.safetensors")
    model = load_checkpoint(tmp_path / "model.safetensors").model
    assert image_shape_of(model) == (1, 8, 9)
    assert repr(plain_backbone(model)) == repr(build())


def test_exits_on_an_outside_backbone_have_no_plain_form():
    exits = MultiExit(nn.Sequential(nn.Conv2d(1, 2, 1)), ["0"], 3, torch.zeros(1, 1, 4, 4))
    assert plain_backbone(nn.Sequential(nn.Identity(), exits)) is None


@pytest.mark.parametrize(
    ("name", "side", "classes", "members"),
    [
        ("wrn-28-1000", 32, 10, 1),
        ("resnet6000002", 32, 10, 1),
        ("small-cnn", 4096, 10, 1),
        ("resnet18", 32, 20240102, 1),
        ("small-cnn", 32, 10, 10**6),
    ],
)
def test_an_absurd_size_is_refused(name, side, classes, members):
    with pytest.raises(ValueError, match="over the limit of"):
        build_named(name, (3, side, side), classes, members=members)
