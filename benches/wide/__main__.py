"""Times what users call on inputs that nothing was tuned to, and lists each part's worst first.

From the repository's root: python -m benches.wide [ops attacks methods scale loaders commands]
"""

import argparse
import json
from pathlib import Path

import torch

import robustkernels as rk
from benches.wide import attacks, jobs, ops
from robustkernels._utils.tables import format_table

PARTS = {
    "ops": ops.rows,
    "attacks": attacks.rows,
    "methods": jobs.methods,
    "scale": jobs.scale,
    "loaders": jobs.loaders,
    "commands": jobs.commands,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()
    report = rk.build_info()
    for part in arguments.parts:
        torch.manual_seed(0)
        rows = report[part] = list(PARTS[part](arguments.device))
        rows.sort(key=lambda row: row.get("speed-up", 0))
        cells = [[f"{v:.3g}" if isinstance(v, float) else str(v) for v in r.values()] for r in rows]
        print(format_table([list(rows[0]), *cells], "<" * len(rows[0])), end="\n\n", flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1) + "\n")


main()
