"""Trained models and test images from the folder of outside data, which the repository lacks."""

import functools
import lzma
import runpy

import torch

import robustkernels as rk


def load_model(folder, name):
    return runpy.run_path(str(folder / "data/models/zoo.py"))["load"](name)


@functools.cache
def _test_set(folder, is_mnist):
    if is_mnist:
        test = rk.data.load_mnist(folder / "data/mnist").test
        return test.images, test.labels
    raw = bytearray(lzma.decompress((folder / "data/cifar10/test_batch.bin.xz").read_bytes()))
    records = torch.frombuffer(raw, dtype=torch.uint8).view(-1, 3073)
    return records[:, 1:].reshape(-1, 3, 32, 32) / 255, records[:, 0].long()


def load_images(folder, name, count):
    """The first test images of the data set that model `name` was trained on, and their labels."""
    return tuple(each[:count].clone() for each in _test_set(folder, name.startswith("mnist")))
