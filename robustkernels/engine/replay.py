"""Replays a function of a batch as a CUDA graph, which saves launching its kernels one by one."""

from collections.abc import Callable

import torch
from torch import Tensor

Batched = Callable[..., tuple[Tensor, ...]]


def capture(run: Callable[[], tuple[Tensor, ...]]) -> tuple[Callable[[], None], tuple[Tensor, ...]]:
    """A function that replays `run`, and the tensors that each replay fills."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run()  # Libraries choose algorithms and allocate on first use, which a capture forbids.
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    # Thread-local, so that a data loader's pinning thread does not abort the capture.
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        outputs = run()
    return graph.replay, outputs


class Replay:
    """`function`, for tensors whose first dimension is the batch.

    A smaller batch reuses the graph, with stale rows as padding, until it is half the size.
    """

    def __init__(self, function: Batched) -> None:
        self._function = function
        self._inputs: list[Tensor] = []
        self._graph: tuple[Callable[[], None], tuple[Tensor, ...]] | None = None

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        count = len(inputs[0])
        if self._graph is None or not count <= len(self._inputs[0]) < 2 * count:
            self._graph = None  # Frees the old graph's memory first.
            self._inputs = [tensor.clone() for tensor in inputs]
            self._graph = capture(lambda: self._function(*self._inputs))
        for static, tensor in zip(self._inputs, inputs, strict=True):
            static[:count].copy_(tensor)
        replay, outputs = self._graph
        replay()
        return tuple(output[:count].clone() for output in outputs)
