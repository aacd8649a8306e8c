import math

from torch import Tensor

from robustkernels.reference.common import Branches, as_result, stack_branches, widen


def log_mean(log_p: Tensor) -> Tensor:
    """log(mean(p)) over dimension 1, with no gradient where every p is 0."""
    impossible = log_p.isneginf().all(dim=1, keepdim=True)
    # Unlike logsumexp's, this form's second derivative is finite beside a -inf.
    safe = log_p.masked_fill(impossible, 0.0)
    peak = safe.detach().amax(dim=1, keepdim=True)
    result = peak + (safe - peak).exp().mean(dim=1, keepdim=True).log()
    return result.masked_fill(impossible, -math.inf).squeeze(1)


def branch_average(logits: Branches) -> Tensor:
    """The log of the branches' mean softmax."""
    stacked = stack_branches("branch_average", logits)
    return as_result(log_mean(widen(stacked).log_softmax(dim=2)), stacked)
