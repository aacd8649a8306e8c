import copy

import pytest
import torch
from torch import nn

import robustkernels as rk


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def _trained():
    train, test = rk.data.load_digits()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))
    rk.fit(model, train, epochs=15, lr=2e-2, progress=False)
    return model, *test[:60]


@pytest.fixture
def digits(_trained):
    """A small sound classifier, and 60 test images with their labels."""
    return copy.deepcopy(_trained)
