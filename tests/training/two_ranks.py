"""What each of two gloo processes runs for test_distributed.py: `two_ranks RANK FOLDER`."""

import contextlib
import copy
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import robustkernels as rk
from robustkernels._utils import distributed as rk_distributed
from robustkernels.cli import main
from tests.training.kit import METHODS, make_multi_exit, make_resnet
from tests.training.test_safety import Giving

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
distributed.init_process_group(
    "gloo", (folder / "store").as_uri(), timedelta(seconds=120), world_size=2, rank=rank
)
torch.manual_seed(0)
x, y = torch.rand(24, 1, 8, 8, dtype=torch.float64), torch.arange(24) % 10
results = {}


def record(name, model):
    results[name] = torch.cat([tensor.flatten() for tensor in model.state_dict().values()])


def fit(model, data=(x, y), **options):
    return rk.fit(model, data, **dict(epochs=1, batch_size=8, progress=False) | options)


def as_double(method):
    if hasattr(method, "teacher"):
        method.teacher.double()
    return method


def own_loop(name, make_model, method):
    """In the wrapper, beside a twin whose gradients are averaged by hand."""
    wrapped = DistributedDataParallel(make_model().double())
    twin, share = copy.deepcopy(wrapped.module), (x[rank:8:2], y[rank:8:2])
    torch.manual_seed(rank)
    method.step(wrapped, torch.optim.SGD(wrapped.parameters(), 0.1), *share)
    torch.manual_seed(rank)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    for loss in method.losses(twin, *share):
        optimizer.zero_grad()
        loss.backward()
        for weight in twin.parameters():
            distributed.all_reduce(weight.grad.div_(2))
        optimizer.step()
    for kind, model in {"wrapped": wrapped, "by hand": twin}.items():
        results[f"{name}: {kind}"] = torch.cat([w.detach().flatten() for w in model.parameters()])


for number, (name, (make_model, make_method)) in enumerate(METHODS.items()):
    own_loop(name, make_model, as_double(make_method(awp=0.01 * (number % 2))))
    model = make_model(rank).double()  # The ranks start from other weights.
    fit(model, (x[:16], y[:16]), method=as_double(make_method(awp=0.01 * (1 - number % 2))))
    record(f"{name}: fit", model)

for name, is_shared in {"shared": True, "alone": False}.items():
    torch.manual_seed(0)
    model = rk.models.SmallCNN((1, 8, 8)).double()
    options = dict(distributed=is_shared, seed=rank * is_shared)  # All take the seed of rank 0.
    (epoch,) = fit(model, validation=(x.repeat(2, 1, 1, 1), y.repeat(2)), **options)
    record(name, model)
    facts = [epoch.loss, epoch.images, epoch.validation_accuracy]
    results[f"{name}: epoch"] = torch.tensor(facts, dtype=torch.float64)


model = Giving("auxiliary").double()
fit(model, method=rk.training.FastAT(0.1), validation=(x[:1], y[:1]))
record("auxiliary head", model)


def dying_after(batches):
    left = iter(range(batches))
    return lambda images: images + 0 * next(left)


pairs = TensorDataset(x, y)
for name, lives in {"whole": [99], "resumed": [4, 2]}.items():
    for batches in lives:
        model, method = make_resnet().double(), METHODS["trades"][1]()
        loader = DataLoader(pairs, 4, sampler=DistributedSampler(pairs))
        options = dict(out=folder / name, resume=True, checkpoint_seconds=0, ema=0.9, epochs=2)
        with contextlib.suppress(StopIteration):
            fit(model, loader, method=method, augment=dying_after(batches), **options)
    record(name, model)

for name, options in {
    "overwrite": dict(out=folder / "whole"),
    "nan on one rank": dict(augment=lambda images: images * (torch.nan if rank else 1)),
    "unshared loader": dict(data=DataLoader(pairs, 4)),
    "own shards": dict(data=(x[rank::2], y[rank::2])),
    "same batches": dict(data=[(x, y)]),
    "other models": dict(model=make_resnet().double() if rank else make_multi_exit().double()),
    "other methods": dict(method=rk.training.FastAT(0.1 + 0.1 * rank)),
    "bad on one rank": dict(data=(x, y + rank)),
}.items():
    try:
        fit(**dict(model=make_resnet().double()) | options)
    except Exception as error:
        print(f"{name}: {error}")

rk_distributed.MEETING_SECONDS, patience = 0.2, rk_distributed.MEETING_SECONDS
if rank == 0:
    with pytest.raises(RuntimeError, match="distributed=False"):
        fit(make_resnet().double())
    with pytest.warns(match="share=False"), rk_distributed.joined_ranks(True) as ranks:
        assert ranks.count == 1
rk_distributed.MEETING_SECONDS = patience

if rank == 0:
    rk.data.save_npz(folder / "data.npz", x.float(), y)
distributed.barrier()
words = ["--model=small-cnn", "--method=ib", "--epochs=1", "--quiet"]
assert (
    main(["train", "--data", str(folder / "data.npz"), "--out", str(folder / "cli"), *words]) == 0
)
save_file(results, folder / f"{rank}.safetensors")
distributed.destroy_process_group()
