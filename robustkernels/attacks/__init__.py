"""Adversarial attacks, and what it takes to write one. See docs/attacks.md."""

from robustkernels.attacks.active import ActiveSamples
from robustkernels.attacks.apgd import apgd
from robustkernels.attacks.autoattack import autoattack
from robustkernels.attacks.bim import bim
from robustkernels.attacks.carlini_wagner import carlini_wagner
from robustkernels.attacks.context import AttackContext, Outcome, open_attack
from robustkernels.attacks.deepfool import deepfool
from robustkernels.attacks.ead import ead
from robustkernels.attacks.fab import fab
from robustkernels.attacks.fgsm import fgsm
from robustkernels.attacks.fmn import fmn
from robustkernels.attacks.jsma import jsma
from robustkernels.attacks.mim import mim
from robustkernels.attacks.pgd import pgd
from robustkernels.attacks.sigma_zero import sigma_zero
from robustkernels.attacks.square import square
from robustkernels.attacks.threat import ThreatModel
from robustkernels.engine.options import EngineOptions
from robustkernels.engine.status import fast_copy_status

ATTACKS = {
    attack.__name__: attack
    for attack in (
        *(fgsm, bim, pgd, mim, apgd, fab, square, autoattack),
        *(deepfool, carlini_wagner, ead, jsma, fmn, sigma_zero),
    )
}

__all__ = [
    "ATTACKS",
    "ActiveSamples",
    "AttackContext",
    "EngineOptions",
    "Outcome",
    "ThreatModel",
    "apgd",
    "autoattack",
    "bim",
    "carlini_wagner",
    "deepfool",
    "ead",
    "fab",
    "fast_copy_status",
    "fgsm",
    "fmn",
    "jsma",
    "mim",
    "open_attack",
    "pgd",
    "sigma_zero",
    "square",
]
