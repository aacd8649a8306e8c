"""The fast copy of torchvision's and timm's networks, untrained."""

import pytest
import torch

from tests.engine.kit import checked_copy, randomised

TORCHVISION = {
    "resnet18": {},
    "squeezenet1_1": {},
    "mobilenet_v2": {"width_mult": 0.35},
    "mobilenet_v3_small": {},
    "shufflenet_v2_x0_5": {},
    "mnasnet0_5": {},
    "regnet_x_400mf": {},
    "efficientnet_b0": {},
    "googlenet": {"aux_logits": False, "init_weights": False, "transform_input": True},
}
SMALL_TRANSFORMER = {"img_size": 32, "depth": 2}
TIMM = {
    "resnet10t": {},
    "seresnext26d_32x4d": {"layers": (1, 1, 1, 1)},
    "resnetv2_18": {},
    "resnet50_gn": {"layers": (1, 1, 1, 1)},
    "res2net50_26w_4s": {"layers": (1, 1, 1, 1)},
    "densenet121": {"block_config": (2, 2, 2, 2)},
    "dla46_c": {},
    "test_byobnet": {},
    "test_nfnet": {},
    "convnext_atto": {},
    "ghostnet_050": {},
    "vit_tiny_patch16_224": SMALL_TRANSFORMER,
    "test_efficientnet_gn": {},
    "swin_tiny_patch4_window7_224": {"img_size": 32, "depths": (2, 2), "window_size": 4},
}


@pytest.mark.parametrize("name", [*TORCHVISION, *TIMM])
def test_the_copy_has_the_networks_gradient(name):
    torch.manual_seed(0)
    if name in TIMM:
        model = pytest.importorskip("timm").create_model(name, num_classes=5, **TIMM[name])
    else:
        build = pytest.importorskip("torchvision").models.get_model
        model = build(name, num_classes=5, **TORCHVISION[name])
    x = torch.rand(16, 3, 32, 32)
    # Without real statistics the signal dies out, and any copy would match.
    torch.optim.swa_utils.update_bn([x], randomised(model))
    # The deeper ones magnify rounding, which flips ReLUs: PyTorch is as far from float64 as this.
    checked_copy(model, x[:4], logit_error=1e-3, gradient_error=0.05)
