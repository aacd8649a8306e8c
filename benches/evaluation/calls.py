"""Counts the model calls of rk.evaluate. Where launches dominate, they set its time.

From the repository's root: python -m benches.evaluation.calls --data DIR
"""

import argparse
import statistics
import sys
from pathlib import Path

import torch

import robustkernels as rk
from benches.attacks import outside

MODEL, IMAGES, EPS, BATCH_SIZE = "mnist_cnn_a_adv", 2048, 0.3, 256
MOST_CALLS, MOST_SIZES_OFF_THE_CPU = 6000, 8


class Counted(torch.nn.Module):
    """A model that logs its passes gets no fast copy, so it sees them all."""

    def __init__(self, model):
        super().__init__()
        self.model, self.sizes = model, []

    def forward(self, x):
        self.sizes.append(len(x))
        return self.model(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the outside data and models")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    model = Counted(outside.load_model(arguments.data, MODEL)).to(arguments.device)
    data = outside.load_images(arguments.data, MODEL, IMAGES)
    report = rk.evaluate(model, data, eps=EPS, batch_size=BATCH_SIZE, progress=False)
    calls, sizes = len(model.sizes), len(set(model.sizes))
    print(
        f"{calls:,} calls in {sizes} sizes, at a median batch of "
        f"{statistics.median(model.sizes):g}; {report.robust_accuracy:.2%} robust"
    )
    return calls > MOST_CALLS or (arguments.device != "cpu" and sizes > MOST_SIZES_OFF_THE_CPU)


if __name__ == "__main__":
    sys.exit(main())
