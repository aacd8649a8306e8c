"""The data sets that have a name, and where they are published."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from robustkernels._utils.files import Location
from robustkernels.data.cifar import load_cifar10, load_cifar100
from robustkernels.data.digits import load_digits
from robustkernels.data.download import Download
from robustkernels.data.image_set import Splits
from robustkernels.data.mnist import load_fashion_mnist, load_mnist

# Addresses, checksums and folders are torchvision's, so one download serves both libraries.
_MNIST = Download(
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    {
        "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
        "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
    },
    "MNIST/raw",
)
_FASHION_MNIST = Download(
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    {
        "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
        "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
        "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
    },
    "FashionMNIST/raw",
)
_KRIZHEVSKY = "https://www.cs.toronto.edu/~kriz/"
_CIFAR10 = Download(_KRIZHEVSKY, {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"})
_CIFAR100 = Download(_KRIZHEVSKY, {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"})

_PUBLISHED: dict[str, tuple[Callable[[Location], Splits], Download]] = {
    "mnist": (load_mnist, _MNIST),
    "fashion-mnist": (load_fashion_mnist, _FASHION_MNIST),
    "cifar10": (load_cifar10, _CIFAR10),
    "cifar100": (load_cifar100, _CIFAR100),
    "cifar100-coarse": (partial(load_cifar100, coarse=True), _CIFAR100),
}
NAMES = ("digits", *_PUBLISHED)


def load_named(
    name: str, folder: Location | None = None, *, download: bool = False, progress: bool = True
) -> Splits:
    """The training and the test set of a published data set.

    Args:
        name: one of ``NAMES``.
        folder: holds its files. The digits need none.
        download: fetch the files into ``folder`` if they are not there.
        progress: show a bar while they come.
    """
    if name not in NAMES:
        raise ValueError(f"no data set is named {name!r}; choose from {', '.join(NAMES)}")
    if name == "digits":
        return load_digits()
    if folder is None:
        raise ValueError(f"{name} needs the folder that holds its files, or is to hold them")
    read, files = _PUBLISHED[name]
    try:
        return read(folder)
    except FileNotFoundError as error:
        if not download:
            raise FileNotFoundError(
                f"{error}. To fetch {name}, pass download=True (--download)"
            ) from None
    files.fetch(Path(folder).expanduser(), progress=progress)
    return read(folder)
