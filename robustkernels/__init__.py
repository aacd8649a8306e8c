"""Fused kernels for adversarial training and evaluation in PyTorch."""

from robustkernels import attacks, data, models, nn, reference, training
from robustkernels.native import __version__, build_info, instruction_sets, use_instruction_set
from robustkernels.ops.branch_average import branch_average
from robustkernels.ops.diversity import ensemble_diversity_loss, logdet_diversity
from robustkernels.ops.feature_kl import feature_kl, information_bottleneck_loss
from robustkernels.ops.step import l2_step_, linf_step_
from robustkernels.training import fit

__all__ = [
    "__version__",
    "attacks",
    "branch_average",
    "build_info",
    "data",
    "ensemble_diversity_loss",
    "feature_kl",
    "fit",
    "information_bottleneck_loss",
    "instruction_sets",
    "l2_step_",
    "linf_step_",
    "logdet_diversity",
    "models",
    "nn",
    "reference",
    "training",
    "use_instruction_set",
]
