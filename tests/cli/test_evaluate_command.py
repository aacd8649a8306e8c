"""`robustkernels evaluate` and `attack`."""

import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import robustkernels as rk
from robustkernels.cli import main

NETWORK = "import robustkernels as rk\n\ndef make():\n    return rk.models.SmallCNN((1, 8, 8))\n"


@pytest.fixture(scope="module")
def trained():
    train, test = rk.data.load_digits()
    torch.manual_seed(0)
    model = rk.models.SmallCNN((1, 8, 8))
    rk.fit(model, train, epochs=4, lr=1e-2, progress=False)
    return model, *test[:10]


@pytest.fixture(autouse=True)
def folder(trained, tmp_path, monkeypatch):
    model, x, y = trained
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    rk.models.save_checkpoint(model, "ours.safetensors")
    save_file(model.state_dict(), "weights.safetensors")
    torch.save(model.state_dict(), "pickle.pt")
    Path("own_network.py").write_text(NETWORK)
    rk.data.save_npz("set.npz", x, y)
    for digit in range(10):
        Path(f"images/{digit}").mkdir(parents=True)
    for i, (image, label) in enumerate(zip(x, y, strict=True)):
        Image.fromarray((image[0] * 255).round().byte().numpy()).save(f"images/{label}/{i}.png")
    yield
    sys.modules.pop("own_network", None)


@pytest.mark.parametrize(
    "inputs",
    [
        "ours.safetensors --data digits --limit 10",
        "own_network:make --weights weights.safetensors --data set.npz",
        "own_network:make --weights ours.safetensors --data images --grey",
    ],
)
def test_evaluate_takes_each_kind_of_model_and_data(inputs, trained, capsys):
    assert main(f"evaluate {inputs} --eps 1/10 --output report.json".split()) == 0
    report = rk.evaluation.Report.load("report.json")
    expected = rk.evaluate(trained[0], trained[1:], eps=0.1, progress=False)
    assert report.per_class == expected.per_class and 0 < report.robust_accuracy < 1
    assert capsys.readouterr().out == f"{report}\n"


def test_evaluate_saves_examples_and_plots(trained):
    pytest.importorskip("matplotlib")
    outputs = "--examples adv.npz --plot-curve c.svg --plot-examples e.png --output r.json"
    assert main(f"evaluate ours.safetensors --data set.npz --eps 0.1 0.3 {outputs}".split()) == 0
    accuracy = rk.training.accuracy(trained[0], rk.data.load_npz("adv.npz"))
    assert accuracy == rk.evaluation.Report.load("r.json").robust_accuracy
    assert "<svg" in Path("c.svg").read_text() and Image.open("e.png").width > 0


@pytest.mark.parametrize(
    "attack",
    [
        "--eps 0.3",
        "--attack pgd --eps 2 --norm l2 --steps 5 --set restarts=2 --set stop_on_success=true",
        "--attack square --eps 0.4 --set queries=200 --set loss=ce",
        "--attack deepfool --set overshoot=1/20",
        "--attack bim --eps 0.5 --target 3",
        "--attack jsma --target 3 --set theta=1 --set gamma=0.5",
    ],
)
def test_attack_saves_what_it_reports(attack, trained, capsys):
    assert main(f"attack ours.safetensors --data set.npz {attack} --output adv.npz".split()) == 0
    accuracy = rk.training.accuracy(trained[0], rk.data.load_npz("adv.npz"))
    rows = capsys.readouterr().out.splitlines()
    assert accuracy <= 0.3 and rows[2].split()[-1] == f"{accuracy:.2%}"
    assert "--target" not in attack or float(rows[3].split()[-1][:-1]) >= 80


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("evaluate ours.safetensors --data set.npz", "required: --eps"),
        ("evaluate ours.safetensors --data set.npz --eps 8", "8/255"),
        ("evaluate ours.safetensors --data set.npz --eps 1/0", "not a number"),
        ("evaluate absent.safetensors --data set.npz --eps 0.1", "not a file"),
        ("evaluate pickle.pt --data set.npz --eps 0.1", "module:function --weights"),
        ("evaluate weights.safetensors --data set.npz --eps 0.1", "not a robustkernels checkpoint"),
        ("evaluate absent:make --data set.npz --eps 0.1", "No module named 'absent'"),
        ("evaluate own_network:absent --data set.npz --eps 0.1", "no function or class absent"),
        ("evaluate ours.safetensors --data images --eps 0.1", "shape [3, 8, 8]"),
        ("evaluate ours.safetensors --data mnist --eps 0.1", "needs --data-dir"),
        ("evaluate ours.safetensors --data minst --eps 0.1", "one of digits"),
        ("evaluate ours.safetensors --data set.npz --eps 0.1 --output no/r.json", "cannot write"),
        ("evaluate ours.safetensors --data set.npz --eps 0.1 --plot-curve c.doc", "suffix"),
        ("attack ours.safetensors --data set.npz", "needs --eps"),
        ("attack ours.safetensors --data set.npz --attack deepfool --eps 1", "no setting 'eps'"),
        ("attack ours.safetensors --data set.npz --eps 0.1 --set restarts=many", "not a number"),
        ("attack ours.safetensors --data set.npz --attack deepfool --target 1", "no --target"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause, capsys):
    with pytest.raises(SystemExit) as stop:
        sys.exit(main([*arguments.split(), "--quiet"]))
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code in (1, 2) and cause in line


def test_a_limit_on_a_folder_reaches_its_last_classes():
    flags = "--data images --grey --limit 5 --eps 0.1 --output r.json --quiet"
    assert main(["evaluate", "ours.safetensors", *flags.split()]) == 0
    labels = rk.evaluation.Report.load("r.json").samples.label
    assert len(labels) == 5 and max(labels) >= 7
