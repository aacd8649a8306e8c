"""On a real GPU, what tests/second_device shows of `fit` on a stand-in."""

import itertools

import pytest
import torch

import robustkernels as rk
from robustkernels.engine.backends import repeatable, true_float32
from tests.kernels import needs_gpu

pytestmark = [
    pytest.mark.cuda,
    needs_gpu,
    pytest.mark.filterwarnings("ignore::robustkernels.training.UselessModel"),
]
DEVICE, BATCHES = "cuda", 6
METHODS = {
    "fast-at": lambda model: rk.training.FastAT(),
    "pgd-at": lambda model: rk.training.PGDAT(steps=2),
    "trades": lambda model: rk.training.TRADES(steps=2, awp=0.005),
    "ib": rk.training.InformationBottleneck,
}


def fitted(name="fast-at", **options):
    """The weights and the losses after two epochs, with a schedule and a ramp."""
    torch.manual_seed(0)
    model = rk.models.CifarResNet(8).to(DEVICE)
    data = torch.rand(16 * BATCHES, 3, 16, 16), torch.randint(10, (16 * BATCHES,))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)
    settings = dict(epochs=2, batch_size=16, schedule="cosine", eps_ramp=0.7, progress=False)
    with repeatable(), true_float32():
        history = rk.fit(
            model, data, method=METHODS[name](model), optimizer=optimizer, **settings | options
        )
    return dict(model.state_dict()), torch.tensor([epoch.loss for epoch in history])


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", METHODS)
def test_replay_changes_nothing(name, precision):
    replayed, eager = (fitted(name, precision=precision, replay=flag) for flag in (True, False))
    torch.testing.assert_close(replayed, eager, rtol=1e-3, atol=1e-3)


def test_replay_changes_nothing_in_a_compiled_run():
    replayed, eager = (fitted(compile=True, replay=flag) for flag in (True, False))
    torch.testing.assert_close(replayed, eager, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("name", METHODS)
def test_a_steady_step_never_waits(name, replay):
    batches = itertools.count()

    def augment(x):
        torch.cuda.set_sync_debug_mode("error" if next(batches) in (3, 4) else "default")
        return rk.data.Augment(shift=2, flip=True)(x)

    try:
        assert fitted(name, replay=replay, augment=augment, ema=0.9)[1].isfinite().all()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_replayed_run_resumes(tmp_path):
    def interrupt(epoch, _):
        if epoch.epoch == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fitted(replay=True, out=tmp_path, on_epoch=interrupt)
    resumed = fitted(replay=True, out=tmp_path, resume=True)
    torch.testing.assert_close(resumed, fitted(replay=True), rtol=1e-3, atol=1e-3)
