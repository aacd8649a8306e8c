from typing import Any

from torch import Tensor

from robustkernels.ops import dispatch
from robustkernels.ops.in_place import in_place
from robustkernels.ops.region import split_bounds
from robustkernels.reference import penalty_step as reference
from robustkernels.reference.step import Bounds

_carlini_wagner_kernel = dispatch.kernels.carlini_wagner_step_.default
_ead_kernel = dispatch.kernels.ead_step_.default


@dispatch.fake("carlini_wagner_step_")
@dispatch.fake("ead_step_")
def _(x_adv: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return x_adv.new_empty(x_adv.shape[:1]), x_adv.new_empty(x_adv.shape[:1])


@in_place(reference.carlini_wagner_step_, 0, 3, 4, 5, 6)
def carlini_wagner_step_(
    x_adv: Tensor,
    x: Tensor,
    grad: Tensor,
    latent: Tensor,
    mean: Tensor,
    square: Tensor,
    best: Tensor,
    best_size: Tensor,
    success: Tensor,
    /,
    *,
    c: Tensor,
    lr: float,
    step: int,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """One step of C&W on rows [B, D]. Returns the new `best_size` and the squared distance, [B].

    Where `success` holds and |x_adv - x|^2 is below `best_size`, `x_adv` is copied to `best`. Then
    Adam, with moments `mean` and `square` after `step` steps, moves `latent` down |x_adv - x|^2 +
    c hinge, and `x_adv` becomes tanh(latent) stretched to the bounds. `grad` is the gradient that
    ascends the margin, and `success` switches the hinge off. Without both bounds there is no tanh.

    Args:
        x_adv: the iterates, which the step moves in place.
        x: the clean inputs.
        grad: the gradient to ascend, at `x_adv`.
        latent: the iterates in tanh space.
        mean: Adam's first moment.
        square: Adam's second moment.
        best: the smallest success so far.
        best_size: its size [B].
        success: whether `x_adv` fools the model [B].
        c: the hinge's weight [B].
        lr: the learning rate.
        step: how many steps came before.
        bounds: None, or two sides: each None, a number, or one per channel or per feature.
        mask: where it is 0, nothing moves.
    """
    region = *split_bounds("carlini_wagner_step_", bounds, x_adv), mask
    return _carlini_wagner_kernel(
        x_adv, x, grad, latent, mean, square, best, best_size, success, c, lr, step, *region
    )


@in_place(reference.ead_step_, 0, 3, 4)
def ead_step_(
    x_adv: Tensor,
    x: Tensor,
    grad: Tensor,
    shrunk: Tensor,
    best: Tensor,
    best_size: Tensor,
    success: Tensor,
    /,
    *,
    c: Tensor,
    lr: float,
    beta: float,
    momentum: float,
    rule: str = "elastic_net",
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """One step of EAD on rows [B, D]. Returns the new `best_size` and L2^2 + beta L1, both [B].

    `best` is kept as in `carlini_wagner_step_`, by the `rule` "elastic_net" or "l1". A descent step
    from `x_adv`, shrunk towards `x` by `beta`, gives the new `shrunk`. `x_adv` goes on beyond it by
    `momentum` times its change.

    Args:
        x_adv: the iterates, which the step moves in place.
        x: the clean inputs.
        grad: the gradient to ascend, at `x_adv`.
        shrunk: the last shrunk iterates.
        best: the smallest success so far.
        best_size: its size [B].
        success: whether `x_adv` fools the model [B].
        c: the hinge's weight [B].
        lr: the learning rate.
        beta: the weight of the L1 term.
        momentum: FISTA's, for this step.
        rule: "elastic_net" or "l1".
        bounds: None, or two sides: each None, a number, or one per channel or per feature.
        mask: where it is 0, nothing moves.
    """
    region = *split_bounds("ead_step_", bounds, x_adv), mask
    return _ead_kernel(
        x_adv, x, grad, shrunk, best, best_size, success, c, lr, beta, momentum, rule, *region
    )
