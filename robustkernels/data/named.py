"""The data sets that have a name."""

from collections.abc import Callable
from functools import partial

from robustkernels.data.cifar import load_cifar10, load_cifar100
from robustkernels.data.digits import load_digits
from robustkernels.data.files import Location
from robustkernels.data.image_set import Splits
from robustkernels.data.mnist import load_fashion_mnist, load_mnist

_READERS: dict[str, Callable[[Location], Splits]] = {
    "mnist": load_mnist,
    "fashion-mnist": load_fashion_mnist,
    "cifar10": load_cifar10,
    "cifar100": load_cifar100,
    "cifar100-coarse": partial(load_cifar100, coarse=True),
}
NAMES = ("digits", *_READERS)


def load_named(name: str, folder: Location | None = None) -> Splits:
    """One of ``NAMES``. All but the digits are read from ``folder``."""
    if name not in NAMES:
        raise ValueError(f"no data set is named {name!r}; choose from {', '.join(NAMES)}")
    if name == "digits":
        return load_digits()
    if folder is None:
        raise ValueError(f"{name} needs the folder that holds its files")
    return _READERS[name](folder)
