import pytest
import torch

from robustkernels.data import load_digits
from robustkernels.models import CifarResNet, MultiExit


@pytest.fixture(scope="session")
def digits():
    return load_digits()


@pytest.fixture
def batch(digits):
    return digits.train[:32]


@pytest.fixture
def resnet():
    torch.manual_seed(0)
    return CifarResNet(8, in_channels=1, width=4)


@pytest.fixture
def multi_exit(resnet, batch):
    taps = ["layer1", "layer2", "layer3"]
    return MultiExit(resnet, taps, 10, batch[0], pyramid_width=8, exit_width=16)
