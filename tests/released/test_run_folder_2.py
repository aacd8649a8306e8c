"""Version 2 of a run's folder still resumes. Never write the files in v2/run again."""

import json
import shutil
from pathlib import Path

import pytest

from tests.released.test_formats import train

RUN = Path(__file__).with_name("v2") / "run"


def test_an_interrupted_run_goes_on(tmp_path):
    """It was stopped between the second epoch's last batch and its validation."""
    stored = (RUN / "metrics.jsonl").read_text().splitlines()
    _, history = train(shutil.copytree(RUN, tmp_path / "run"), resume=True)
    _, unbroken = train(tmp_path / "unbroken")
    assert [vars(history[0])] == list(map(json.loads, stored))
    assert [e.loss for e in history] == pytest.approx([e.loss for e in unbroken], rel=1e-3)
