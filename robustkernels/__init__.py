"""Fused kernels for adversarial training and evaluation in PyTorch."""

from robustkernels import attacks, data, evaluation, models, nn, reference, training
from robustkernels.evaluation import evaluate
from robustkernels.native import __version__, build_info, instruction_sets, use_instruction_set
from robustkernels.ops.attack_loss import attack_loss
from robustkernels.ops.branch_average import branch_average
from robustkernels.ops.deepfool_step import deepfool_step_
from robustkernels.ops.diversity import ensemble_diversity_loss, logdet_diversity
from robustkernels.ops.feature_kl import feature_kl, information_bottleneck_loss
from robustkernels.ops.jsma_step import jsma_step_
from robustkernels.ops.penalty_step import carlini_wagner_step_, ead_step_
from robustkernels.ops.step import l2_step_, linf_step_
from robustkernels.training import fit

__all__ = [
    "__version__",
    "attack_loss",
    "attacks",
    "branch_average",
    "build_info",
    "carlini_wagner_step_",
    "data",
    "deepfool_step_",
    "ead_step_",
    "ensemble_diversity_loss",
    "evaluate",
    "evaluation",
    "feature_kl",
    "fit",
    "information_bottleneck_loss",
    "instruction_sets",
    "jsma_step_",
    "l2_step_",
    "linf_step_",
    "logdet_diversity",
    "models",
    "nn",
    "reference",
    "training",
    "use_instruction_set",
]
