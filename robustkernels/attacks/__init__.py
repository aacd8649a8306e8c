"""Adversarial attacks, on one engine. See docs/attacks.md."""

from robustkernels.attacks.apgd import apgd
from robustkernels.attacks.autoattack import autoattack
from robustkernels.attacks.deepfool import deepfool
from robustkernels.attacks.engine import EngineOptions
from robustkernels.attacks.fab import fab
from robustkernels.attacks.gradient import bim, fgsm, mim, pgd
from robustkernels.attacks.jsma import jsma
from robustkernels.attacks.penalty import carlini_wagner, ead
from robustkernels.attacks.square import square

__all__ = [
    "EngineOptions",
    "apgd",
    "autoattack",
    "bim",
    "carlini_wagner",
    "deepfool",
    "ead",
    "fab",
    "fgsm",
    "jsma",
    "mim",
    "pgd",
    "square",
]
