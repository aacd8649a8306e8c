"""Images a second for each method in rk.fit, beside the same recipe in plain PyTorch.

From the repository's root: python -m benches.training.speed --help
The images are noise of CIFAR-10's shape: no method's work depends on them. On one CPU thread the
clock is the process's CPU time, which other load disturbs less than it does wall time.
"""

import argparse
import copy
import itertools
import json
import statistics
import time
import warnings
from pathlib import Path

import torch

import robustkernels as rk
from benches.training import plain
from robustkernels.training import fit_recipe, named_recipe
from robustkernels.training.loop.acceleration import autocast_type

SHAPE, CLASSES = (3, 32, 32), 10
PEERS = ("eager", "compiled")


class Stopwatch:
    """Batches are timed from the start of one to the start of the next, after the warm-up."""

    def __init__(self, arguments):
        self.device, self.warm_up, self.marks = arguments.device, arguments.warm_up, []
        is_serial = self.device.type == "cpu" and torch.get_num_threads() == 1
        self.clock = time.process_time if is_serial else time.perf_counter

    def mark(self):
        if self.device.type == "cuda":  # Waiting here would leave the GPU idle between batches.
            self.marks.append(torch.cuda.Event(enable_timing=True))
            self.marks[-1].record()
        else:
            self.marks.append(self.clock())

    def batch_seconds(self):
        pairs = itertools.pairwise(self.marks[self.warm_up :])
        if self.device.type == "cuda":
            torch.cuda.synchronize()
            return statistics.median(a.elapsed_time(b) / 1e3 for a, b in pairs)
        return statistics.median(b - a for a, b in pairs)


class Timed(rk.data.ImageSet):
    """Marks each batch as it is fetched."""

    def __init__(self, data, watch):
        super().__init__(data.images, data.labels)
        self.watch = watch

    def to(self, device):
        return self

    def __getitem__(self, rows):
        self.watch.mark()
        return super().__getitem__(rows)


def ours(recipe, model, data, arguments):
    watch, teacher = Stopwatch(arguments), copy.deepcopy(model) if recipe.method == "ib" else None
    options = dict(compile=arguments.compile, replay=arguments.replay, validation=None)
    options["precision"] = getattr(torch, arguments.precision, "auto")
    (epoch,) = fit_recipe(
        model, Timed(data, watch), recipe, teacher=teacher, progress=False, **options
    )
    del watch.marks[0]  # The look at one batch with which fit starts.
    watch.mark()
    return watch.batch_seconds(), epoch.data_seconds / epoch.seconds


def theirs(name, recipe, model, data, arguments, is_compiled):
    wrap, method = plain.METHODS[name]
    model = wrap(model) if wrap else model
    settings = dict(lr=recipe.lr, weight_decay=recipe.weight_decay)
    if recipe.optimizer == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, **settings)
    else:
        optimizer = torch.optim.Adam(model.parameters(), **settings)
    half = autocast_type(arguments.precision, arguments.device)  # As ours, so that it is fair.
    torch.compiler.reset()
    losses = method(torch.compile(model.train()) if is_compiled else model.train())
    watch, augment = Stopwatch(arguments), rk.data.Augment(shift=recipe.shift, flip=recipe.flip)
    for x, y in Timed(data, watch).batches(recipe.batch_size, shuffle=True):
        updates = losses(augment(x), y)
        while True:
            with torch.autocast(x.device.type, half, enabled=half is not None):
                if (loss := next(updates, None)) is None:
                    break
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    watch.mark()
    return watch.batch_seconds()


def measure(name, arguments):
    size, device = arguments.batch_size, arguments.device
    recipe = named_recipe(
        name, "cifar10", model=arguments.model, epochs=1, batch_size=size, lr=1e-3
    )
    torch.manual_seed(0)
    count = size * (arguments.warm_up + arguments.batches)
    data = rk.data.ImageSet(torch.rand(count, *SHAPE), torch.randint(CLASSES, (count,))).to(device)
    model = recipe.make_model(SHAPE, CLASSES).to(device)
    seconds, data_share = ours(recipe, copy.deepcopy(model), data, arguments)
    record = {"robustkernels": size / seconds, "data_share": data_share}
    for peer in arguments.peers:
        twin = copy.deepcopy(model)
        record[peer] = size / theirs(name, recipe, twin, data, arguments, peer == "compiled")
    return record


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--device", type=torch.device, default="cpu")
    add("--only", nargs="+", choices=list(plain.METHODS), default=list(plain.METHODS))
    add("--peers", nargs="*", choices=PEERS, default=PEERS)
    add("--model", help="default: resnet8 on a CPU, preact-resnet18 elsewhere")
    add("--batch-size", type=int, default=128)
    add("--batches", type=int, default=5, help="the median of this many counts")
    add("--warm-up", type=int, default=2, help="batches before those")
    add("--precision", choices=["auto", "float32", "bfloat16", "float16"], default="auto")
    add("--compile", action="store_true", help="compile our updates")
    add("--replay", action="store_true", help="run our steps as CUDA graphs")
    add("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()
    arguments.model = arguments.model or (
        "resnet8" if arguments.device.type == "cpu" else "preact-resnet18"
    )
    return arguments


def main():
    arguments = parse_arguments()
    warnings.filterwarnings("ignore", "fit: the trained model")  # Noise teaches it nothing.
    report = {"arguments": vars(arguments), **rk.build_info(), "images_a_second": {}}
    report["plain attacks"] = plain.attacks.__name__
    print(f"{arguments.model}, batches of {arguments.batch_size}, {rk.build_info()}\n")
    print("| Recipe | `rk.fit` | Eager | Compiled | Loading |\n" + "| --- " * 5 + "|")
    for name in arguments.only:
        report["images_a_second"][name] = record = measure(name, arguments)
        speed = record["robustkernels"]
        peers = [
            f"{record[peer]:,.0f} ({speed / record[peer]:.2f}x)" if peer in record else "skipped"
            for peer in PEERS
        ]
        cells = [name, f"{speed:,.0f}", *peers, f"{record['data_share']:.1%}"]
        print("|", " | ".join(cells), "|", flush=True)
        if arguments.json:  # After each, in case a time limit ends the run.
            arguments.json.write_text(json.dumps(report, indent=2, default=str) + "\n")


if __name__ == "__main__":
    main()
