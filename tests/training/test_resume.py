import copy
import dataclasses
import json
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import robustkernels as rk
from robustkernels.models import load_checkpoint, load_weights, save_checkpoint
from robustkernels.training import PGDAT
from tests.training.kit import METHODS, assert_same_weights, make_resnet


class Killed(BaseException):
    pass


class Fuse:
    """An augmentation that adds noise, and ends the run when it has seen enough batches."""

    def __init__(self, batches=-1):
        self.batches = batches

    def __call__(self, x):
        if not self.batches:
            raise Killed
        self.batches -= 1
        return x * torch.rand(())


class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x * random.random() * np.random.rand() * torch.rand(()), y


def outcome(history):
    return [dataclasses.replace(epoch, seconds=0, data_seconds=0) for epoch in history]


def check_resumes(train, tmp_path, deaths=(3,)):
    """`train(seed of the first weights, **options)` gives a model and its history."""
    whole, history = train(0, augment=Fuse())
    options = dict(out=tmp_path, resume=True, checkpoint_seconds=0)
    for seed, batches in enumerate(deaths):
        with pytest.raises(Killed):
            train(seed, augment=Fuse(batches), **options)
    fuse = Fuse(100)
    resumed, resumed_history = train(9, augment=fuse, **options)
    assert_same_weights(resumed, whole)
    assert outcome(resumed_history) == outcome(history)
    return 100 - fuse.batches


@pytest.mark.parametrize("name", ["adversarial diversity", "ib", "trades"])
def test_a_run_resumes_to_the_same_weights(name, batch, tmp_path):
    def train(seed, **options):
        make_model, make_method = METHODS[name]
        model, method = make_model(seed), make_method()
        options |= dict(epochs=2, batch_size=14, validation=4, ema=0.9, eps_ramp=0.9)
        return model, rk.fit(model, batch, method=method, progress=False, **options)

    # Before the first update, within an epoch, and just after one.
    assert check_resumes(train, tmp_path, deaths=(0, 1, 1)) == 2


@pytest.mark.parametrize(
    "make_data",
    [
        lambda pairs: pairs,
        lambda pairs: DataLoader(pairs, 16, shuffle=True),
        lambda pairs: DataLoader(pairs, 16, shuffle=True, generator=torch.Generator()),
    ],
)
def test_a_loader_and_an_optimizer_of_ones_own_resume(make_data, linear, batch, tmp_path):
    def train(_, **options):
        model = copy.deepcopy(linear)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4])
        options |= dict(optimizer=optimizer, scheduler=scheduler, precision=torch.float16)
        data = make_data(Noisy(*batch))
        return model, rk.fit(model, data, epochs=3, batch_size=16, progress=False, **options)

    assert check_resumes(train, tmp_path) == 3


@pytest.mark.parametrize("writes", range(2, 8))
def test_a_kill_between_any_two_files_loses_nothing(writes, linear, batch, tmp_path, monkeypatch):
    def train(folder):
        model = copy.deepcopy(linear)
        rk.fit(model, batch, epochs=2, validation=8, out=folder, resume=True, progress=False)
        lines = (folder / "metrics.jsonl").read_text().splitlines()
        assert [json.loads(line)["epoch"] for line in lines] == [1, 2]
        return load_weights(model, folder / "best.safetensors")

    fuse = Fuse(writes)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("os.fsync", lambda _: fuse(0))
        train(tmp_path / "killed")
    draft = tmp_path / "killed" / ".last.safetensors.0.part"
    draft.touch()
    assert_same_weights(train(tmp_path / "killed"), train(tmp_path / "whole"))
    assert not draft.exists()


def test_the_checkpoints_rebuild_the_averaged_model(multi_exit, batch, tmp_path):
    history = rk.fit(
        multi_exit, batch, epochs=1, validation=8, ema=0.9, out=tmp_path, progress=False
    )
    for name in ("last", "best"):
        model, metadata, _ = load_checkpoint(tmp_path / f"{name}.safetensors")
        assert_same_weights(model, multi_exit)
    record = dataclasses.asdict(history[0])
    assert json.loads((tmp_path / "metrics.jsonl").read_text()) == record
    assert metadata["training"]["epoch"] == record


def test_a_run_is_never_overwritten_or_resumed_as_another(linear, batch, tmp_path):
    def fit(**changes):
        settings = dict(data=batch, method=PGDAT(0.1, steps=1), epochs=1, out=tmp_path) | changes
        rk.fit(linear, progress=False, **settings)

    fit()
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(FileExistsError, match="holds a run already"):
        fit()
    others = dict(method=PGDAT(0.2, steps=1), data=(1 - batch[0], batch[1]), epochs=2, lr=1, seed=1)
    for name, value in others.items():
        with pytest.raises(ValueError, match=f"has {name} = "):
            fit(resume=True, **{name: value})
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir()}
    save_checkpoint(linear, tmp_path / "last.safetensors")
    with pytest.raises(ValueError, match="holds no training state"):
        fit(resume=True)


def test_two_runs_cannot_share_a_folder(linear, batch, tmp_path):
    def second_run(x):
        rk.fit(make_resnet(), batch, epochs=1, out=tmp_path, resume=True, progress=False)

    with pytest.raises(FileExistsError, match="another process is training"):
        rk.fit(linear, batch, epochs=1, out=tmp_path, augment=second_run, progress=False)


@pytest.mark.parametrize("symptom", ["the loss is nan", "the weights are not finite"])
def test_divergence_leaves_the_last_good_checkpoint(symptom, batch, tmp_path):
    def poison(x):
        good.append(copy.deepcopy(model))
        if len(good) == 3 and "weights" in symptom:
            model[1].weight.register_hook(lambda slope: slope * torch.nan)
        return x * torch.nan if len(good) == 3 and "loss" in symptom else x

    good, model = [], nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    options = dict(batch_size=8, augment=poison, checkpoint_seconds=0, progress=False)
    with pytest.raises(FloatingPointError, match=f"{symptom} by batch 3 .*last.safetensors"):
        rk.fit(model, batch, epochs=1, out=tmp_path, **options)
    assert_same_weights(load_weights(model, tmp_path / "last.safetensors"), good[2])
