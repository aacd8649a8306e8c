import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

import robustkernels as rk
from robustkernels.cli import main
from robustkernels.reproduction.demo import comparison, speedup


def test_info_shows_every_build_fact(capsys):
    assert main(["info"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert dict(re.split(r" {2,}", line, maxsplit=1) for line in lines) == rk.build_info()


def test_a_short_demo_trains_a_robust_student_and_times_each_op(monkeypatch, capsys):
    epochs = {"plain_epochs": 10, "multi_exit_epochs": 4, "student_epochs": 10}
    demo = dataclasses.replace(comparison.DEMOS["digits"], test_images=120, **epochs)
    monkeypatch.setitem(comparison.DEMOS, "digits", demo)
    monkeypatch.setattr(speedup, "_ROUNDS", 1)
    assert main(["demo"]) == 0

    out, bars = capsys.readouterr()
    rows = re.findall(r"^(\S+) .* ([\d.]+)% +([\d.]+)%$", out, re.MULTILINE)
    robust = {name: float(value) for name, _, value in rows}
    assert list(robust) == ["plain", "multi-exit", "student"]
    assert all(float(clean) > 85 for _, clean, _ in rows)
    assert robust["student"] > robust["plain"] + 15
    timed = set(re.findall(r"^(\w+) .* us +[\d.]+x$", out, re.MULTILINE))
    assert timed == {"ensemble_diversity_loss", "information_bottleneck_loss", "linf_step_"}
    assert "train student: 100%" in bars and "attack student: 100%" in bars


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "required: COMMAND"),
        ("demo --data cifar", "invalid choice"),
        ("demo --seed -1", "--seed must be"),
        ("demo --data mnist", "needs --data-dir"),
        ("demo --data-dir .", "is for --data mnist"),
        ("demo --data mnist --data-dir absent", "absent is not a folder"),
        ("demo --data mnist --data-dir .", "no train-images-idx3-ubyte"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(arguments.split()))
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code in (1, 2)
    assert cause in line


def test_the_package_runs_as_a_module_and_passes_on_the_exit_status():
    command = [sys.executable, "-m", "robustkernels", "demo", "--data", "mnist"]
    result = subprocess.run(command, cwd=Path(rk.__file__).parents[1], capture_output=True)
    assert result.returncode == 1
    assert b"needs --data-dir" in result.stderr
