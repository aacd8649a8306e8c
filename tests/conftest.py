import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared_dir():
    """The folder of outside data and models, which the repository does not hold."""
    default = Path(__file__).parents[2] / "shared"
    folder = Path(os.environ.get("ROBUSTKERNELS_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip(f"no outside test data in {folder}; set ROBUSTKERNELS_TEST_DATA")
    return folder
