"""Robust accuracy: the worst case over attacks, checks and reports. See docs/evaluation.md."""

from robustkernels.evaluation.plots import plot_curve, plot_examples
from robustkernels.evaluation.report import Report, Samples, Stage
from robustkernels.evaluation.run import evaluate
from robustkernels.evaluation.settings import PROTOCOLS

__all__ = ["PROTOCOLS", "Report", "Samples", "Stage", "evaluate", "plot_curve", "plot_examples"]
