import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import robustkernels as rk
from robustkernels.training import PGD, PGDAT, Standard, WeightAverage, accuracy
from tests.training.kit import assert_same_weights


def test_a_model_learns_and_each_epoch_is_recorded(linear, digits):
    train, validation = digits.train.split(200)
    history = rk.fit(linear, train, epochs=5, lr=0.1, validation=validation, progress=False)
    assert len(history) == 5
    assert history[-1].loss < history[0].loss / 2
    assert max(e.validation_accuracy for e in history) == accuracy(linear, validation) > 0.9
    assert not linear.training


def test_a_callback_sees_each_epoch_and_the_model_that_was_validated(linear, digits):
    seen = []

    def look(epoch, model):
        seen.append((epoch, model.training, accuracy(model, digits.test)))

    options = dict(validation=digits.test, ema=0.9, on_epoch=look, progress=False)
    history = rk.fit(linear, digits.train, epochs=2, lr=0.1, **options)
    assert seen == [(epoch, False, epoch.validation_accuracy) for epoch in history]


def test_the_seed_alone_decides_the_run(linear, batch):
    def weights(seed):
        twin = copy.deepcopy(linear)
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
    options = dict(optimizer=optimizer, scheduler=scheduler, channels_last=False)
    rk.fit(resnet, loader, epochs=2, progress=False, **options)
    optimizer, scheduler = optimization(twin)
    for x, y in [*loader, *loader]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(twin(x), y).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(resnet.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_a_loss_that_is_not_finite_stops_the_run_at_its_batch(linear, batch):
    x, y = batch[0].clone(), batch[1]
    x[17] = torch.nan
    with pytest.raises(FloatingPointError, match="nan by batch 3 of epoch 1"):
        rk.fit(linear, DataLoader(rk.data.ImageSet(x, y), 8), epochs=2, progress=False)


def test_the_progress_bar_can_be_turned_off(linear, batch, capsys):
    rk.fit(linear, batch, epochs=2)
    assert "epoch 2/2, loss" in capsys.readouterr().err
    rk.fit(linear, batch, epochs=2, progress=False)
    assert capsys.readouterr().err == ""


def test_bad_arguments_are_named(linear, batch):
    optimizer = torch.optim.SGD(linear.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for options, message in [
        ({"epochs": 0}, "epochs must be an integer >= 1"),
        ({"method": Standard}, "must be a Method instance"),
        ({"lr": 0.1, "optimizer": optimizer}, "lr or optimizer, not both"),
        ({"scheduler": scheduler}, "scheduler's own optimizer"),
        ({"data": (batch[0][:0], batch[1][:0])}, "data is empty"),
        ({"data": (batch[0], batch[1] + 1)}, r"labels span \[1, 10\], but the model has 10"),
        ({"batch_size": 0}, "batch_size must be an integer >= 1"),
        ({"lr": -1.0}, "lr must be positive"),
        ({"schedule": "cosin"}, "schedule must be 'cosine'"),
        ({"schedule": [80, 120]}, "fractions of the run"),
        ({"eps_ramp": 0.5}, "eps_ramp needs a method with an attack"),
        ({"method": PGDAT(8), "eps_ramp": 1, "batch_size": 2}, "eps=8 is wider"),
        ({"validation": 32}, "cannot hold 32 of 32"),
        ({"validation": 0.1}, "a number of images"),
        ({"data": DataLoader(rk.data.ImageSet(*batch)), "validation": 4}, "out of a loader"),
        ({"data": DataLoader(batch[0])}, "a pair of an image and its label"),
        ({"resume": True}, "resume needs out"),
        ({"keep": "first"}, "keep must be"),
        ({"precision": torch.int8}, "precision must be"),
        ({"replay": True}, "replay needs a CUDA device"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            rk.fit(linear, **{"data": batch, "epochs": 1, **options})


class Recorder(Standard):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.seen = []

    def updates(self, model, x, y):
        self.seen.append((x, self.attack))
        return super().updates(model, x, y)


class Stream(IterableDataset):
    def __init__(self, images, labels):
        self.pairs = list(zip(images, labels, strict=True))

    def __iter__(self):
        return iter(self.pairs)


@pytest.mark.parametrize(
    ("kind", "trained"), [(rk.data.ImageSet, 540), (TensorDataset, 540), (Stream, 600)]
)
def test_each_epoch_has_every_image_once_but_those_held_out(kind, trained):
    method, data = Recorder(), kind(torch.arange(600.0)[:, None], torch.arange(600) % 2)
    history = rk.fit(nn.Linear(1, 2), data, method=method, epochs=2, progress=False)
    first, second = torch.cat([x for x, _ in method.seen]).view(2, -1).tolist()
    assert len(set(first)) == len(first) == trained and set(first) == set(second)
    assert (first == second) == (history[0].validation_accuracy is None) == (kind is Stream)


def test_a_last_batch_of_one_image_is_left_out_for_batch_norm(batch):
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 10))
    assert rk.fit(model, batch, epochs=1, batch_size=31, progress=False)[0].images == 31


def test_the_radius_ramps_up_and_the_images_are_augmented(linear, batch):
    method = Recorder(attack=PGD(0.4, steps=1))
    options = dict(batch_size=16, eps_ramp=2 / 3, augment=torch.zeros_like, progress=False)
    history = rk.fit(linear, batch, method=method, epochs=3, **options)
    assert [a.eps for _, a in method.seen] == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.4, 0.4])
    assert [epoch.eps for epoch in history] == pytest.approx([0.2, 0.4, 0.4])
    assert method.attack.eps == 0.4 and not any(x.any() for x, _ in method.seen)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [1, 1, 1]),
        ("triangular", [0.75, 0.75, 0.25]),
        ("cosine", [0.6913, 0.3087, 0.0381]),
        ([0.25, 0.75], [0.1, 0.1, 0.01]),
    ],
)
def test_the_rate_follows_its_schedule(schedule, rates, linear, batch):
    history = rk.fit(linear, batch, epochs=4, lr=1, schedule=schedule, progress=False)
    assert [epoch.lr for epoch in history[:3]] == pytest.approx(rates, abs=1e-4)


