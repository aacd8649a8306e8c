import argparse
import copy

import numpy as np
import pytest
import torch
from torch import nn

from robustkernels.models import CifarResNet, Normalize, load_weights

X = torch.rand(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))


def network(classes=10):
    return CifarResNet(8, classes, width=2).eval()


def prefixed(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


SAVED = {
    "bare": lambda w: w,
    "wrapped twice": lambda w: {"net": prefixed("module._orig_mod.", w), "acc": torch.tensor(0.9)},
    "lightning": lambda w: {"state_dict": prefixed("model.", w), "loops": {"a": torch.ones(1)}},
    "lightning with a loss": lambda w: prefixed("model.", w) | {"criterion.weight": torch.ones(10)},
    "script": lambda w: {"model": w, "args": argparse.Namespace(lr=1), "best": np.float64(1)},
    "unusual key": lambda w: {"classifier": w, "optimizer": {"state": {0: {"step": X}}}},
    "no counters": lambda w: {k: v for k, v in w.items() if "num_batches" not in k},
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("front", [None, Normalize(0.5, 0.25)])
def test_weights_load_as_others_save_them(form, front, tmp_path):
    trained, fresh = network(), network()
    torch.save(SAVED[form](trained.state_dict()), tmp_path / "w.pth")
    if front:
        trained, fresh = nn.Sequential(front, trained), nn.Sequential(front, nn.DataParallel(fresh))
    assert torch.equal(load_weights(fresh, tmp_path / "w.pth")(X), trained(X))


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (lambda: network(3).state_dict(), r"classifier.2.weight is \[3, 8\] in the file"),
        (lambda: CifarResNet(14, width=2).state_dict(), r"the model lacks layer1.1.* and \d+ more"),
        (lambda: nn.Sequential(Normalize(0, 2), network()).state_dict(), "the model lacks 0.mean"),
        (lambda: dict(list(network().state_dict().items())[:-1]), "file lacks classifier.2.bias"),
        (lambda: {"a": network().state_dict(), "b": {"w": X}}, "choose one with --weights-key"),
        (lambda: prefixed("model.", network().state_dict()) | {"head.bias": X}, "model lacks"),
        (network, "could run code"),
        (lambda: [X], "holds no state dict"),
    ],
)
def test_a_mismatch_is_brief_and_changes_nothing(saved, cause, tmp_path):
    torch.save(saved(), tmp_path / "w.pt")
    model = network()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=cause) as refusal:
        load_weights(model, tmp_path / "w.pt")
    assert len(str(refusal.value)) < 200 + len(str(tmp_path))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_key_chooses_among_state_dicts(tmp_path):
    plain, averaged = network(), network()
    torch.save({"model": plain.state_dict(), "ema": averaged.state_dict()}, tmp_path / "w.pt")
    assert torch.equal(load_weights(network(), tmp_path / "w.pt")(X), plain(X))
    assert torch.equal(load_weights(network(), tmp_path / "w.pt", key="ema")(X), averaged(X))


def test_a_learnt_mean_is_no_normalisation_that_a_file_may_lack(tmp_path):
    model = network()
    torch.save(model.state_dict(), tmp_path / "w.pt")
    model.mean = nn.Parameter(torch.zeros(3))
    with pytest.raises(ValueError, match="the file lacks mean"):
        load_weights(model, tmp_path / "w.pt")
