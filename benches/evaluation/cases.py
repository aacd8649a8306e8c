"""The models, images and radii on which rk.evaluate is compared with pyautoattack."""

import argparse
import importlib.util
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_model, save_model

import robustkernels as rk

RESULTS = Path(__file__).with_name("results")


@dataclass(frozen=True)
class Case:
    model: str
    data: str
    norm: str
    eps: float
    images: int
    batch: int = 125  # pyautoattack's


CASES = {
    "mnist_cnn_a_adv": Case("mnist_cnn_a_adv", "mnist", "linf", 0.3, 500),
    "cifar10_cnn_a_adv": Case("cifar10_cnn_a_adv", "cifar10", "linf", 2 / 255, 500),
    "mnist_student": Case("mnist_student", "mnist", "linf", 0.2, 500),
    "fashion_multi_exit": Case("fashion_multi_exit", "fashion-mnist", "linf", 0.1, 200, 100),
    "mnist_cnn_a_adv_l2": Case("mnist_cnn_a_adv", "mnist", "l2", 2.0, 125),
    "cifar10_resnet2b_adv": Case("cifar10_resnet2b_adv", "cifar10", "linf", 2 / 255, 500),
    "cifar10_cnn_a_adv_l2": Case("cifar10_cnn_a_adv", "cifar10", "l2", 0.25, 125),
    "mnist_student_l2": Case("mnist_student", "mnist", "l2", 1.5, 125),
    "mnist_conv_small_nat": Case("mnist_conv_small_nat", "mnist", "linf", 0.1, 500),
    "mnist_trades": Case("mnist_trades", "mnist", "linf", 0.3, 125, 25),
    "cifar10_resnet20": Case("cifar10_resnet20", "cifar10", "linf", 1 / 255, 40, 20),
}


def parser(description, cases=CASES):
    result = argparse.ArgumentParser(description=description)
    result.add_argument("cases", nargs="*", default=list(cases))
    result.add_argument("--zoo", type=Path, required=True, help="the folder of zoo.py")
    result.add_argument("--data", type=Path, required=True, help="the folder of the data sets")
    result.add_argument("--trained", type=Path, required=True, help="keeps the models trained here")
    result.add_argument("--results", type=Path, default=RESULTS, help="the folder of both sides'")
    result.add_argument("--batches", type=int, help="only this many of the baseline's batches")
    return result


def load(case, folders):
    """The model, and the first test images with their labels."""
    data = rk.data.load_named(case.data, folders.data)
    if case.model in _RECIPES:
        model = _trained(case.model, data.train, folders.trained)
    else:
        model = outside_module(folders.zoo, "zoo").load(case.model)
    return model, *data.test[: case.images]


def outside_module(folder, name):
    spec = importlib.util.spec_from_file_location(name, folder / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _multi_exit():
    backbone = rk.models.CifarResNet(8, in_channels=1, width=8)
    taps, example = ["layer1", "layer2", "layer3"], torch.zeros(1, 1, 28, 28)
    return rk.models.MultiExit(backbone, taps, 10, example, pyramid_width=16, exit_width=32)


def _train_multi_exit(model, train):
    attack = rk.training.FastStep(0.1)
    method = rk.training.EnsembleDiversity(weights=(1, 2, 3), attack=attack, clean_weight=0)
    rk.fit(model, train[:30000], method=method, epochs=1, lr=1e-2, batch_size=64)


def _train_student(model, train):
    rk.fit(model, train, epochs=1, lr=5e-3)
    rk.fit(
        model, train, method=rk.training.InformationBottleneck(model, eps=0.2), epochs=1, lr=5e-3
    )


_RECIPES = {
    "mnist_student": (rk.models.SmallCNN, _train_student),
    "fashion_multi_exit": (_multi_exit, _train_multi_exit),
}


def _trained(name, train, folder):
    build, fit = _RECIPES[name]
    torch.manual_seed(0)
    model, path = build(), folder / f"{name}.safetensors"
    if not path.exists():
        fit(model, train)
        save_model(model, path)
    load_model(model, path)
    return model.eval()
