"""Carries a recipe out."""

import copy
from pathlib import Path
from typing import Any

from torch import nn

from robustkernels._utils.files import Location
from robustkernels.data import Augment, Data
from robustkernels.training.loop.fit import fit
from robustkernels.training.loop.folder import LAST
from robustkernels.training.loop.state import Epoch
from robustkernels.training.methods.classification import Standard
from robustkernels.training.methods.method import Method
from robustkernels.training.methods.passes import bare
from robustkernels.training.recipes.recipe import Recipe
from robustkernels.training.schedules import make_optimizer

_TEACHER = "teacher"


def holds_run(out: Path) -> bool:
    return any((folder / LAST).exists() for folder in (out, out / _TEACHER))


def fit_recipe(
    model: nn.Module,
    data: Data,
    recipe: Recipe,
    *,
    teacher: nn.Module | None = None,
    out: Location | None = None,
    progress: bool | str = True,
    **options: Any,
) -> list[Epoch]:
    """``rk.fit`` with the recipe's method and schedule, and any further ``options`` of ``fit``.

    Without a ``teacher``, the information bottleneck first trains a copy of ``model`` on clean
    data, by the same schedule, in the folder ``teacher`` of ``out``.
    """
    if teacher is not None and (recipe.method != "ib" or recipe.teacher_epochs):
        raise ValueError("a trained teacher is for the method ib, without teacher_epochs")

    def run(network: nn.Module, method: Method, label: str, **settings: Any) -> list[Epoch]:
        return fit(
            network,
            data,
            method=method,
            batch_size=recipe.batch_size,
            optimizer=make_optimizer(network, recipe.optimizer, recipe.lr, recipe.weight_decay),
            schedule=recipe.schedule,
            augment=Augment(shift=recipe.shift, flip=recipe.flip),
            ema=recipe.ema,
            eps_ramp=recipe.eps_ramp if method.attack else 0.0,
            progress=bool(progress) and label,
            **settings,
            **options,
        )

    if recipe.method == "ib" and teacher is None:
        teacher, folder = copy.deepcopy(bare(model)), out and Path(out, _TEACHER)
        clean = Standard(loss=recipe.make_method(teacher).loss)
        run(teacher, clean, _TEACHER, epochs=recipe.teacher_epochs or recipe.epochs, out=folder)
    label = progress if isinstance(progress, str) else recipe.method
    return run(model, recipe.make_method(teacher), label, epochs=recipe.epochs, out=out)
