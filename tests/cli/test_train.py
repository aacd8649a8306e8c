import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import robustkernels as rk
from robustkernels.cli import main, train_settings
from robustkernels.models import load_checkpoint
from robustkernels.training.recipes.recipe import METHODS
from tests.training.kit import assert_same_weights

SHORT = "--data digits --limit 48 --validation 16 --epochs 1 --quiet"


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def train(words):
    assert main(["train", *words.split()]) == 0


def model_in(folder, name="last"):
    return load_checkpoint(Path(folder, f"{name}.safetensors")).model


def own_network():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))


@pytest.mark.parametrize("method", METHODS)
def test_each_method_leaves_a_model_that_can_be_rebuilt(method):
    train(f"{SHORT} --method {method} --out run")
    record = json.loads(Path("run/metrics.jsonl").read_text())
    assert record["images"] == 32
    is_clean = method in ("standard", "ensemble-diversity", "adp")
    assert (record["robust_accuracy"] is None) == is_clean
    assert hasattr(model_in("run", "best"), "branches") == (is_clean and method != "standard")


def test_runs_get_new_folders_and_the_printed_command_evaluates_one(capsys):
    train(SHORT)
    train(f"{SHORT} --seed 1")
    said = capsys.readouterr().out
    assert "Warning: the trained model is about as good as a constant" in said
    command = shlex.split(said.split("To test it: robustkernels ")[-1])
    assert command[1] == "runs/digits-pgd-at-2/best.safetensors"
    assert main([*command, "--limit", "4", "--quiet"]) == 0
    first, second = (model_in(f"runs/digits-pgd-at-{n}").classifier.bias for n in (1, 2))
    assert not torch.equal(first, second)


def test_a_file_gives_the_run_that_flags_do_and_flags_override_it():
    train(f"{SHORT} --method trades --eps 8/255 --batch-size 8 --schedule 1/2 --flip --out flags")
    lines = (
        'method = "trades"',
        'eps = "8/255"',
        "batch-size = 8",
        "schedule = [0.5]",
        "flip = true",
    )
    Path("run.toml").write_text("\n".join([*lines, "epochs = 9"]))
    train(f"run.toml {SHORT} --out file")
    train("flags/settings.toml --quiet --out again")
    assert_same_weights(model_in("file"), model_in("flags"))
    assert_same_weights(model_in("again"), model_in("flags"))
    method = load_checkpoint("file/last.safetensors").metadata["training"]["settings"]["method"]
    assert (method["class"], method["attack"]["eps"]) == ("TRADES", 8 / 255)


def test_a_teacher_is_trained_first_unless_one_is_given():
    train(f"{SHORT} --method ib --teacher-epochs 2 --out first")
    assert len(Path("first/teacher/metrics.jsonl").read_text().splitlines()) == 2
    train(f"{SHORT} --method ib --teacher first/teacher/best.safetensors --out second")
    assert not Path("second/teacher").exists()
    assert_same_weights(model_in("first"), model_in("second"))


def test_a_model_and_images_of_ones_own(monkeypatch):
    from PIL import Image

    for number in range(8):
        Path("images", str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 255 * (number % 2)).save(f"images/{number % 2}/{number}.png")
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    monkeypatch.setattr(sys, "path", list(sys.path))
    train("--data images --grey --model mine:own_network --epochs 9 --quiet --out run")
    model = rk.models.load_weights(own_network(), "run/last.safetensors")
    assert rk.training.accuracy(model, rk.data.ImageFolder("images", grey=True)) == 1


