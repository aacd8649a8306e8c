"""Backbones, what adds exits to them or reads their features, checkpoints and export."""

from robustkernels.models.checkpoint import load_checkpoint, load_weights, save_checkpoint
from robustkernels.models.cifar_resnet import CifarResNet
from robustkernels.models.costs import measure_costs
from robustkernels.models.ensemble import Ensemble
from robustkernels.models.export import export_onnx
from robustkernels.models.feature_tap import logits_and_features
from robustkernels.models.multi_exit import MultiExit
from robustkernels.models.named import NAMES, VARIANTS, build_named
from robustkernels.models.normalize import Normalize
from robustkernels.models.resnet import ResNet18, WideResNet
from robustkernels.models.small_cnn import SmallCNN
from robustkernels.models.vgg import VGG16

__all__ = [
    "NAMES",
    "VARIANTS",
    "VGG16",
    "CifarResNet",
    "Ensemble",
    "MultiExit",
    "Normalize",
    "ResNet18",
    "SmallCNN",
    "WideResNet",
    "build_named",
    "export_onnx",
    "load_checkpoint",
    "load_weights",
    "logits_and_features",
    "measure_costs",
    "save_checkpoint",
]
