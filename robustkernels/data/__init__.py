"""Data sets: small ones held in memory and batched on the device, and folders of images."""

from robustkernels.data.augment import Augment
from robustkernels.data.cifar import load_cifar10, load_cifar100
from robustkernels.data.conversion import as_batch, as_inputs, as_labels
from robustkernels.data.digits import load_digits
from robustkernels.data.image_folder import ImageFolder
from robustkernels.data.image_set import ImageSet, Splits
from robustkernels.data.mnist import load_fashion_mnist, load_mnist
from robustkernels.data.named import NAMES, load_named
from robustkernels.data.npz import load_npz, save_npz
from robustkernels.data.source import Data, DataSource

__all__ = [
    "NAMES",
    "Augment",
    "Data",
    "DataSource",
    "ImageFolder",
    "ImageSet",
    "Splits",
    "as_batch",
    "as_inputs",
    "as_labels",
    "load_cifar10",
    "load_cifar100",
    "load_digits",
    "load_fashion_mnist",
    "load_mnist",
    "load_named",
    "load_npz",
    "save_npz",
]
