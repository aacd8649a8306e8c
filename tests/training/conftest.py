import pytest
import torch
from torch import nn

from robustkernels.data import load_digits
from tests.training.kit import make_multi_exit, make_resnet


@pytest.fixture(scope="session")
def digits():
    return load_digits()


@pytest.fixture
def batch(digits):
    return digits.train[:32]


@pytest.fixture
def resnet():
    return make_resnet()


@pytest.fixture
def multi_exit():
    return make_multi_exit()


@pytest.fixture
def linear():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, 10))
