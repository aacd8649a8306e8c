"""Every op in plain PyTorch and float64: the specification, independent of the kernels."""

from robustkernels.reference.branch_average import branch_average
from robustkernels.reference.diversity import ensemble_diversity_loss, logdet_diversity
from robustkernels.reference.feature_kl import feature_kl, information_bottleneck_loss
from robustkernels.reference.step import l2_step_, linf_step_

__all__ = [
    "branch_average",
    "ensemble_diversity_loss",
    "feature_kl",
    "information_bottleneck_loss",
    "l2_step_",
    "linf_step_",
    "logdet_diversity",
]
