"""Replays a function of a batch as a CUDA graph, which saves launching its kernels one by one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from robustkernels._utils.torch_private import copy_all_

Batched = Callable[..., tuple[Tensor, ...]]


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch's own stays on whichever GPU was current at the first capture."""
    return torch.cuda.Stream(device)


def capture(
    run: Callable[[], tuple[Tensor, ...]], device: torch.device, pool: Any = None
) -> tuple[Any, tuple[Tensor, ...]]:
    """A graph whose `replay` repeats `run`, and the tensors that each replay fills.

    `run` must have run once: libraries choose algorithms and allocate on first use, which a
    capture forbids. Graphs that share a `pool` overwrite each other's results.
    """
    graph = torch.cuda.CUDAGraph()
    # Thread-local, so that a data loader's pinning thread does not abort the capture.
    with torch.cuda.graph(graph, pool, _capture_stream(device), capture_error_mode="thread_local"):
        outputs = run()
    return graph, outputs


class Replays:
    """A graph for each key and batch size, captured when that pass runs a second time.

    It holds no function, so no reference cycle keeps a graph alive until some later capture.
    """

    def __init__(self) -> None:
        self._graphs: dict[object, tuple[Any, list[Tensor], tuple[Tensor, ...]] | None] = {}
        self._pool = None

    def run(self, key: object, function: Batched, *inputs: Tensor) -> tuple[Tensor, ...]:
        key = key, *(tensor.shape for tensor in inputs)
        if key not in self._graphs:
            self._graphs[key] = None
            return function(*inputs)
        if (captured := self._graphs[key]) is None:
            statics = [tensor.clone() for tensor in inputs]
            graph, outputs = capture(lambda: function(*statics), inputs[0].device, self._pool)
            self._graphs[key], self._pool = (graph, statics, outputs), graph.pool()
        else:
            graph, statics, outputs = captured
            copy_all_(statics, list(inputs))
        graph.replay()
        results = [torch.empty_like(output) for output in outputs]
        copy_all_(results, list(outputs))
        return tuple(results)

    def clear(self) -> None:
        self._graphs.clear()
        self._pool = None
