"""Times both protocols of rk.evaluate on one device. It needs no outside data and no peer."""

import argparse
import json
from pathlib import Path

import robustkernels as rk

EPS = 0.15


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()

    train, test = rk.data.load_digits()
    model = rk.models.SmallCNN((1, 8, 8)).to(arguments.device)
    rk.fit(model, train, method=rk.training.PGDAT(eps=EPS), epochs=10, lr=5e-3, progress=False)
    results = rk.build_info() | {"device": arguments.device}
    for protocol in rk.evaluation.PROTOCOLS:
        report = rk.evaluate(
            model, test, eps=EPS, protocol=protocol, batch_size=512, progress=False
        )
        facts = ("robust_accuracy", "seconds", "passes")
        results[protocol] = {name: getattr(report, name) for name in facts}
        print(protocol, results[protocol], flush=True)
        if arguments.json:  # After each, in case a time limit ends the run.
            arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
