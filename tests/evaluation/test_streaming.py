"""How the data arrives, interruptions and ranks do not change the answer."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import robustkernels as rk
from tests.attacks.kit import RowwiseNet, Spy, batch_for
from tests.evaluation.kit import answers, evaluate


@pytest.fixture
def task():
    model = RowwiseNet()
    return model, *batch_for(model, 20, 12)


class Stream(IterableDataset):
    def __init__(self, x, y, on_item=lambda index: None):
        self.x, self.y, self.on_item = x, y, on_item

    def __iter__(self):
        for index, pair in enumerate(zip(self.x, self.y.tolist(), strict=True)):
            self.on_item(index)
            yield pair


def test_every_kind_of_data_gives_one_answer(task, capsys):
    model, x, y = task
    expected, dataset = answers(evaluate(model, (x, y), batch_size=8)), TensorDataset(x, y)
    for data in (dataset, DataLoader(dataset, 3), DataLoader(dataset, 19), Stream(x, y)):
        assert answers(evaluate(model, data, batch_size=8, progress=True)) == expected
    assert "20/20" in capsys.readouterr().err


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_noise_follows_the_seed_and_the_index_not_the_batch(task, norm):
    model, *data = task
    whole, cut, other = (
        evaluate(model, data, norm=norm, keep_examples=True, **keywords)
        for keywords in ({}, {"batch_size": 7}, {"seed": 1})
    )
    assert whole.samples == cut.samples and torch.equal(whole.adversarial, cut.adversarial)
    assert not torch.equal(whole.adversarial, other.adversarial)


def test_data_is_read_and_attacked_a_pool_at_a_time(task, monkeypatch):
    monkeypatch.setattr("robustkernels.evaluation.chunks._MOST_VALUES", 2 * 4 * 12)
    model, x, y = task
    spy, calls_before = Spy(model), []
    stream = Stream(x, y, lambda _: calls_before.append(len(spy.sizes)))
    options = rk.attacks.EngineOptions(fast=False)  # Trying to copy a model takes passes too.
    report = evaluate(spy, stream, batch_size=4, keep_examples=10, options=options)
    assert (
        calls_before[4] == calls_before[7] < calls_before[8] == calls_before[15] < calls_before[16]
    )
    assert max(spy.sizes) == 4 and torch.equal(report.images, x[:10])
    assert 0.8 * sum(spy.sizes) < report.passes <= sum(spy.sizes)


def test_pooling_fills_the_models_batches(digits, monkeypatch):
    model, *data = digits
    pooled, apart = Spy(model), Spy(model)
    first = evaluate(pooled, data, batch_size=8)
    monkeypatch.setattr("robustkernels.evaluation.chunks._MOST_CHUNKS", 1)
    assert evaluate(apart, data, batch_size=8).is_robust() == first.is_robust()
    assert max(pooled.sizes) == 8 and len(pooled.sizes) < 0.85 * len(apart.sizes)


def test_an_interrupted_run_resumes(task, tmp_path):
    model, x, y = task

    def interrupt(index):
        if index == 17:
            raise KeyboardInterrupt

    settings = {"batch_size": 8, "keep_examples": True, "eps": [0.05, 0.1]}
    with pytest.raises(KeyboardInterrupt):
        evaluate(model, Stream(x, y, interrupt), resume=tmp_path, **settings)
    spy = Spy(model)
    resumed, whole = (
        evaluate(spy, (x, y), resume=tmp_path, **settings),
        evaluate(model, (x, y), **settings),
    )
    assert sum(spy.sizes) < 0.6 * whole.passes
    assert answers(resumed) == answers(whole) and torch.equal(
        resumed.adversarial, whole.adversarial
    )


def test_another_run_is_not_resumed(task, tmp_path):
    model, x, y = task
    run = {"model": model, "data": (x, y), "resume": tmp_path}
    evaluate(**run)
    for change, cause in [
        ({"eps": 0.2}, r"eps = \[0.1\], not \[0.2\]"),
        ({"seed": 1}, "seed = 0"),
        ({"data": (x.flip(0), y.flip(0))}, "other data"),
        ({"model": RowwiseNet()}, "another model"),
    ]:
        with pytest.raises(ValueError, match=cause):
            evaluate(**run | change)


def test_two_ranks_share_the_work_and_agree_with_one(task, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    meeting = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    command = [*launch, *meeting, "-m", "tests.evaluation.rank_worker", str(tmp_path)]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, timeout=300)
    assert run.returncode == 0, run.stderr.decode()
    model, *data = task
    alone = evaluate(model, data, batch_size=8)
    for rank in range(2):
        assert answers(rk.evaluation.Report.load(tmp_path / f"{rank}.json")) == answers(alone)
    shares = [int((tmp_path / f"{rank}.passes").read_text()) for rank in range(2)]
    spy = Spy(model)
    evaluate(spy, data, batch_size=8)
    assert sum(spy.sizes) / 20 < min(shares) <= max(shares) < 0.75 * sum(spy.sizes)


def test_another_backward_pass_or_defence_is_not_resumed(task, tmp_path):
    net, x, y = task
    x = (x * 16).round() / 16

    class Rounds(torch.autograd.Function):
        forward = staticmethod(lambda _, x: (x * 16).round() / 16)
        backward = staticmethod(lambda _, gradient: gradient * slope)

    def run(model):
        return evaluate(model, (x, y), attacks=["fgsm"], resume=tmp_path)

    slope = 0
    run(lambda x: net(Rounds.apply(x)))
    with pytest.raises(ValueError, match="differs in its code"):
        run(lambda x: net(Rounds.apply(x.clamp_max(1.5))))
    slope = 1
    with pytest.raises(ValueError, match="differs in its gradient"):
        run(lambda x: net(Rounds.apply(x)))
