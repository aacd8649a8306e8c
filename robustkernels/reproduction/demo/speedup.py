"""Times the kernels against the fastest plain PyTorch formulas."""

import statistics
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from robustkernels.ops import baselines
from robustkernels.ops.diversity import ensemble_diversity_loss
from robustkernels.ops.feature_kl import information_bottleneck_loss
from robustkernels.ops.step import linf_step_

_ROUNDS = 7
_SECONDS_PER_ROUND = 0.03


@dataclass(frozen=True)
class Timing:
    """Median seconds per call; for a loss, forward plus backward."""

    op: str
    shape: tuple[int, ...]
    fused: float
    plain: float

    @property
    def speedup(self) -> float:
        return self.plain / self.fused


def time_kernels(device: torch.device) -> Iterator[Timing]:
    """Each op that the demo trains with, at the size of an MNIST batch and at a large one."""
    for op, make_call, shapes in (
        (ensemble_diversity_loss, _diversity_call, [(128, 3, 10), (1024, 8, 100)]),
        (information_bottleneck_loss, _bottleneck_call, [(128, 128), (1024, 2048)]),
        (linf_step_, _step_call, [(128, 1, 28, 28), (64, 3, 224, 224)]),
    ):
        for shape in shapes:
            versions = (op, getattr(baselines, op.__name__))
            calls = [make_call(version, shape, device) for version in versions]
            yield Timing(op.__name__, shape, *_median_seconds(calls, device))


Op = Callable[..., Tensor]
Call = Callable[[], object]


def _diversity_call(op: Op, shape: tuple[int, ...], device: torch.device) -> Call:
    logits = torch.randn(shape, device=device, requires_grad=True)
    labels = torch.randint(shape[-1], shape[:1], device=device)
    return lambda: torch.autograd.grad(op(logits, labels), logits)


def _bottleneck_call(op: Op, shape: tuple[int, ...], device: torch.device) -> Call:
    logits = torch.randn(shape[0], 10, device=device, requires_grad=True)
    labels = torch.randint(10, shape[:1], device=device)
    features = torch.randn(shape, device=device, requires_grad=True)
    loss = partial(op, logits, labels, features, torch.randn_like(features), beta=1e-3)
    return lambda: torch.autograd.grad(loss(), (logits, features))


def _step_call(op: Op, shape: tuple[int, ...], device: torch.device) -> Call:
    x = torch.rand(shape, device=device)
    return partial(op, x.clone(), x, torch.randn_like(x), step_size=0.01, eps=0.03)


def _median_seconds(calls: list[Call], device: torch.device) -> list[float]:
    def clock() -> float:
        torch.get_device_module(device).synchronize(device)
        return timeit.default_timer()

    timers = [timeit.Timer(call, timer=clock) for call in calls]
    counts = [max(1, round(_SECONDS_PER_ROUND / min(timer.repeat(3, 1)))) for timer in timers]
    # The calls take turns, so that a busy moment slows all of them alike.
    rounds = [
        [timer.timeit(count) / count for timer, count in zip(timers, counts, strict=True)]
        for _ in range(_ROUNDS)
    ]
    return [statistics.median(seconds) for seconds in zip(*rounds, strict=True)]
