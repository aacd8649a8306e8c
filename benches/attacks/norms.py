"""FMN and sigma-zero beside adv-lib's, and the evaluations in L1 and L0 beside the usual attacks.

From the repository's root: python -m benches.attacks.norms --outside FOLDER
Times are CPU seconds on one thread.
"""

import argparse
import math
import time
from functools import partial
from pathlib import Path

import torch

import robustkernels as rk
from benches.attacks.outside import load_images, load_model
from benches.attacks.peers import adv_lib_attacks

ORDERS = {"linf": math.inf, "l2": 2, "l1": 1, "l0": 0}
# Each model's radius in L1 and in L0, at which a fair part of the images withstands the attacks.
RADII = {
    "mnist_cnn_a_adv": (5, 5),
    "mnist_conv_small_nat": (8, 8),
    "cifar10_cnn_a_adv": (6, 6),
    "cifar10_resnet2b_adv": (6, 6),
    "mnist_trades": (4, 4),
    "cifar10_resnet20": (1.5, 2),
}
# Steps: ours, and adv-lib's. The last pair of each attack has our default.
STEPS = {"fmn": [(100, 100), (100, 300)], "sigma_zero": [(100, 100), (500, 1000)]}


def timed(job):
    torch.manual_seed(0)
    start = time.process_time()
    result = job()
    return result, time.process_time() - start


def distances(model, x, y, x_adv, norm):
    sizes = (x_adv.detach() - x).flatten(1).norm(ORDERS[norm], dim=1)
    return sizes.masked_fill(model(x_adv).argmax(1) == y, math.inf)


def smallest(attack, name, model, x, y):
    is_right = model(x).argmax(1) == y
    x, y, peer = x[is_right], y[is_right], getattr(adv_lib_attacks(), attack)
    for norm in ORDERS if attack == "fmn" else ["l0"]:
        # Its authors advise a longer step in Linf.
        settings = {"norm": ORDERS[norm], "α_init": 10 if norm == "linf" else 1}  # noqa: RUF001
        for own_steps, peer_steps in STEPS[attack]:
            jobs = (
                partial(rk.attacks.ATTACKS[attack], model, x, y, norm=norm, steps=own_steps),
                partial(peer, model, x, y, steps=peer_steps, **settings)
                if attack == "fmn"
                else partial(peer, model, x, y, peer_steps),
            )
            (own, own_time), (other, peer_time) = map(timed, jobs)
            medians = (distances(model, x, y, each, norm).median() for each in (own, other))
            cells = f"{own_steps} / {peer_steps}", *(f"{median:.4g}" for median in medians)
            yield name, norm, *cells, f"{own_time:.2f}", f"{peer_time / own_time:.1f}x"


def evaluation(norm, name, model, x, y):
    eps = RADII[name][norm == "l0"]

    def peer():
        if norm == "l0":
            return distances(model, x, y, adv_lib_attacks().sigma_zero(model, x, y), norm) > eps
        from pyautoattack import AutoAttack

        x_adv = AutoAttack(model, norm="L1", eps=eps, seed=0).run_standard_evaluation(x, y)[0]
        return model(x_adv).argmax(1) == y

    report, own_time = timed(lambda: rk.evaluate(model, (x, y), eps=eps, norm=norm, progress=False))
    is_left, peer_time = timed(peer)
    is_left &= model(x).argmax(1) == y
    is_robust = torch.tensor([stage is None for stage in report.samples.stage])
    counts = len(x), is_robust.sum(), is_left.sum(), (is_robust & ~is_left).sum()
    yield name, eps, *map(int, counts), f"{own_time:.2f}", f"{peer_time / own_time:.1f}x"


_SMALLEST = "model", "norm", "steps", "our median", "adv-lib's", "our seconds", "speed"
_LEFT = "model", "eps", "images", "we leave", "peer leaves", "only peer fools", "seconds", "speed"
PARTS = {
    "fmn": (smallest, _SMALLEST),
    "sigma_zero": (smallest, _SMALLEST),
    "l1": (evaluation, _LEFT),
    "l0": (evaluation, _LEFT),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outside", type=Path, required=True, help="holds data/models/zoo.py")
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--models", nargs="+", choices=list(RADII), default=list(RADII)[:4])
    parser.add_argument("--first", type=int, default=100, help="the place of the first test image")
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--steps", type=int, nargs=2, help="ours and adv-lib's")
    arguments = parser.parse_args()
    if arguments.steps:
        STEPS.update(dict.fromkeys(STEPS, (arguments.steps,)))
    torch.set_num_threads(1)
    for part in arguments.parts:
        measure, headings = PARTS[part]
        print(f"\n{part}\n|", " | ".join(headings), "|")
        for name in arguments.models:
            model = load_model(arguments.outside, name).eval().requires_grad_(False)
            images = load_images(arguments.outside, name, arguments.first + arguments.images)
            x, y = (each[arguments.first :] for each in images)
            rk.attacks.fmn(model, x, y, steps=8)  # The first call of a process loads libraries.
            for row in measure(part, name, model, x, y):
                print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
