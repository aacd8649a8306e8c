from functools import partial

from torch import nn

import robustkernels as rk

EPS = 0.1  # The digits' classifier keeps about half its accuracy.
evaluate = partial(rk.evaluate, eps=EPS, progress=False)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def answers(report):
    """All that must not depend on how a run was carried out."""
    stages = [(s.eps, s.name, s.fooled, s.accuracy) for s in report.stages]
    return report.samples, stages, report.warnings
