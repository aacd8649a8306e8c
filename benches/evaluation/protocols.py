"""Times both protocols of rk.evaluate, and pyautoattack if it is installed. It needs no data."""

import argparse
import importlib.util
import json
import time
from functools import partial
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

    def ours(protocol, replay=False):
        options = rk.attacks.EngineOptions(replay=replay)
        report = rk.evaluate(
            model, test, eps=EPS, protocol=protocol, batch_size=512, options=options, progress=False
        )
        return {name: getattr(report, name) for name in ("robust_accuracy", "seconds", "passes")}

    def theirs():
        from pyautoattack import AutoAttack

        x, y = test.to(arguments.device)[:]
        attack, started = AutoAttack(model.eval(), eps=EPS, device=x.device), time.perf_counter()
        x_adv = attack.run_standard_evaluation(x, y, batch_size=512)[0]
        accuracy = float((model(x_adv).argmax(1) == y).float().mean())
        return {"robust_accuracy": accuracy, "seconds": time.perf_counter() - started}

    runs = {"schedule": partial(ours, "schedule")}
    if arguments.device != "cpu":
        runs["schedule, replayed"] = partial(ours, "schedule", replay=True)
    runs["autoattack"] = partial(ours, "autoattack")
    if importlib.util.find_spec("pyautoattack"):
        runs["pyautoattack"] = theirs
    for name, run in runs.items():
        results[name] = run()
        print(name, results[name], flush=True)
        if arguments.json:  # After each, in case a time limit ends the run.
            arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
