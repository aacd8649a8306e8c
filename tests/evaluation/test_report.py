import dataclasses
import json

import pytest
import torch

from robustkernels.evaluation import Report, Samples, plot_curve, plot_examples
from tests.evaluation.kit import evaluate


@pytest.fixture
def report(digits):
    model, *data = digits
    return evaluate(model, data, eps=[0.1, 0.05], bounds=(0, float("inf")), keep_examples=20)


def by_hand(labels, distances):
    stages = [{None: None, 0: "clean"}.get(distance, "square") for distance in distances]
    samples = Samples(labels, labels, labels, distances, stages)
    return Report({"eps": [0.1, 0.2]}, {}, [], samples, [])


def test_accuracies_follow_from_the_distances():
    report = by_hand([0, 0, 0, 2], [None, 0.0, 0.2, 0.1])
    assert (report.clean_accuracy, report.curve) == (0.75, {0.1: 0.5, 0.2: 0.25})
    assert report.per_class == {
        0: {"images": 3, "clean_accuracy": 2 / 3, "robust_accuracy": 1 / 3},
        2: {"images": 1, "clean_accuracy": 1, "robust_accuracy": 0},
    }
    with pytest.raises(ValueError, match="not among the radii"):
        report.is_robust(0.3)


@pytest.mark.parametrize("robust", [0, 13, 50])
@pytest.mark.parametrize("level", [0.95, 0.5])
def test_the_interval_is_wilsons(robust, level):
    stats = pytest.importorskip("scipy.stats")
    report = by_hand([0] * 50, [None] * robust + [0.1] * (50 - robust))
    expected = stats.binomtest(robust, 50).proportion_ci(level, "wilson")
    assert report.interval(level=level) == pytest.approx(tuple(expected), abs=1e-12)


def test_it_prints_each_stage_the_result_and_the_warnings(report):
    text = str(dataclasses.replace(report, warnings=["Look out."]))
    assert text.startswith("Protocol: robustkernels schedule 2. 60 images, linf norm, seed 0")
    rows = [line.split() for line in text.splitlines()]
    for stage in report.stages:
        assert [str(stage.eps), stage.name, str(stage.fooled), f"{stage.accuracy:.2%}"] in [
            r[:4] for r in rows
        ]
    assert ["robust", "at", "eps", "0.1", f"{report.robust_accuracy:.2%}"] in [r[:5] for r in rows]
    assert text.endswith("Warning: Look out.")


def test_it_saves_as_versioned_json(report, tmp_path):
    path = tmp_path / "report.json"
    report.save(path)
    saved = json.loads(path.read_text())
    assert saved["robust"][-1]["accuracy"] == report.robust_accuracy
    assert (
        saved["settings"]["bounds"] == [0, None] and saved["versions"]["torch"] == torch.__version__
    )
    assert Report.load(path) == report
    path.write_text(json.dumps(saved | {"version": 3}))
    with pytest.raises(ValueError, match="version 3"):
        Report.load(path)


def test_the_plots_show_the_report(report, tmp_path):
    pytest.importorskip("matplotlib")
    (line,) = plot_curve(report, tmp_path / "curve.png").axes[0].lines
    assert line.get_xydata().tolist() == [
        [0, report.clean_accuracy],
        *map(list, report.curve.items()),
    ]
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    first = next(i for i, distance in enumerate(report.samples.distance) if distance)
    panels = [axes.images[0].get_array()[..., 0] for axes in plot_examples(report, count=1).axes]
    clean, shift, attacked = (torch.from_numpy(panel.data) for panel in panels)
    torch.testing.assert_close(
        clean / clean.max(), report.images[first, 0] / report.images[first].max()
    )
    assert torch.equal((shift - 0.5).sign(), (attacked - clean).sign())
    with pytest.raises(ValueError, match="keep_examples"):
        plot_examples(dataclasses.replace(report, images=None))