def test_with_ema_the_model_ends_as_the_average(resnet, batch):
    twin, options = copy.deepcopy(resnet), dict(channels_last=False, ema=0.9, progress=False)
    loader, optimizer = DataLoader(TensorDataset(*batch), 8), torch.optim.SGD(resnet.parameters())
    rk.fit(resnet, loader, epochs=1, optimizer=optimizer, **options)
    average, optimizer = WeightAverage(twin, 0.9), torch.optim.SGD(twin.parameters())
    for x, y in loader:
        Standard().step(twin, optimizer, x, y)
        average.update()
    assert_same_weights(resnet, average.model)


def test_channels_last_is_used_and_undone_also_in_a_fused_optimizer(resnet, batch):
    def train(channels_last):
        model, layouts = copy.deepcopy(resnet).double(), []
        model.layer2.register_forward_hook(lambda *call: layouts.append(call[2].is_contiguous()))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=True)
        for choice in (False, channels_last, False):
            options = dict(optimizer=optimizer, channels_last=choice, progress=False)
            rk.fit(model, (batch[0].double(), batch[1]), epochs=1, **options)
        assert all(layouts) != channels_last
        assert all(weight.is_contiguous() for weight in model.parameters())
        return model.state_dict()

    torch.testing.assert_close(train(True), train(False))


def test_a_model_that_refuses_channels_last_trains_without_it(batch):
    class View(nn.Module):
        def forward(self, x):
            return x.view(len(x), -1)

    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Conv2d(2, 2, 3), View(), nn.Linear(32, 10))
    first, last = rk.fit(model, batch, epochs=2, progress=False)
    assert last.loss < first.loss


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_mixed_precision_reaches_the_attack_and_the_update(precision, linear, digits, device):
    types, method = set(), PGDAT(0.05, steps=1)
    linear[2].register_forward_hook(
        lambda layer, _, out: types.add((layer.training, out.dtype)) if len(out) > 2 else None
    )
    options = dict(lr=0.1, precision=precision, validation=None, progress=False)
    rk.fit(linear.to(device), digits.train, method=method, epochs=2, **options)
    assert types == {(False, precision), (True, precision)}
    assert linear[2].weight.dtype == torch.float32 and accuracy(linear, digits.test) > 0.8
