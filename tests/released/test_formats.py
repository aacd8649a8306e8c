"""Files that a released version wrote still open, whole. Never write those in v1/ again."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import robustkernels as rk

FILES = Path(__file__).with_name("v1")
Y = torch.arange(24) % 3
X = (torch.arange(24 * 16) * 7 % 11 / 64).view(24, 1, 4, 4) + 0.375 * Y.view(-1, 1, 1, 1)
EVALUATION = dict(eps=[0.01, 0.2], keep_examples=2, progress=False)


def train(out, **options):
    torch.manual_seed(0)
    backbone = rk.models.SmallCNN((1, 4, 4), 3, widths=(4, 4), hidden=4)
    exits = rk.models.MultiExit(backbone, ["layer1", "layer2"], 3, X, fusion=False)
    model = torch.nn.Sequential(rk.models.Normalize([0.5], [0.25]), exits)
    options |= dict(method=rk.training.FastAT(0.05), epochs=3, lr=0.05, validation=(X, Y))
    return model, rk.fit(model, (X, Y), batch_size=8, out=out, progress=False, **options)


def test_a_checkpoint_rebuilds_its_model():
    model = rk.models.load_checkpoint(FILES / "run/best.safetensors").model
    expected = torch.tensor(json.loads((FILES / "logits.json").read_text()))
    torch.testing.assert_close(model(X[:4]), expected)


def test_an_interrupted_run_goes_on(tmp_path):
    stored = (FILES / "run/metrics.jsonl").read_text().splitlines()
    _, history = train(shutil.copytree(FILES / "run", tmp_path / "run"), resume=True)
    _, unbroken = train(tmp_path / "unbroken")
    assert [vars(epoch) for epoch in history[:2]] == list(map(json.loads, stored))
    assert history[2].loss == pytest.approx(unbroken[2].loss, rel=1e-3)


def test_a_report_and_its_chunks_give_the_same_figures(tmp_path):
    report = rk.evaluation.Report.load(FILES / "report.json")
    saved, again = json.loads((FILES / "report.json").read_text()), report.to_dict()
    assert all(again[key] == saved[key] for key in ("samples", "stages", "settings", "per_class"))
    model = rk.models.load_checkpoint(FILES / "run/best.safetensors").model
    chunks = shutil.copytree(FILES / "chunks", tmp_path / "chunks")
    resumed = rk.evaluate(model, (X, Y), resume=chunks, **EVALUATION)
    assert (resumed.stages, resumed.samples) == (report.stages, report.samples)
