"""The stand-ins catch each kind of fault that they are there for, and allow what CUDA allows."""

import pytest
import torch

import robustkernels as rk
from tests.second_device.graphs import Graph, capturing
from tests.second_device.memory import DEVICE

MIXED = {
    "sum": lambda x: x + torch.ones(3),
    "product": lambda x: torch.ones(2, 3) @ x,
    "join": lambda x: torch.cat([x, torch.ones(3)]),
    "select": lambda x: x.index_select(0, torch.tensor([0])),
    "index of a host tensor": lambda x: torch.ones(3)[x.long()],
    "assignment": lambda x: x.__setitem__(x.long(), torch.ones(3)),
    "written scalar": lambda x: torch.zeros(()).add_(x.sum()),
    "generator": lambda x: x.uniform_(generator=torch.Generator()),
    "our kernel": lambda x: rk.linf_step_(x[None], torch.ones(1, 3), -x[None], step_size=1, eps=1),
    "numpy": lambda x: x.numpy(),
}
WAITING = {
    "item": lambda x: x.sum().item(),
    "truth": lambda x: bool(x.any()),
    "list": lambda x: x.tolist(),
    "equal": lambda x: torch.equal(x, x),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "host index": lambda x: x[torch.tensor([0, 1])],
    "to the host": lambda x: x.cpu(),
    "to the device": lambda x: torch.ones(3).to(x),
    "into a device tensor": lambda x: x.copy_(torch.ones(3)),
    "literal": lambda x: torch.tensor([1.0, 2.0], device=DEVICE),
}


@pytest.fixture
def x(stand_in):
    return torch.ones(3, device=DEVICE)


@pytest.mark.parametrize("name", MIXED)
def test_mixing_devices_is_refused(name, x):
    with pytest.raises((RuntimeError, TypeError), match=r"on the CPU|to numpy"):
        MIXED[name](x)


@pytest.mark.parametrize("name", WAITING)
def test_a_wait_is_counted_and_cannot_be_captured(name, x, stand_in):
    with stand_in.counting() as costs:
        WAITING[name](x)
    assert costs.waits.total() == 1
    with pytest.raises(RuntimeError, match="may not wait"), capturing(Graph()):
        WAITING[name](x)


def test_what_cuda_allows_does_not_wait_and_views_launch_nothing(x, stand_in):
    with stand_in.counting() as costs:
        y = x.view(3, 1).T[0] * torch.tensor(2.0)
        y[y > 1] = 5
        y += torch.ones(3).to(DEVICE, non_blocking=True)
    assert (costs.waits.total(), costs.launches.total(), y.tolist()) == (0, 6, [6, 6, 6])


def test_a_capture_runs_no_kernel_and_a_replay_no_python(x):
    graph, factor = Graph(), torch.tensor(2.0)
    with capturing(graph):
        y, noise = x.add_(1) * factor, torch.rand_like(x)
    assert x.tolist() == [1, 1, 1] and y.isnan().all()
    factor += 1
    graph.replay()
    first = noise.clone()
    graph.replay()
    assert y.tolist() == [6, 6, 6] and not torch.equal(noise, first)


def test_a_graph_may_not_read_the_hosts_memory(x):
    with pytest.raises(RuntimeError, match="host's memory"), capturing(Graph()):
        x.copy_(torch.ones(3), non_blocking=True)


def test_a_graph_may_not_outlive_its_inputs(x):
    graph, other = Graph(), x.clone()
    with capturing(graph):
        x.add_(other)
    del other
    with pytest.raises(RuntimeError, match="has been freed"):
        graph.replay()


def test_a_graph_may_not_be_destroyed_during_a_capture():
    garbage = [Graph()]
    with pytest.raises(RuntimeError, match="destroyed"), capturing(Graph()):
        garbage.clear()


def test_graphs_that_share_a_pool_overwrite_each_others_results(x):
    first, second = Graph(), Graph()
    with capturing(first):
        x + 1
    with capturing(second, first.pool()):
        y = x + 2
    second.replay()
    assert y.tolist() == [3, 3, 3]
    first.replay()
    assert y.isnan().all()
