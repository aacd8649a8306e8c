"""`torch.cuda.CUDAGraph` and `torch.cuda.graph` for the stand-in device, with CUDA's rules.

A capture runs no kernel, and a replay runs no Python. Memory that CUDA would leave undefined is
filled with NaN.
"""

import weakref
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.second_device.device import StandIn, mapped, tensors_in
from tests.second_device.memory import is_on_device


def _spoil(memory):
    memory.fill_(255)


class Graph:
    alive = weakref.WeakSet()  # noqa: RUF012
    captures = 0

    def __init__(self):
        self._steps, self._before, self._foreign = [], [], []
        self._own, self._pool = {}, None
        Graph.alive.add(self)

    def __del__(self):
        if graph := StandIn.active.capturing:
            graph.was_aborted = True

    def pool(self):
        return self._pool

    def own(self, tensor):
        memory = tensor.untyped_storage().host
        self._own[id(memory)] = memory

    def _pool_holds(self, tensor):
        graphs = filter(None, (graph() for graph in self._pool))
        return any(id(tensor.untyped_storage().host) in graph._own for graph in graphs)

    def record(self, name, run, tensors, written):
        """Runs the operation for the sake of its shapes. The capture's end undoes it."""
        for tensor in tensors:
            if not is_on_device(tensor) and (tensor.dim() or "copy" in name):
                raise RuntimeError(f"{name}: a graph may not read the host's memory")
            if is_on_device(tensor) and not self._pool_holds(tensor):
                self._foreign.append(weakref.ref(tensor.untyped_storage()))
        frozen = {id(tensor): tensor.clone() for tensor in tensors if not is_on_device(tensor)}
        arguments = mapped(lambda tensor: frozen.get(id(tensor), tensor), run.args)
        foreign = (each for each in written if id(each.untyped_storage()) not in self._own)
        self._before += [(tensor, tensor.clone()) for tensor in foreign]
        result = run()
        self._steps.append((run.func, arguments, run.keywords, list(tensors_in([result]))))
        return result

    def finish(self):
        for tensor, before in reversed(self._before):
            tensor.copy_(before)
        self._before.clear()
        for memory in self._own.values():
            _spoil(memory)

    def replay(self):
        if StandIn.active.capturing:
            raise RuntimeError("a graph may not be replayed while another is captured")
        if any(storage() is None for storage in self._foreign):
            raise RuntimeError("the graph uses a tensor that has been freed")
        StandIn.active.note_launch("graph")
        with _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            # A later graph's results may lie in what was this one's scratch memory.
            for later in self._pool[self._pool.index(weakref.ref(self)) + 1 :]:
                for memory in later()._own.values() if later() else ():
                    _spoil(memory)
            for op, arguments, keywords, outputs in self._steps:
                results = tensors_in([op(*arguments, **keywords)])
                for output, result in zip(outputs, results, strict=True):
                    output.copy_(result)


@contextmanager
def capturing(graph, pool=None, stream=None, capture_error_mode="global"):
    device, random_state = StandIn.active, torch.get_rng_state()
    if device.capturing:
        raise RuntimeError("a capture may not begin inside another")
    device.note_wait("capture")
    graph._pool, graph.was_aborted = [] if pool is None else pool, False
    graph._pool.append(weakref.ref(graph))
    device.capturing, Graph.captures = graph, Graph.captures + 1
    try:
        yield
    finally:
        device.capturing = None
        with _disable_current_modes(), torch.no_grad():
            graph.finish()
        torch.set_rng_state(random_state)
    if graph.was_aborted:
        raise RuntimeError("a graph was destroyed while another was captured")
