"""Trains a recipe on CIFAR-10 and evaluates the model, with the time that each takes.

From the repository's root: python -m benches.training.cifar10 --help
"""

import argparse
import json
import time
from pathlib import Path

import torch

import robustkernels as rk
from robustkernels.training import RECIPES, fit_recipe, named_recipe

WANTED, STAND_IN, EPS = "quick", "fast-at", 8 / 255


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the folder that holds CIFAR-10")
    add("--device", type=torch.device, default="cpu")
    add("--images", type=int, default=1000, help="how many test images to evaluate")
    add("--replay", action="store_true", help="run the steps and the passes as CUDA graphs")
    add("--rehearse", action="store_true", help="a few images and a small model")
    add("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()
    results = rk.build_info()

    def note(**facts):
        print(facts, flush=True)
        results.update(facts)
        if arguments.json:  # After each, in case a time limit ends the run.
            arguments.json.write_text(json.dumps(results, indent=2) + "\n")

    name = WANTED if WANTED in RECIPES else STAND_IN
    train, test = rk.data.load_named("cifar10", arguments.data)
    smaller = dict(model="resnet8", epochs=1) if arguments.rehearse else {}
    if arguments.rehearse:
        train, arguments.images = rk.data.ImageSet(*train[:256]), 2
    recipe = named_recipe(name, "cifar10", **smaller)
    said = name if name == WANTED else f"{name}, standing in: there is no recipe {WANTED}"
    note(recipe=said, model=recipe.model, epochs=recipe.epochs, replay=arguments.replay)

    torch.manual_seed(0)
    model, started = recipe.make_model((3, 32, 32), 10).to(arguments.device), time.perf_counter()

    def on_epoch(epoch, _):
        note(epochs_done=epoch.epoch, training_seconds=time.perf_counter() - started)

    fit_recipe(model, train, recipe, replay=arguments.replay, on_epoch=on_epoch, progress=False)
    options = rk.attacks.EngineOptions(replay=arguments.replay)
    for protocol in list(rk.evaluation.PROTOCOLS)[: 1 if arguments.rehearse else None]:
        data = test[: arguments.images]
        report = rk.evaluate(
            model, data, eps=EPS, protocol=protocol, batch_size=512, options=options, progress=False
        )
        facts = ("clean_accuracy", "robust_accuracy", "seconds")
        note(**{protocol: {"images": len(data[1])} | {f: getattr(report, f) for f in facts}})


if __name__ == "__main__":
    main()
