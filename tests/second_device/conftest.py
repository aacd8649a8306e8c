"""A registered device stays for good, so these tests get a process of their own.

`pytest tests/second_device` runs them, and so does tests/cuda/test_second_device.py.
"""

import pytest
import torch

from robustkernels.engine import replay
from robustkernels.ops import dispatch
from tests.second_device import graphs
from tests.second_device.device import StandIn
from tests.second_device.memory import NAME, is_on_device


class _Generator(torch.Generator):
    """The device shares the host's generator, and has none of its own to make."""

    def __new__(cls, device="cpu"):
        return torch._C.Generator()


def _deep_copy(tensor, memo, usual=torch.Tensor.__deepcopy__):
    """The usual way asks the device's allocator for a storage, and it has none."""
    return tensor.detach().clone() if is_on_device(tensor) else usual(tensor, memo)


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    torch.manual_seed(0)
    has_kernel = dispatch.has_kernel
    monkeypatch.setattr(dispatch, "has_kernel", lambda tensor: has_kernel(torch.empty(0)))
    monkeypatch.setattr(replay, "can_capture", lambda device: device.type == NAME)
    monkeypatch.setattr(torch.Tensor, "__deepcopy__", _deep_copy)
    monkeypatch.setattr(torch, "Generator", _Generator)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", graphs.Graph)
    monkeypatch.setattr(torch.cuda, "graph", graphs.capturing)
    monkeypatch.setattr(replay, "_capture_stream", lambda device: None)
    monkeypatch.setattr(graphs.Graph, "captures", 0)
    with torch.autograd.set_multithreading_enabled(False), StandIn() as device:
        yield device
