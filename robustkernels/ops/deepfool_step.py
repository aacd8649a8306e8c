from typing import Any

from torch import Tensor

from robustkernels.ops import dispatch
from robustkernels.ops.in_place import in_place
from robustkernels.ops.region import split_bounds
from robustkernels.reference import deepfool_step as reference
from robustkernels.reference.step import Bounds

_kernel = dispatch.kernels.deepfool_step_.default


@dispatch.fake("deepfool_step_")
def _(x_adv: Tensor, normals: Tensor, gaps: Tensor, *arguments: Any) -> Tensor:
    return gaps.new_empty(gaps.shape, dtype=dispatch.working_dtype(x_adv, normals, gaps))


@in_place(reference.deepfool_step_, 0)
def deepfool_step_(
    x_adv: Tensor,
    normals: Tensor,
    gaps: Tensor,
    /,
    *,
    norm: str = "l2",
    overshoot: float = 0.02,
    extra: float = 0.0,
    inward: bool = False,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """One step of DeepFool on rows [B, D], in place on `x_adv`. Returns normals' lengths [B, K].

    Boundary k lies `gaps[:, k]` logits away along `normals[:, k]`, so its distance is the gap over
    the normal's length in the dual norm. The step towards the nearest is `(distance + extra) *
    (1 + overshoot)` long, and is then clipped. `inward` first drops the components of each normal
    that the bounds already block. A sample with no boundary in reach stays where it is.

    Args:
        x_adv: the iterates, which the step moves in place.
        normals: of the boundaries [B, K, D].
        gaps: to them, in logits [B, K].
        norm: "l2" or "linf".
        overshoot: the share by which the step goes past the boundary.
        extra: added to each distance.
        inward: whether to leave out what the bounds block.
        bounds: None, or two sides: each None, a number, or one per channel or per feature.
        mask: where it is 0, nothing moves.
    """
    region = *split_bounds("deepfool_step_", bounds, x_adv), mask
    return _kernel(x_adv, normals, gaps, norm, overshoot, extra, inward, *region)
