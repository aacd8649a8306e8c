"""Data sets, held in memory and batched on the device."""

from robustkernels.data.augment import Augment
from robustkernels.data.batching import Data, as_batches
from robustkernels.data.digits import load_digits
from robustkernels.data.image_set import ImageSet, Splits
from robustkernels.data.mnist import load_mnist

__all__ = ["Augment", "Data", "ImageSet", "Splits", "as_batches", "load_digits", "load_mnist"]