def test_a_killed_process_resumes_to_the_same_weights():
    rk.data.save_npz("data.npz", *rk.data.load_digits().train[:96])
    words = "--data data.npz --model small-cnn --steps 1 --epochs 4 --batch-size 8 --validation 8"
    train(f"{words} --quiet --out whole")
    command = f"-m robustkernels train {words} --quiet --out killed --checkpoint-seconds 0"
    environment = os.environ | {"PYTHONPATH": str(Path(rk.__file__).parents[1])}
    environment["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    with subprocess.Popen([sys.executable, *command.split()], env=environment) as process:
        while process.poll() is None and not Path("killed/best.safetensors").exists():
            time.sleep(0.005)
        process.kill()
    assert process.returncode != 0 and Path("killed/last.safetensors").exists()
    train("--resume killed --quiet")
    assert_same_weights(model_in("killed"), model_in("whole"))


@pytest.mark.parametrize("recipe", rk.training.RECIPES)
def test_every_recipe_resumes(recipe, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    steps = "--steps 1" if rk.training.named_recipe(recipe).attack or recipe == "adt" else ""
    words = f"{SHORT} --limit 20 --recipe {recipe} --model resnet8 {steps} --resume run"
    with monkeypatch.context() as patch:
        patch.setattr("robustkernels.training.loop.validation.Validator.__call__", interrupt)
        assert main(["train", *words.split()]) == 130
    train("--resume run --quiet")
    assert json.loads(Path("run/metrics.jsonl").read_text())["images"] == 4


def test_the_threat_flags_reach_the_attack_and_the_printed_command(monkeypatch, capsys):
    torch.manual_seed(0)
    x = (torch.randint(-8, 9, (16, 1, 8, 8)) / 8).numpy()
    np.savez("data.npz", x=x, y=np.arange(16) % 2)
    np.save("mask.npy", np.eye(8))
    shifts, call = [], rk.training.PGD.__call__

    def spy(attack, model, x, y):
        shifts.append((result := call(attack, model, x, y)) - x)
        return result

    monkeypatch.setattr(rk.training.PGD, "__call__", spy)
    Path("run.toml").write_text("bounds = [-1, 1]\nscale = 2\n")
    words = "--data data.npz --model small-cnn --eps 1/8 --epochs 1 --quiet --out run"
    train(f"run.toml {words} --mask mask.npy --levels 17")
    assert torch.equal(torch.cat(shifts).abs().amax((0, 1)), torch.eye(8) / 4)
    assert not torch.cat(shifts).mul(8).frac().any()
    assert "--bounds -1 1 --scale 2 --mask mask.npy --levels 17" in capsys.readouterr().out
    train("--resume run --quiet")
    assert "has method = " in error_of("--resume run --scale 1", capsys)


def test_a_settings_file_of_the_users_is_kept():
    Path("run").mkdir()
    Path("run/settings.toml").write_text(text := "# Mine\nmethod = 'standard'\nlr = 1\n")
    train(f"run/settings.toml {SHORT} --lr 0.01 --out run")
    train("--resume run --quiet")
    assert Path("run/settings.toml").read_text() == text
    assert train_settings.from_file(Path("run/settings.used.toml"))["lr"] == 0.01


def error_of(words, capsys):
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(["train", *words.split()]))
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code in (1, 2)
    return line


def test_an_old_run_is_kept_and_a_failed_start_blocks_nothing(capsys):
    assert "did you mean 8/255" in error_of(f"{SHORT} --eps 8 --out run", capsys)
    train(f"{SHORT} --out run")
    files = {path: path.read_bytes() for path in Path("run").iterdir()}
    assert "pass --resume run" in error_of(f"{SHORT} --lr 1 --out run", capsys)
    assert "has epochs = 1, not 2" in error_of("--resume run --epochs 2", capsys)
    assert files == {path: path.read_bytes() for path in Path("run").iterdir()}


@pytest.mark.parametrize(
    ("words", "toml", "cause"),
    [
        ("", "", "needs --data"),
        ("--resume absent", "", "absent holds no run"),
        ("--resume a --out b", "", "leave --out out"),
        ("--data digits --epoch 1", "", "unrecognized arguments"),
        ("--data digits --eps 8/0", "", "not a number such as"),
        ("--data digits --model lenet", "", "no model is named 'lenet'"),
        ("--data digits --schedule cosine 0.5", "", "one name or a list of numbers"),
        ("--data digits --method ib --teacher absent", "", "absent is not a file"),
        ("--data digits --eps 8", "", "did you mean 8/255"),
        ("--data digits --shift 9 --out a/b --quiet", "", "shift of 9"),
        ("--data digits --epochs 10000000", "", "epochs is at most"),
        ("--data digits --steps 10000000", "", "steps is at most"),
        ("--data digits --seed -1", "", "--seed must be from 0"),
        ("--data digits --bounds 1", "", "LOW and HIGH"),
        ("--data digits --scale 1 2 3", "", "--scale has 3 values"),
        ("--data digits --method standard --mask 1", "", "no use for mask"),
        ("--data digits --method absent:Method", "", "cannot import absent"),
        ("--data digits --method torch:Tensor", "", "not a subclass of"),
        ("", "epocs = 3", "no setting 'epocs'; did you mean 'epochs'?"),
        ("", "eps = 8/255", 'eps = "8/255"'),
        ("", "epochs = 1.5", "epochs: '1.5' is not a whole number"),
        ("", 'flip = "no"', "not true or false"),
        ("", 'data = ""', "data: it is empty"),
        ("", "lr =\xa01", "in 'lr =\\xa01'"),
        ("", "data = 3", "not text"),
        ("", 'method = "pgd"', "not one of standard"),
    ],
)
def test_bad_input_gets_one_line(words, toml, cause, capsys):
    Path("run.toml").write_text(toml)
    assert cause in error_of(f"run.toml {words}", capsys)
    assert os.listdir() == ["run.toml"]


def test_a_batch_that_no_machine_could_hold_is_refused(capsys):
    from PIL import Image

    for number in range(128):
        Path("images", str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1)).save(f"images/{number % 2}/{number}.png")
    assert "lower --size or --batch-size" in error_of("--data images --size 4096", capsys)
    assert "inside the data" in error_of("--data images --size 8 --out images/run", capsys)


def test_a_file_saved_by_notepad_reads_as_a_clean_one(tmp_path):
    (tmp_path / "run.toml").write_bytes(b'\xef\xbb\xbfdata = "digits"\r\neps = "1/4"\r\n')
    assert train_settings.from_file(tmp_path / "run.toml") == {"data": "digits", "eps": 0.25}
