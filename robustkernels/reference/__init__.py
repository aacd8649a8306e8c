"""Every op in plain PyTorch and float64: the specification, independent of the kernels."""

from robustkernels.reference.apgd_step import apgd_step_
from robustkernels.reference.attack_loss import attack_loss
from robustkernels.reference.branch_average import branch_average
from robustkernels.reference.deepfool_step import deepfool_step_
from robustkernels.reference.diversity import ensemble_diversity_loss, logdet_diversity
from robustkernels.reference.fab_step import fab_step_
from robustkernels.reference.feature_kl import feature_kl, information_bottleneck_loss
from robustkernels.reference.jsma_step import jsma_step_
from robustkernels.reference.keep_best import keep_best_
from robustkernels.reference.penalty_step import carlini_wagner_step_, ead_step_
from robustkernels.reference.sparse_step import l0_step_, l1_step_
from robustkernels.reference.square_step import square_step_
from robustkernels.reference.step import l2_step_, linf_step_

__all__ = [
    "apgd_step_",
    "attack_loss",
    "branch_average",
    "carlini_wagner_step_",
    "deepfool_step_",
    "ead_step_",
    "ensemble_diversity_loss",
    "fab_step_",
    "feature_kl",
    "information_bottleneck_loss",
    "jsma_step_",
    "keep_best_",
    "l0_step_",
    "l1_step_",
    "l2_step_",
    "linf_step_",
    "logdet_diversity",
    "square_step_",
]
