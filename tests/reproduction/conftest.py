import pytest
import torch

from robustkernels.reproduction import Budget, Lab

TINY = Budget(
    resnet="resnet8", epochs=2, validation_images=40, test_images=12, search_images=2, cw_steps=10
)


@pytest.fixture(scope="session")
def digits():
    from robustkernels.data import load_digits

    return load_digits()


@pytest.fixture
def lab(digits, tmp_path, device):
    """The 8x8 digits stand in for MNIST."""
    return Lab("mnist", digits, TINY, tmp_path, torch.device(device), progress=False)
