"""Carries a recipe out."""

import warnings
from pathlib import Path
from typing import Any

from torch import nn

from robustkernels._utils.distributed import Ranks
from robustkernels._utils.files import Location
from robustkernels._utils.modules import copy_model, device_of, unwrap_model
from robustkernels._utils.seeds import seeded
from robustkernels.data import Augment, Data
from robustkernels.training.loop.fit import fit
from robustkernels.training.loop.folder import LAST, check_free
from robustkernels.training.loop.options import FitOptions
from robustkernels.training.loop.setup import Setup
from robustkernels.training.loop.state import Epoch
from robustkernels.training.loop.training_loop import UselessModel
from robustkernels.training.methods.classification import Standard
from robustkernels.training.methods.method import Method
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
    """``rk.fit`` with the recipe's method and schedule.

    Args:
        model: such as ``recipe.make_model`` gives.
        data: as for ``rk.fit``.
        recipe: such as ``named_recipe`` gives.
        teacher: for a method that takes one. Without it, a copy of ``model`` is trained first on
            clean data, by the same schedule, in the folder ``teacher`` of ``out``.
        out: the run's folder.
        progress: whether to show a progress bar, or its label.
        options: any further ones of ``rk.fit``.
    """
    if teacher is not None and (not recipe.needs_teacher or recipe.teacher_epochs):
        raise ValueError("a trained teacher is for the method ib, without teacher_epochs")

    def keywords(network: nn.Module, method: Method, label: str, **changes: Any) -> dict[str, Any]:
        chosen = recipe.settings_for(FitOptions) | options | changes
        chosen |= dict(method=method, progress=bool(progress) and label)
        chosen |= {} if method.attack else dict(eps_ramp=0.0)
        optimizer = make_optimizer(network, recipe.optimizer, chosen.pop("lr"), recipe.weight_decay)
        return dict(optimizer=optimizer, augment=Augment(**recipe.settings_for(Augment))) | chosen

    if recipe.needs_teacher and teacher is None:
        teacher, folder = copy_model(unwrap_model(model)), out and Path(out, _TEACHER)
        # The student's call is checked first, or its refusal would come after the teacher's run.
        student = keywords(model, recipe.make_method(teacher), "", resume=False)
        with seeded(0, device_of(model)):
            Setup(model, data, FitOptions(**student), Ranks())
        if out is not None:
            goes_on = bool(options.get("resume")) and holds_run(Path(out, _TEACHER).expanduser())
            check_free(Path(out).expanduser(), goes_on)
        clean = Standard(loss=recipe.make_method(teacher).loss)
        epochs = recipe.teacher_epochs or options.get("epochs", recipe.epochs)
        with warnings.catch_warnings():  # It would be taken for the student's.
            warnings.simplefilter("ignore", UselessModel)
            fit(teacher, data, **keywords(teacher, clean, _TEACHER, epochs=epochs, out=folder))
    label = progress if isinstance(progress, str) else recipe.method
    return fit(model, data, **keywords(model, recipe.make_method(teacher), label, out=out))
