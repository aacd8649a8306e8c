"""AutoAttack's standard protocol."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from robustkernels._utils.modules import Model
from robustkernels._utils.torch_private import untraced
from robustkernels.attacks.apgd import run_apgd
from robustkernels.attacks.engine import EngineOptions
from robustkernels.attacks.fab import run_fab
from robustkernels.attacks.problem import Bounds, Budget
from robustkernels.attacks.search import Ball, Search, open_search
from robustkernels.attacks.square import run_square

STANDARD_STAGES: dict[str, Callable[[Search], object]] = {
    "apgd-ce": partial(run_apgd, loss="ce", steps=100),
    "apgd-t": partial(run_apgd, loss="dlr", rivals=9, steps=100),
    "fab-t": partial(run_fab, rivals=9, steps=100),
    "square": partial(run_square, queries=5000),
}


@untraced
def autoattack(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    eps: Budget,
    norm: str = "linf",
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
    generator: torch.Generator | None = None,
    options: EngineOptions | None = None,
) -> Tensor:
    """APGD-CE, APGD-T, FAB-T and Square, each on what the others left (Croce and Hein, 2020).

    A sample that is not fooled comes back clean. `rk.evaluate(..., protocol="autoattack")` runs the
    same on a whole data set, and gives a report.
    """
    ball = Ball(eps, norm, bounds, mask)
    with open_search("autoattack", model, x, y, ball, False, generator, options, 100) as search:
        if search is None:
            return x.detach().clone()
        for stage in STANDARD_STAGES.values():
            stage(search)
        return search.result()
