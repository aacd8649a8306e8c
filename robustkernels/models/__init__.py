"""Backbones, and what adds exits to them or reads their features."""

from robustkernels.models.cifar_resnet import CifarResNet
from robustkernels.models.feature_tap import logits_and_features
from robustkernels.models.multi_exit import MultiExit
from robustkernels.models.normalize import Normalize
from robustkernels.models.small_cnn import SmallCNN

__all__ = ["CifarResNet", "MultiExit", "Normalize", "SmallCNN", "logits_and_features"]
