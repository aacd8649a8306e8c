"""Runs pyautoattack's standard protocol on one thread, and keeps each image's result.

One unit of work is one attack on one batch. The results are saved after each, so the script can be
stopped and started again. It exits with 3 if `--seconds` ran out first.
"""

import json
import sys
import time
from importlib.metadata import version

import torch
from pyautoattack import AutoAttack

from benches.evaluation.cases import CASES, load, parser

# In the results, an image is "." while it stands, or else the letter of what made it fail.
LETTERS = {"clean": "x", "apgd-ce": "c", "apgd-t": "t", "fab-t": "f", "square": "s"}


def run_unit(case, model, x, y, attack, batch):
    standing = torch.tensor([letter == "." for letter in batch["images"]])
    protocol = AutoAttack(model, eps=case.eps, norm=case.norm.capitalize(), seed=0)
    protocol.attacks_to_run = [attack]
    started, x_adv = time.process_time(), x.clone()
    if attack != "clean" and standing.any():
        x_adv[standing] = protocol.run_standard_evaluation(x[standing], y[standing])[0]
    batch["seconds"][attack] = round(time.process_time() - started, 2)
    with torch.no_grad():
        fell = (standing & (model(x_adv).argmax(1) != y)).tolist()
    pairs = zip(fell, batch["images"], strict=True)
    batch["images"] = "".join(LETTERS[attack] if new else old for new, old in pairs)


def main():
    options = parser(__doc__)
    options.add_argument("--seconds", type=float, default=float("inf"), help="start no unit later")
    arguments = options.parse_args()
    torch.set_num_threads(1)
    path, started = arguments.results / "pyautoattack.json", time.monotonic()
    results = json.loads(path.read_text()) if path.exists() else {"cases": {}}
    results["versions"] = {name: version(name) for name in ("pyautoattack", "torch")}
    for name in arguments.cases:
        case, loaded = CASES[name], None
        batches = results["cases"].setdefault(name, [])
        for number, start in enumerate(range(0, case.images, case.batch)[: arguments.batches]):
            if number == len(batches):
                batches.append(
                    {"images": "." * min(case.batch, case.images - start), "seconds": {}}
                )
            for attack in [a for a in LETTERS if a not in batches[number]["seconds"]]:
                model, x, y = loaded = loaded or load(case, arguments)
                if time.monotonic() - started > arguments.seconds:
                    sys.exit(3)
                rows = slice(start, start + case.batch)
                run_unit(case, model, x[rows], y[rows], attack, batches[number])
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(results, indent=1) + "\n")
                print(name, number, attack, batches[number]["seconds"][attack], flush=True)


if __name__ == "__main__":
    main()
