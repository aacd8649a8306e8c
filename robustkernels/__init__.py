"""Fused kernels for adversarial training and evaluation in PyTorch."""

from robustkernels import attacks, nn, reference
from robustkernels.native import __version__, build_info, instruction_sets, use_instruction_set
from robustkernels.ops.branch_average import branch_average
from robustkernels.ops.diversity import ensemble_diversity_loss, logdet_diversity
from robustkernels.ops.feature_kl import feature_kl, information_bottleneck_loss
from robustkernels.ops.step import l2_step_, linf_step_

__all__ = [
    "__version__",
    "attacks",
    "branch_average",
    "build_info",
    "ensemble_diversity_loss",
    "feature_kl",
    "information_bottleneck_loss",
    "instruction_sets",
    "l2_step_",
    "linf_step_",
    "logdet_diversity",
    "nn",
    "reference",
    "use_instruction_set",
]
