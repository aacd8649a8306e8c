import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import robustkernels as rk
from robustkernels.training import Standard, accuracy


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, 10))


def test_a_model_learns_and_each_epoch_is_recorded(model, digits):
    train, validation = digits.train.split(200)
    history = rk.fit(model, train, epochs=5, lr=0.1, validation=validation, progress=False)
    assert len(history) == 5
    assert history[-1].loss < history[0].loss / 2
    assert history[-1].validation_accuracy == accuracy(model, validation) > 0.9
    assert not model.training


def test_the_seed_alone_decides_the_run(model, batch):
    def weights(seed):
        twin = copy.deepcopy(model)
        torch.rand(1)
        before = torch.get_rng_state()
        rk.fit(twin, batch, epochs=2, batch_size=8, seed=seed, progress=False)
        assert torch.equal(torch.get_rng_state(), before)
        return twin[2].weight

    assert torch.equal(weights(1), weights(1))
    assert not torch.equal(weights(1), weights(2))


def test_fit_matches_a_loop_of_ones_own(resnet, batch):
    loader, twin = DataLoader(rk.data.ImageSet(*batch), 8), copy.deepcopy(resnet)

    def optimization(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    optimizer, scheduler = optimization(resnet.eval())
    rk.fit(resnet, loader, epochs=2, optimizer=optimizer, scheduler=scheduler, progress=False)
    optimizer, scheduler = optimization(twin)
    for x, y in [*loader, *loader]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(twin(x), y).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(resnet.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_a_loss_that_is_not_finite_stops_the_run_at_its_batch(model, batch):
    x, y = batch[0].clone(), batch[1]
    x[17] = torch.nan
    with pytest.raises(FloatingPointError, match="nan by batch 3 of epoch 1"):
        rk.fit(model, DataLoader(rk.data.ImageSet(x, y), 8), epochs=2, progress=False)


def test_the_progress_bar_can_be_turned_off(model, batch, capsys):
    rk.fit(model, batch, epochs=2)
    assert "epoch 2/2, loss" in capsys.readouterr().err
    rk.fit(model, batch, epochs=2, progress=False)
    assert capsys.readouterr().err == ""


def test_bad_arguments_are_named(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for options, message in [
        ({"epochs": 0}, "epochs must be at least 1"),
        ({"method": Standard}, "must be a Method instance"),
        ({"lr": 0.1, "optimizer": optimizer}, "lr or optimizer, not both"),
        ({"scheduler": scheduler}, "scheduler's own optimizer"),
        ({"data": (batch[0][:0], batch[1][:0])}, "data is empty"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            rk.fit(model, **{"data": batch, "epochs": 1, **options})
