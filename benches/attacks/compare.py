"""Times each attack beside the other libraries that are installed, and reports strength with time.

From the repository's root: python -m benches.attacks.compare --help
"""

import argparse
import collections
import gc
import itertools
import json
import math
import os
import re
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

import robustkernels as rk
from benches.attacks import cases, peers
from benches.measure import peak_bytes

OURS = "robustkernels"
NORMS = {"carlini_wagner": 2, "ead": 1, "deepfool": 2, "deepfool_linf": math.inf, "jsma": 0}


def contenders(case, model, x, settings, options, libraries):
    ours = getattr(rk.attacks, case.attack.removesuffix("_l2").removesuffix("_linf"))
    found = {OURS: partial(ours, model, **settings, options=options)}
    for name, build in (peers.INSTALLED | peers.PLAIN).items():
        if name in libraries and name not in case.skip:
            found[name] = build(model, x, case.attack, SimpleNamespace(**settings))
    found = {name: attack for name, attack in found.items() if attack}
    if options.precision:
        autocast = torch.autocast(x.device.type, options.precision)
        found |= {name: autocast(attack) for name, attack in found.items() if name != OURS}
    return found


def shortened(settings, steps):
    """The same attack with little to do, for warming up and for measuring memory."""
    limits = {"steps": 10 if "lr" in settings else steps, "search_steps": 1, "gamma": 0.003}
    return {
        key: min(value, limits[key]) if key in limits else value for key, value in settings.items()
    }


def timed(attack, x, y):
    wait = torch.cuda.synchronize if x.is_cuda else lambda: None
    torch.manual_seed(0)
    x = x.clone()  # Some libraries write to their input.
    wait()
    start = time.perf_counter()
    result = attack(x, y)
    wait()
    return time.perf_counter() - start, result.detach()


def memory_of(attack, x, y):
    """NumPy's arrays are not counted, which favours ART."""
    gc.collect()  # Or another library's garbage could be freed meanwhile, and count as a saving.
    return peak_bytes(partial(attack, x.clone(), y), x.device)


def profile(attack, x, y):
    """The operations that take most of the time, and how many samples go through the model."""
    with torch.profiler.profile(record_shapes=True) as profiler:
        seconds, _ = timed(attack, x, y)
    shares = collections.Counter()
    for event in profiler.key_averages():
        name = "convolutions" if "conv" in event.key.lower() else event.key.split("::")[-1]
        shares[name] += event.self_device_time_total if x.is_cuda else event.self_cpu_time_total
    losses = (event for event in profiler.events() if event.name == "robustkernels::attack_loss")
    passes = sum(event.input_shapes[0][0] for event in losses) / len(x)
    top = ", ".join(f"{name} {time / seconds / 1e6:.0%}" for name, time in shares.most_common(5))
    return f"{passes:.1f} forward passes a sample; {top}"


@torch.no_grad()
def strength(case, model, x, y, result):
    """How many images end up fooled, and the median norm over those that started out right."""
    is_fooled = torch.eq if case.attack == "jsma" else torch.ne
    fooled, already = (is_fooled(model(each).argmax(1), y) for each in (result, x))
    record = {"fooled": int(fooled.sum())}
    if case.attack in NORMS:
        norms = torch.linalg.vector_norm((result - x).flatten(1), NORMS[case.attack], dim=1)
        record["norm"] = float(norms.masked_fill(~fooled, math.inf)[~already].median())
    return record


def measure(case, arguments, options):
    model, x, y = cases.load(case, arguments.data, arguments.device)
    torch.compiler.reset()
    if case.attack == "jsma":
        y = (y + 1) % 10
    build = partial(contenders, case, model, x, options=options, libraries=arguments.peers)
    brief = build(shortened(case.settings, 3))
    if arguments.memory:
        return {name: {"bytes": memory_of(attack, x, y)} for name, attack in brief.items()}
    attacks, times, records = build(case.settings), {name: [] for name in brief}, {}
    # Three steps make our fast copy, and compile for every layout of the iterate.
    for name in {OURS, "compiled", "frozen"} & brief.keys():
        brief[name](x.clone(), y)
    # One peer warms the kernels and the memory that they all use.
    for attack in list(build(shortened(case.settings, 1)).values())[1:2]:
        attack(x.clone(), y)
    if arguments.profile:
        return {OURS: {"profile": profile(attacks[OURS], x, y)}}
    # The libraries take turns, so that a slow spell of the machine falls on all of them.
    for _, (name, attack) in itertools.product(range(arguments.repeats), attacks.items()):
        if sum(times[name]) < arguments.seconds:
            seconds, result = timed(attack, x, y)
            times[name].append(seconds)
            records[name] = records.get(name) or strength(case, model, x, y, result)
    return {name: {"seconds": min(times[name]), **records[name]} for name in attacks}


