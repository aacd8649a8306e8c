"""`.ci/gpu` must not waste a machine that is hard to come by."""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

script = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / ".ci/gpu")))
Stage = script.Stage


def python(program):
    return [[sys.executable, "-c", program]]


def run_all(folder, *phases):
    has_passed = script.run_all(list(phases), folder, lambda: {"commit": "0", "device": "cpu"})
    return has_passed, json.loads((folder / "summary.json").read_text())["stages"]


def test_a_timeout_keeps_what_was_found_and_later_stages_run(tmp_path):
    results = tmp_path / "slow.json"
    slow = (
        "import time\n"
        "print('tests/test_a.py::test_b[cuda] FAILED')\n"
        "try:\n    time.sleep(60)\n"
        f"finally:\n    open({str(results)!r}, 'w').write('[1]')"
    )
    has_passed, stages = run_all(
        tmp_path,
        (2, [Stage("slow", python(slow), results=results)]),
        (60, [Stage("next", python("pass"))]),
    )
    assert not has_passed and [s["status"] for s in stages.values()] == ["timed out", "passed"]
    assert stages["slow"]["failed tests"] == ["tests/test_a.py::test_b[cuda]"]
    assert stages["slow"]["results"] == [1]
    assert "[slow] tests/test_a.py" in (tmp_path / "log.txt").read_text()


def test_a_failed_build_ends_the_run(tmp_path):
    (_, [build]), *_ = script.plan("cuda", tmp_path, None)
    build.commands = python("exit(1)")
    has_passed, stages = run_all(tmp_path, (60, [build]), (60, [Stage("next", python("pass"))]))
    assert not has_passed and list(stages) == ["build"]


@pytest.mark.parametrize("name", ["memcheck", "racecheck"])
def test_a_sanitizer_that_cannot_run_is_a_failure(tmp_path, monkeypatch, name):
    monkeypatch.setenv("PATH", str(tmp_path))
    stages = {s.name: s for _, stages in script.plan("cuda", tmp_path, None) for s in stages}
    has_passed, found = run_all(tmp_path, (60, [stages[name]]))
    assert not has_passed and found[name]["said"] == "compute-sanitizer is not installed"
