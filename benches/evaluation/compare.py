"""Runs rk.evaluate on one thread beside pyautoattack's saved results, and prints the table."""

import json
import time

import torch
import tqdm.auto  # noqa: F401 (so that no case pays for the import)

import robustkernels as rk
from benches.evaluation.cases import CASES, load, parser


def baseline(folder, name, images):
    """pyautoattack's letter for each of the first images, and its seconds by attack."""
    batches = json.loads((folder / "pyautoattack.json").read_text())["cases"][name]
    batches = batches[: -(-images // CASES[name].batch)]
    seconds = {
        attack: sum(b["seconds"][attack] for b in batches) for attack in batches[0]["seconds"]
    }
    return "".join(batch["images"] for batch in batches), seconds


def measure(name, arguments, seed):
    case = CASES[name]
    model, x, y = load(case, arguments)
    count = min(case.images, case.batch * (arguments.batches or case.images))
    # The same protocol gets the same batches. Our schedule gets its default.
    batch = {"batch_size": case.batch} if arguments.protocol == "autoattack" else {}
    settings = {"eps": case.eps, "norm": case.norm, "protocol": arguments.protocol, "seed": seed}
    started = time.process_time()
    report = rk.evaluate(model, (x[:count], y[:count]), progress=False, **settings, **batch)
    seconds = time.process_time() - started
    letters = "".join({None: ".", "clean": "x"}.get(stage, "a") for stage in report.samples.stage)
    if [a == "x" for a in letters] != [
        b == "x" for b in baseline(arguments.results, name, count)[0]
    ]:
        raise SystemExit(f"{name}: the baseline is of other weights. Remove it and run it again")
    return {
        "images": letters,
        "seconds": round(seconds, 2),
        "stages": {s.name: [s.fooled, s.passes, round(s.seconds, 2)] for s in report.stages},
        "warnings": report.warnings,
    }


def print_tables(folder, results):
    for protocol, cases in results.items():
        print(f"\n| {protocol} | Images | Its % | Our % | Missed | Extra | Its s | Our s | Ratio |")
        for name, seeds in cases.items():
            runs = list(seeds.values())
            theirs, seconds = baseline(folder, name, len(runs[0]["images"]))
            pairs = [list(zip(run["images"], theirs, strict=True)) for run in runs]
            ours, total = sum(run["seconds"] for run in runs) / len(runs), sum(seconds.values())
            cells = [
                name,
                len(theirs),
                f"{100 * theirs.count('.') / len(theirs):.1f}",
                ", ".join(f"{100 * run['images'].count('.') / len(theirs):.1f}" for run in runs),
                ", ".join(str(sum(a == "." != b for a, b in each)) for each in pairs),
                ", ".join(str(sum(b == "." != a for a, b in each)) for each in pairs),
                f"{total:.0f}",
                f"{ours:.1f}",
                f"{total / ours:.1f}",
            ]
            print("|", " | ".join(map(str, cells)), "|", *{w for r in runs for w in r["warnings"]})


def main():
    options = parser(__doc__)
    options.add_argument("--protocol", choices=list(rk.evaluation.PROTOCOLS), default="schedule")
    options.add_argument("--seeds", type=int, nargs="*", default=[0], help="none only prints")
    arguments = options.parse_args()
    torch.set_num_threads(1)
    path = arguments.results / "robustkernels.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for name in arguments.cases:
        for seed in arguments.seeds:
            runs = results.setdefault(arguments.protocol, {}).setdefault(name, {})
            runs[str(seed)] = measure(name, arguments, seed)
            path.write_text(json.dumps(results, indent=1) + "\n")
    print_tables(arguments.results, results)


if __name__ == "__main__":
    main()
