import pytest
import torch

from robustkernels.models import CifarResNet, SmallCNN


@pytest.mark.parametrize("shape", [(1, 28, 28), (1, 8, 8), (3, 13, 30)])
def test_any_image_size_is_taken_and_traced(shape):
    x = torch.rand(2, *shape)
    for model in (SmallCNN(shape, 7), CifarResNet(8, 7, in_channels=shape[0])):
        assert model(x).shape == (2, 7)
        assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))


@pytest.mark.parametrize(("depth", "millions"), [(20, 0.27), (32, 0.46), (56, 0.85)])
def test_resnets_have_their_published_sizes(depth, millions):
    count = sum(weight.numel() for weight in CifarResNet(depth).parameters())
    assert round(count / 1e6, 2) == millions


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"depth must be 6n \+ 2"):
        CifarResNet(18)
    with pytest.raises(ValueError, match=r"image_shape must be \(C, H, W\)"):
        SmallCNN((28, 28))
