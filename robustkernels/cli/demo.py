"""`robustkernels demo`."""

import argparse
import time
from pathlib import Path

import torch

from robustkernels._utils.tables import format_table
from robustkernels.cli import inputs
from robustkernels.data import ImageSet, Splits, load_digits, load_mnist
from robustkernels.native import build_info
from robustkernels.reproduction.demo.comparison import DEMOS, PGD_STEPS, Trainer, compare_models
from robustkernels.reproduction.demo.speedup import time_kernels

HELP = "Train three small models, attack each with PGD, and time the kernels."

_TRAINING = {
    "plain": "small CNN, cross-entropy",
    "multi-exit": "ResNet-8 with three exits, ensemble diversity loss",
    "student": "small CNN, Fast-AT batches and IB loss",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", choices=list(DEMOS), default="digits", help="default: digits, with no download"
    )
    parser.add_argument("--data-dir", type=Path, metavar="DIR", help="the folder that holds MNIST")
    inputs.add_device_and_seed(parser)


def run(arguments: argparse.Namespace) -> None:
    started = time.perf_counter()
    device, demo = inputs.read_device(arguments), DEMOS[arguments.data]
    data = _load(arguments.data, arguments.data_dir)
    train, test = data.train.to(device), ImageSet(*data.test[: demo.test_images]).to(device)
    print(f"Training on {len(train):,} images of {arguments.data}; {_hardware(device)}", flush=True)

    scores = compare_models(Trainer(train, demo, arguments.seed), test)
    print(f"\nAccuracy on {len(test):,} test images; the attack has Linf radius {demo.eps}")
    rows = [
        [name, _TRAINING[name], f"{s.clean:.1%}", f"{s.robust:.1%}"] for name, s in scores.items()
    ]
    print(format_table([["model", "training", "clean", f"PGD-{PGD_STEPS}"], *rows], "<<>>"))

    print(
        "\nKernels against eager PyTorch, measured now (losses: forward and backward)", flush=True
    )
    rows = [
        [t.op, "x".join(map(str, t.shape)), _micro(t.plain), _micro(t.fused), f"{t.speedup:.1f}x"]
        for t in time_kernels(device)
    ]
    print(format_table([["op", "shape", "PyTorch", "fused", "speed-up"], *rows], "<<>>>"))
    print(f"\nDone in {time.perf_counter() - started:.0f} s")


def _load(name: str, folder: Path | None) -> Splits:
    if name == "digits":
        if folder is not None:
            raise ValueError("--data-dir is for --data mnist; the digits need no folder")
        return load_digits()
    if folder is None:
        raise ValueError("--data mnist needs --data-dir, the folder that holds its four files")
    return load_mnist(folder)


def _hardware(device: torch.device) -> str:
    info = build_info()
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, CUDA kernels: {info['cuda kernels']}"
    return f"CPU kernels: {info['cpu kernels in use']}, threads: {info['cpu threads']}"


def _micro(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f} us"