def is_as_strong(peer, ours, images):
    """Allows for two images or 1% of noise in the count, and 2% in the median norm."""
    enough = peer["fooled"] >= ours["fooled"] - max(2, images / 100)
    return enough and peer.get("norm", 0) <= 1.02 * ours.get("norm", 0)


def describe(record):
    if "profile" in record:
        return record["profile"]
    if "bytes" in record:
        return f"{record['bytes'] / 2**20:.1f} MiB"
    norm = f", {record['norm']:.4g}" if "norm" in record else ""
    return f"{record['seconds']:.3g} s ({record['fooled']}{norm})"


def verdict(records, images):
    ours, others = records[OURS], {k: v for k, v in records.items() if k != OURS}
    if not others:
        return "no peer"
    if "bytes" in ours:
        leanest = min(peer["bytes"] for peer in others.values())
        return f"{ours['bytes'] / leanest:.2f} of the leanest peer's"
    equals = [peer for peer in others.values() if is_as_strong(peer, ours, images)]
    fastest = min(peer["seconds"] for peer in equals or others.values())
    note = "" if equals else ", and every peer is weaker"
    if not all(is_as_strong(ours, peer, images) for peer in others.values()):
        note = ", but a peer is stronger"
    return f"{fastest / ours['seconds']:.2f}x{note}"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    data = os.environ.get("ROBUSTKERNELS_TEST_DATA", Path(__file__).parents[3] / "shared")
    add("--device", type=torch.device, default="cpu")
    add("--data", type=Path, default=data, help="the outside data; trained models need it")
    add("--only", default="", help="a regular expression on work/attack/model/images")
    add("--peers", nargs="*", default=peers.DEFAULT, choices=[*peers.INSTALLED, *peers.PLAIN])
    add("--scale", type=int, default=1, help="multiplies every batch, to fill a GPU")
    add("--images", type=int, help="replaces the size of every batch")
    add("--repeats", type=int, default=5, help="the fastest of at most this many runs counts")
    add("--seconds", type=float, default=1.5, help="a library is not run again after this long")
    add("--memory", action="store_true", help="measure peak memory, and not time")
    add("--profile", action="store_true", help="say where our time goes, and not how long it is")
    add("--replay", action="store_true", help="run our passes as CUDA graphs")
    add("--precision", choices=["bfloat16", "float16"], help="run every library under autocast")
    add("--json", type=Path, help="also write the results here")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    precision = arguments.precision and getattr(torch, arguments.precision)
    options = rk.attacks.EngineOptions(replay=arguments.replay, precision=precision)
    report = {"device": str(arguments.device), "options": repr(options), **rk.build_info()}
    print(report, f"\nNot installed: {', '.join(peers.MISSING) or 'none'}\n")
    columns = [OURS, *arguments.peers]
    print("| Case |", " | ".join(columns), "| Result |\n" + "| --- " * (len(columns) + 2) + "|")
    for case in cases.CASES:
        if not re.search(arguments.only, case.name):
            continue
        if case.model not in cases.UNTRAINED and not arguments.data.is_dir():
            print(f"| {case.name} | skipped: no outside data |")
            continue
        case = replace(case, images=arguments.images or case.images * arguments.scale)
        try:
            records = report[case.name] = measure(case, arguments, options)
        except ModuleNotFoundError as error:
            print(f"| {case.name} | skipped: needs {error.name} |")
            continue
        cells = [describe(records[name]) if name in records else "" for name in columns]
        result = verdict(records, case.images)
        print(f"| {case.name} |", " | ".join(cells), f"| {result} |", flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
