from robustkernels.cli import inputs, main
from tests.second_device.memory import DEVICE


def test_train_attack_and_evaluate(monkeypatch, tmp_path, stand_in):
    monkeypatch.setattr(inputs, "read_device", lambda arguments: DEVICE)
    monkeypatch.chdir(tmp_path)
    shared = "--data digits --eps 0.1 --quiet --limit"
    for command in (
        f"train {shared} 64 --recipe fast-at --model small-cnn --epochs 1 --validation 8 --out run",
        f"attack run/last.safetensors {shared} 16 --attack pgd --output examples.npz",
        f"evaluate run/last.safetensors {shared} 16 --precision bfloat16 --output report.json",
    ):
        with stand_in.counting() as costs:
            assert not main(command.split())
        assert costs.launches["convolution"]
    assert (tmp_path / "examples.npz").exists() and (tmp_path / "report.json").exists()
