"""The recipes that have a name. Each has settings for each data set."""

from collections.abc import Callable
from functools import partial
from typing import Any

from robustkernels._utils.settings import keywords_of
from robustkernels.training.methods.method import METHODS, Method
from robustkernels.training.recipes.recipe import Recipe, find

Settings = dict[str, Any]

_SGD = dict(optimizer="sgd", lr=0.1, weight_decay=5e-4)
# A small network that meets its whole radius at once can settle on one answer for every image.
_SMALL = dict(model="small-cnn", eps_ramp=0.3)
_GREY: dict[str, Settings] = {
    "digits": dict(_SMALL, eps=0.15, epochs=30, batch_size=64, lr=5e-3),
    "mnist": dict(_SMALL, eps=0.3, epochs=12, lr=3e-3),
    "fashion-mnist": dict(_SMALL, eps=0.1, epochs=12, lr=3e-3),
}
_CIFAR100 = ("cifar100", "cifar100-coarse")


def _augmentation(data: str, grey_shift: int = 0) -> Settings:
    """None for the user's own images, whose meaning a flip or a shift might change."""
    if data == "cifar10" or data in _CIFAR100:
        return dict(shift=4, flip=True)
    if data in ("mnist", "fashion-mnist") and grey_shift:
        return dict(shift=grey_shift, flip=data == "fashion-mnist")
    return {}


def _stages(*epochs: int) -> Settings:
    """The rate falls tenfold from each stage to the next."""
    total = sum(epochs)
    drops = tuple(sum(epochs[:count]) / total for count in range(1, len(epochs)))
    return dict(epochs=total, schedule=drops)


def _baseline(method: str, data: str) -> Settings:
    return (_GREY.get(data) or _SGD | _stages(100, 5, 5) | _augmentation(data)) | {"method": method}


def _default(data: str) -> Settings:
    return _baseline("pgd-at", data) | ({} if data in _GREY else {"ema": 0.999})


def _fast_at(data: str) -> Settings:
    settings = _baseline("fast-at", data)
    return settings if data in _GREY else settings | dict(epochs=30, lr=0.2, schedule="triangular")


def _wei(data: str, **settings: Any) -> Settings:
    stages = _stages(20, 20) if data in _GREY else _stages(80, 40, 40, 20)
    return dict(model="resnet32", **stages, **_augmentation(data, grey_shift=2), **settings)


def _wei_exits(variant: str, data: str, **settings: Any) -> Settings:
    loss = dict(method="ensemble-diversity", loss="diversity", weights=(1, 2, 3))
    return _wei(data, variant=variant, **loss, **settings)


def _wei_adversarial(data: str) -> Settings:
    least, most = (0.05, 0.2) if data in _GREY else (0.01, 0.05)
    return _wei_exits("F+D", data, attack="pgd", least_eps=least, eps=most)


def _dong(data: str) -> Settings:
    if data in _GREY:
        return dict(method="ib", model="small-cnn", beta=1e-3, epochs=60, schedule="constant")
    stages = _stages(100, 10, 5) if data in _CIFAR100 else _stages(120, 5, 5)
    return dict(method="ib", model="resnet18", beta=1e-5, **_SGD, **stages, **_augmentation(data))


def _dong_vgg(data: str) -> Settings:
    return _dong(data) | _SGD | _stages(100, 45, 10) | {"model": "vgg16"}


_RECIPES: dict[str, Callable[[str], Settings]] = {
    "default": _default,
    "standard": partial(_baseline, "standard"),
    "fast-at": _fast_at,
    **{name: partial(_baseline, name) for name in ("pgd-at", "trades", "adt", "feature-scatter")},
    "adp": partial(_wei, method="adp"),
    "b": partial(_wei, method="standard"),
    "f": partial(_wei_exits, "F", gamma=0.0, mu=0.0),
    "d": partial(_wei_exits, "D"),
    "f+d": partial(_wei_exits, "F+D"),
    "advt+f+d": _wei_adversarial,
    "ib": _dong,
    "ib-vgg16": _dong_vgg,
}
RECIPES = tuple(_RECIPES)


def _own_to(method: str) -> set[str]:
    return set(keywords_of(METHODS[method])) - set(keywords_of(Method))


def named_recipe(name: str = "default", data: str = "", **changes: Any) -> Recipe:
    """One of ``RECIPES``, to suit a data set.

    Args:
        name: of the recipe.
        data: the name of a data set. Other data gets CIFAR-10's settings.
        changes: any settings of ``Recipe``.
    """
    settings = find("recipe", name, _RECIPES)(data)
    if changes.get("method") not in (None, settings["method"]):
        # Such as the bottleneck's beta, which would be a thousandth of that of TRADES.
        settings = {k: v for k, v in settings.items() if k not in _own_to(settings["method"])}
    recipe = Recipe(**settings | changes)
    if not recipe.is_adversarial and (unused := sorted({"eps", "eps_ramp"} & set(changes))):
        raise ValueError(
            f"the method {recipe.method} has no attack, so it has no use for {', '.join(unused)}; "
            "name an attack to give it one"
        )
    return recipe
