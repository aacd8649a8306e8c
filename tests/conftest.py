import os
from pathlib import Path

import hypothesis
import pytest
import torch

import robustkernels as rk
from tests.kernels import CUDA, EMULATOR, running_on

pytest.register_assert_rewrite("tests.ops.tester")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("ROBUSTKERNELS_TEST_EXAMPLES", 40)),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # The workers already fill the cores.


@pytest.fixture(params=[*rk.instruction_sets(), EMULATOR, CUDA])
def kernel(request):
    """Runs a test on each instruction set, on the CUDA emulator and on a GPU."""
    with running_on(request.param) as running:
        yield running


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    """Runs a test on each device, with the kernels that a user would get."""
    return request.param


@pytest.fixture(scope="session")
def shared_dir():
    """The folder of outside data and models, which the repository does not hold."""
    default = Path(__file__).parents[2] / "shared"
    folder = Path(os.environ.get("ROBUSTKERNELS_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip(f"no outside test data in {folder}; set ROBUSTKERNELS_TEST_DATA")
    return folder
