"""Adversarial attacks, on one engine. See docs/attacks.md."""

from robustkernels.attacks.deepfool import deepfool
from robustkernels.attacks.engine import EngineOptions
from robustkernels.attacks.gradient import bim, fgsm, mim, pgd
from robustkernels.attacks.jsma import jsma
from robustkernels.attacks.penalty import carlini_wagner, ead

__all__ = [
    "EngineOptions",
    "bim",
    "carlini_wagner",
    "deepfool",
    "ead",
    "fgsm",
    "jsma",
    "mim",
    "pgd",
]
