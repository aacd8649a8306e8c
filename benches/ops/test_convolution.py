import pytest
import torch
import torch.nn.functional as F

from benches.ops.contenders import each_shape
from robustkernels.ops.convolution import convolution, pack_filters

# Batch, input channels, output channels, image side, filter side and stride.
LAYERS = [
    (32, 16, 16, 32, 3, 1),
    (32, 64, 64, 32, 3, 1),
    (32, 256, 256, 8, 3, 1),
    (1, 512, 512, 4, 3, 1),
    (32, 64, 128, 32, 3, 2),
    (4, 256, 1024, 14, 1, 1),
    (4, 3, 64, 224, 7, 2),
]


@pytest.mark.parametrize("contender", ["fused", "eager"])
@each_shape(LAYERS)
def test_convolution(measure, device, shape, contender):
    """A layer with its ReLU and then its input gradient, all channels-last."""
    if device.type != "cpu":
        pytest.skip("only a CPU has this kernel")
    samples, inputs, outputs, side, size, stride = shape
    x, weight = (
        torch.randn(sizes).contiguous(memory_format=torch.channels_last)
        for sizes in ((samples, inputs, side, side), (outputs, inputs, size, size))
    )
    bias, geometry = torch.randn(outputs), ((stride,) * 2, (size // 2,) * 2)
    there, back = (pack_filters(weight, *geometry, (side, side), gradient=g) for g in (False, True))
    grad_output = torch.randn_like(convolution(x, there).output)

    def fused():
        output, _, signs = convolution(x, there, bias=bias, relu=True, keep_signs=True)
        return output, convolution(convolution(grad_output, None, mask=signs).output, back).output

    def eager():
        leaf = x.detach().requires_grad_()
        output = F.conv2d(leaf, weight, bias, *geometry).relu_()
        return output.detach(), torch.autograd.grad(output, leaf, grad_output)[0]

    for found, expected in zip(fused(), eager(), strict=True):
        assert (found - expected).norm() <= 1e-2 * expected.norm()  # Rounding flips a few ReLUs.
    measure(fused if contender == "fused" else eager, "convolution", shape, contender)
