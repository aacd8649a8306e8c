import pytest
import torch
from torch import nn

from robustkernels.models import VGG16, CifarResNet, ResNet18, SmallCNN, WideResNet


@pytest.mark.parametrize("shape", [(1, 28, 28), (1, 8, 8), (3, 13, 30)])
def test_any_image_size_is_taken_and_traced(shape):
    x = torch.rand(2, *shape)
    for model in (
        SmallCNN(shape, 7),
        CifarResNet(8, 7, in_channels=shape[0]),
        ResNet18(7, in_channels=shape[0], width=2),
        ResNet18(7, in_channels=shape[0], width=2, preactivation=True),
        WideResNet(10, 1, 7, in_channels=shape[0]),
        VGG16(7, in_channels=shape[0], width=2),
    ):
        assert model(x).shape == (2, 7)
        assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))


@pytest.mark.parametrize(("depth", "millions"), [(20, 0.27), (32, 0.46), (56, 0.85)])
def test_resnets_have_their_published_sizes(depth, millions):
    count = sum(weight.numel() for weight in CifarResNet(depth).parameters())
    assert round(count / 1e6, 2) == millions


@pytest.mark.parametrize(
    ("depth", "widen", "millions"), [(16, 8, 11.0), (28, 10, 36.5), (40, 2, 2.2)]
)
def test_wide_resnets_have_their_published_sizes(depth, widen, millions):
    with torch.device("meta"):
        count = sum(weight.numel() for weight in WideResNet(depth, widen).parameters())
    assert round(count / 1e6, 1) == millions


def copy_weights(source, target):
    """In the order in which the layers were declared, whatever their names."""
    weights = zip(target.state_dict(), source.state_dict().values(), strict=True)
    target.load_state_dict(dict(weights))


def test_resnet18_is_torchvisions_with_the_small_stem():
    theirs, ours = pytest.importorskip("torchvision").models.resnet18(num_classes=10), ResNet18()
    theirs.conv1, theirs.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    copy_weights(theirs, ours)
    x = torch.rand(4, 3, 16, 16)
    torch.testing.assert_close(ours(x), theirs(x))


def test_vgg16_has_torchvisions_convolutions():
    vgg = pytest.importorskip("torchvision").models.vgg
    layers = vgg.make_layers([n if n == "M" else n // 16 for n in vgg.cfgs["D"]], batch_norm=True)
    for layer in layers:
        if isinstance(layer, nn.Conv2d):
            layer.bias = None  # BatchNorm cancels it.
    theirs, ours = nn.Sequential(layers, nn.Flatten(), nn.Linear(32, 10)), VGG16(width=4)
    copy_weights(theirs, ours)
    x = torch.rand(4, 3, 32, 32)
    torch.testing.assert_close(ours(x), theirs(x))


def test_a_pre_activation_block_adds_to_its_untouched_input():
    block, x = ResNet18(width=2, preactivation=True).layer1[0], torch.randn(2, 2, 4, 4)
    nn.init.zeros_(block.residual[-1].weight)
    assert torch.equal(block(x), x)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"depth must be 6n \+ 4"):
        WideResNet(20)
    with pytest.raises(ValueError, match="widen must be at least 1"):
        WideResNet(10, 0)
    with pytest.raises(ValueError, match=r"depth must be 6n \+ 2"):
        CifarResNet(18)
    with pytest.raises(ValueError, match=r"image_shape must be \(C, H, W\)"):
        SmallCNN((28, 28))
