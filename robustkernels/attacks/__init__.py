"""Adversarial attacks, on one engine. See docs/attacks.md."""

from robustkernels.attacks.engine import EngineOptions
from robustkernels.attacks.gradient import bim, fgsm, mim, pgd

__all__ = ["EngineOptions", "bim", "fgsm", "mim", "pgd"]
