"""Turns the op benchmarks' JSON into Markdown tables and judges them against the targets.

python -m benches.report RESULTS.json
"""

import json
import math
import sys
from collections import defaultdict
from pathlib import Path

DIVERSITY = ("ensemble_diversity_loss", "logdet_diversity")
KL = ("feature_kl", "information_bottleneck_loss")
STEPS = ("linf_step_", "l2_step_")
LARGE = 10**6  # Elements.
BEYOND_CACHE = 8 * 10**6


def targets(op, elements, device):
    """The speed-up wanted over each contender."""
    if device == "cuda":
        if op in KL:
            return {"eager": 3} | ({"compiled": 2} if elements < LARGE else {})
        return {"eager": 10, "compiled": 3} if op == DIVERSITY[0] else {}
    if op in STEPS:
        return {"same bytes": 1 / 1.3, "compiled": 1}
    if op in DIVERSITY:
        return {"eager": 10 if elements >= LARGE else 5, "compiled": 3}
    return {"eager": 3, "compiled": 2} if op in (*KL, "branch_average") else {}


def wall_seconds(entry):
    return entry["stats"]["median"] / entry["extra_info"]["calls"]


def device_seconds(entry):
    return entry["extra_info"].get("replay_seconds")


def row(op, shape, entries, seconds_of, device, copy_rate):
    seconds = {name: seconds_of(entry) for name, entry in entries.items() if seconds_of(entry)}
    elements, fused = math.prod(map(int, shape.split("x"))), seconds["fused"]
    empty, missed = seconds.get("empty", 0), []
    for name, wanted in targets(op, elements, device).items():
        allowed = seconds.get(name, math.inf) / wanted
        # A target below the cost of the path itself becomes 1.3 times that cost.
        if fused > (1.3 * empty if allowed < empty else allowed):
            missed.append(name)
    facts = entries["fused"]["extra_info"]
    cells = [f"`{op}`", shape, f"{fused * 1e6:.1f}", f"{empty * 1e6:.1f}"]
    for name in ("eager", "compiled", "same bytes"):
        cells.append(f"{seconds[name] / fused:.2f}x" if name in seconds else "")
    timed = [name for name in ("fused", "eager", "compiled") if name in entries]
    peaks = [entries[name]["extra_info"]["peak"] for name in timed]
    cells.append(" / ".join(f"{peak / 2**20:.2f}" for peak in peaks))
    if device == "cuda":
        share = facts.get("moved", 0) / fused / copy_rate
        cells.append(f"{share:.0%}" if share else "")
        missed += ["bandwidth"] if elements >= BEYOND_CACHE and 0 < share < 0.8 else []
    return [*cells, ", ".join(missed)]


def table(results, seconds_of):
    device = results["machine_info"]["robustkernels"]["device"]
    groups, copy_rate = defaultdict(dict), math.nan
    for entry in results["benchmarks"]:
        facts = entry["extra_info"]
        if facts.get("op") == "copy":
            copy_rate = facts["moved"] / seconds_of(entry)
        elif "contender" in facts:
            groups[facts["op"], facts["shape"]][facts["contender"]] = entry
    header = ["Op", "Shape", "Fused, µs", "Empty, µs", "vs eager", "vs compiled", "vs same bytes"]
    header += ["Peak MiB: fused / eager / compiled"]
    header += ["Of copy bandwidth", "Missed"] if device == "cuda" else ["Missed"]
    rows = [
        row(op, shape, entries, seconds_of, device, copy_rate)
        for (op, shape), entries in groups.items()
        if {"fused", "eager"} <= entries.keys() and seconds_of(entries["fused"])
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def main(path):
    results = json.loads(Path(path).read_text())
    print(table(results, wall_seconds))
    if any(device_seconds(entry) for entry in results["benchmarks"]):
        print("\nDevice time under graph replay:\n\n" + table(results, device_seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
