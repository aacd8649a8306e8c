"""Turns inputs, labels and batches, in the forms that users have them, into tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Batch = tuple[Tensor, Tensor]

INPUT_KEYS = ("pixel_values", "image", "images", "img", "x", "input", "inputs", "features", "data")
LABEL_KEYS = ("label", "labels", "y", "target", "targets", "class", "cls")


def as_inputs(x: Any, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor as it is, or a copy of a NumPy array as a floating-point tensor.

    Args:
        x: a tensor, or an array of floats, bools or bytes. Bytes are divided by 255.
        dtype: what an array becomes; by default, torch's default dtype.
    """
    if isinstance(x, Tensor):
        return x
    if hasattr(x, "getbands"):
        raise TypeError("inputs are PIL images: give the data set a transform such as ToTensor()")
    if not hasattr(x, "__array__"):
        raise TypeError(f"inputs must be a tensor or a NumPy array, not a {type(x).__name__}")
    array, dtype = np.asarray(x), dtype or torch.get_default_dtype()
    if array.dtype.kind not in "fb" and array.dtype != np.uint8:
        raise TypeError(
            f"an array of inputs must hold floats or bytes, not {array.dtype}: "
            "pass x / 255 for pixels from 0 to 255, or x.astype('float32') for other numbers"
        )
    copy = torch.from_numpy(array.astype("f8" if dtype == torch.float64 else "f4", order="C"))
    return (copy.div_(255) if array.dtype == np.uint8 else copy).to(dtype)


def as_labels(y: Any, count: int) -> Tensor:
    """Class indices as an int64 tensor ``[count]``, on the device that they were on.

    Args:
        y: a tensor, array or list of shape ``[count]`` or ``[count, 1]``, of integers, bools or
            floats that are whole numbers.
        count: the number of inputs that they belong to.
    """
    labels = y if isinstance(y, Tensor) else _label_tensor(y)
    shape = list(labels.shape)
    if labels.ndim > 1 and labels.shape[1:].numel() != 1:
        raise _not_indices(f"of shape {shape}")
    if labels.numel() != count:
        raise ValueError(
            f"{count} inputs but {labels.numel()} labels: give one class index per sample"
        )
    if labels.is_floating_point() and not bool((labels.frac() == 0).all()):
        raise _not_indices("fractions or NaN")
    return (labels if labels.ndim == 1 else labels.reshape(count)).long()


def as_batch(batch: Any, dtype: torch.dtype | None = None) -> Batch:
    """The inputs and the labels of a batch, through ``as_inputs`` and ``as_labels``.

    Args:
        batch: a pair, a longer tuple that starts with the two, or a dict with one of the usual
            keys for each, such as ``pixel_values`` and ``labels``.
        dtype: what an array of inputs becomes.
    """
    x, y = unpack(batch)
    x = as_inputs(x, dtype)
    if not x.ndim:
        raise ValueError("inputs must have a batch dimension, and these are one number")
    return x, as_labels(y, len(x))


def unpack(item: Any) -> tuple[Any, Any]:
    """The input and the label of a sample or a batch, unconverted."""
    if isinstance(item, Mapping):
        return item[pick_key(item, INPUT_KEYS)], item[pick_key(item, LABEL_KEYS)]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise TypeError(
            f"the data must give a pair of an image and its label, or a dict, not {item!r:.80}"
        )
    return item[0], item[1]


def pick_key(item: Mapping[Any, Any], usual: Sequence[str]) -> Any:
    found = [key for key in item if str(key).lower() in usual]
    if "pixel_values" in found:  # A Hugging Face transform leaves its source beside it.
        return "pixel_values"
    if len(found) != 1:
        raise ValueError(
            f"the data has the keys {list(item)}, and needs exactly one of {', '.join(usual)}; "
            "or make it give pairs of an image and its label"
        )
    return found[0]


def collate(samples: Sequence[Any], dtype: torch.dtype | None = None) -> Batch:
    """Stacks samples into a batch. Their other fields may be anything, as they are not read."""
    xs, ys = zip(*map(unpack, samples), strict=True)
    inputs = [as_inputs(np.array(x) if isinstance(x, list) else x, dtype) for x in xs]
    if len(shapes := {tuple(x.shape) for x in inputs}) > 1:
        raise ValueError(f"the samples differ in shape, such as {sorted(shapes)[:2]}: resize them")
    labels = torch.stack(ys) if all(isinstance(y, Tensor) for y in ys) else ys
    return as_batch((torch.stack(inputs), labels))


def _label_tensor(y: Any) -> Tensor:
    array = np.asarray(y)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"labels must be class indices, not {y!r:.60}")
    return torch.from_numpy(array.astype("f8" if array.dtype.kind == "f" else "i8", order="C"))


def _not_indices(found: str) -> TypeError:
    return TypeError(
        f"labels must be class indices, not soft labels, but are {found}. "
        "For soft or one-hot labels, pass y.argmax(1)"
    )
