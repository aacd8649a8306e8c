"""What models cost once they are deployed."""

import copy
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from robustkernels.models.ensemble import Ensemble
from robustkernels.models.export import as_deployed, to_onnx
from robustkernels.models.onnx_runtime import runner

_ROUNDS = 10


@dataclass(frozen=True)
class Cost:
    parameters: int
    multiply_adds: int  # Of convolutions and matrix products, for one image.
    file_bytes: int
    latency: float  # The median seconds that onnxruntime takes for one image.


def measure_costs(
    models: Mapping[str, nn.Module], example: Tensor, *, threads: int = 1, seconds: float = 1.0
) -> dict[str, Cost]:
    """Exports each model, and measures its size and its time for one image.

    Args:
        models: by name.
        example: a batch that they all take.
        threads: of onnxruntime.
        seconds: how long each model is timed.
    """
    if threads < 1:
        raise ValueError(f"measure_costs: threads must be at least 1, got {threads}")
    sizes, runs = {}, {}
    for name, model in models.items():
        deployed, images = as_deployed(model, example)
        content = to_onnx(deployed, images)
        parameters = sum(weight.numel() for weight in deployed.parameters())
        sizes[name] = parameters, _multiply_adds(deployed, images[:1]), len(content)
        runs[name] = runner(content, threads)
    image = example[:1].float().contiguous().numpy(force=True)
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(_ROUNDS):  # Taking turns spreads any other load evenly over the models.
        for name, run in runs.items():
            times[name] += _time(run, image, seconds / _ROUNDS)
    return {name: Cost(*sizes[name], statistics.median(times[name])) for name in models}


def ensemble_like(backbone: nn.Module, members: int = 3) -> Ensemble:
    """Copies of ``backbone`` for measuring only: noise keeps an exporter from merging them."""
    ensemble = Ensemble(copy.deepcopy(backbone).cpu() for _ in range(members))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in ensemble.parameters():
            weight.add_(torch.randn(weight.shape, generator=generator), alpha=1e-3)
    return ensemble


def _multiply_adds(model: nn.Module, image: Tensor) -> int:
    from torch.utils.flop_counter import FlopCounterMode  # It imports Triton.

    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(image.clone())
    return counter.get_total_flops() // 2


def _time(run: Callable[[Any], Any], image: Any, seconds: float) -> list[float]:
    run(image)  # Brings the weights back into the cache.
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not times:
        run(image)
        times.append(time.perf_counter() - start)
    return times
