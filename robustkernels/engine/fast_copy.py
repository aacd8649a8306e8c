"""A private copy of a model that computes the same logits and input gradient with less work.

It is recorded, rewritten and checked afresh for each attack, so it cannot be stale.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from robustkernels._utils.modules import Model
from robustkernels._utils.torch_private import (
    global_hooks,
    has_compiler,
    has_hooks,
    transforms_active,
)
from robustkernels.engine import backends, tracing
from robustkernels.engine.classifier import random_states
from robustkernels.engine.discovery import modules_behind, tallies_behind
from robustkernels.engine.folding import Layer, fold_norms
from robustkernels.engine.fusion import fuse_layers
from robustkernels.engine.graph import Graph, Node, Program
from robustkernels.engine.layout import arrange_layouts
from robustkernels.engine.recording import Refusal

# To stay in a CPU's cache, a batch runs in slices whose mean layer has this size per thread.
_SLICE_BYTES = 1 << 20
# Each slice reads all the weights again, so its activations must be this many times their size.
_OUTWEIGH = 2
# Recording sets flags of the whole process, which two threads would restore in the wrong order.
_ONE_AT_A_TIME = threading.RLock()


@dataclass(frozen=True)
class FastCopy:
    """Its existence promises that the model treats each sample alone."""

    model: Callable[[Tensor], Tensor]
    slice_size: int | None  # How many samples to run at a time.
    summary: str  # What was rewritten.


def make_fast_copy(
    model: Model, x: Tensor, precision: torch.dtype | None, sample_passes: int
) -> FastCopy | str:
    """The copy, or the reason why there is none.

    Args:
        model: gives logits, and is in eval mode.
        x: the whole batch.
        precision: the type of the autocast that the passes will run under.
        sample_passes: about how many samples will pass through the model in all.
    """
    roots = [model] if isinstance(model, nn.Module) else modules_behind(model)
    modules = [module for root in roots for module in root.modules()]
    if not _repays(modules, x, sample_passes):
        return "there is too little work to repay it"
    is_hooked = any(not getattr(hook, "is_harmless", False) for hook in global_hooks())
    if is_hooked or any(map(has_hooks, modules)):
        return "the model has hooks, which must see every pass"
    try:
        with _ONE_AT_A_TIME, _probing(x.device, precision):
            return _checked_copy(model, x)
    except Refusal as refusal:
        return str(refusal)
    except Exception as error:  # If the model is at fault, it raises again when it runs as it is.
        return f"the model could not be recorded ({type(error).__name__}: {error})"


def _repays(modules: list[nn.Module], x: Tensor, sample_passes: int) -> bool:
    """The set-up costs about ten passes' worth of Python, and ten samples' arithmetic."""
    passes = sample_passes / max(len(x), 1)
    if not x.is_cpu:  # There Python is what a pass costs.
        return passes >= 32
    if x[:1].numel() >= 100_000:
        return sample_passes >= 32
    # Beside its samples, each pass of the model itself costs as much as some more would.
    if len(modules) >= 40:
        return sample_passes + 4 * passes >= 96
    return sample_passes + 32 * passes >= 640


@contextmanager
def _probing(device: torch.device, precision: torch.dtype | None) -> Iterator[None]:
    kind = device.type
    is_autocast = precision is not None or torch.is_autocast_enabled(kind)
    dtype = precision or torch.get_autocast_dtype(kind)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(kind, dtype, is_autocast, cache_enabled=False))
        if has_compiler():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(backends.true_float32())  # TF32 rounds more than the checks allow.
        yield


def _probes(x: Tensor) -> Tensor:
    """Three samples near the batch's, without the ties at which a gradient could go either way."""
    samples = torch.cat([x[:3]] * 3)[:3].nan_to_num(0, 0, 0)
    noise = torch.rand(samples.shape, generator=torch.Generator().manual_seed(0))
    return samples.lerp(noise.to(samples), 0.05).contiguous()


def _checked_copy(model: Model, x: Tensor) -> FastCopy:
    probes, states = _probes(x), random_states(x.device)
    # This goes first, so that a model that fills a cache on its first call has done so.
    without_grad = model(probes[1 : 1 + min(len(x), 2)].clone())
    tallies, two = tallies_behind(model), tracing.record(model, probes[:2])
    if tallies != tallies_behind(model):
        raise Refusal("the model counts or logs its passes")
    three = tracing.record(model, probes.roll(1, 0))
    if states != random_states(x.device):
        raise Refusal("the model draws random numbers")
    graph = tracing.build_graph(model, x, two, three)
    floats = [node.dtype for node in graph.nodes if node.dtype and node.dtype.is_floating_point]
    rounding = max(torch.finfo(dtype).eps for dtype in floats)
    # One sample has a shape of its own, so the graph need not match what the model does to it.
    own = two.values if len(x) > 1 else tracing.run_pass(model, probes[:1])[0]

    copy = _rewritten(graph, x)
    found = tracing.run_pass(copy.model, probes[: len(own.logits)])[0]
    logits = two.values.logits
    checks = {
        tracing.MIXES_SAMPLES: (three.values.gradient[2].nan_to_num(0) == 0).all()
        & _agree(three.values.logits[1:], logits, rounding),
        "the model gives other logits without grad mode, or for one sample": _agree(
            without_grad.reshape(-1, *logits.shape[1:])[0], logits[1], rounding
        ),
        "the copy's logits differ from the model's": _agree(found.logits, own.logits, rounding),
        # Rounding flips a few ReLUs, which moves a gradient far more than it does the logits.
        "the copy's gradient differs from the model's": _agree(
            found.gradient, own.gradient, max(rounding * 8, 0.02)
        ),
    }
    for reason, holds in zip(checks, torch.stack(list(checks.values())).tolist(), strict=True):
        if not holds:
            raise Refusal(reason)
    return copy


def _agree(found: Tensor, expected: Tensor, rounding: float) -> Tensor:
    found, expected = found.float(), expected.float()
    error = torch.linalg.vector_norm((found - expected).nan_to_num(0))
    size = torch.linalg.vector_norm(expected.nan_to_num(0, 0, 0))
    return (error <= max(1e-3, 8 * rounding) * size) & (found.isnan() == expected.isnan()).all()


def _rewritten(graph: Graph, x: Tensor) -> FastCopy:
    folded = fold_norms(graph)
    graph.prune()
    layers = [node for node in graph.nodes if isinstance(node.op, Layer) and not node.is_backward]
    if not layers:
        raise Refusal("the model has no convolution or linear layer")
    slice_size = None
    routes: list[str] = []
    if x.is_cpu:
        slice_size = _slice_size(layers, len(x))
        routes = fuse_layers(graph)
        graph.prune()
    arrange_layouts(graph)
    summary = (
        f"{folded} BatchNorm folded, {len(routes)} of {len(layers)} layers fused, "
        f"{routes.count('winograd')} by Winograd"
    )
    return FastCopy(_Passes(graph), slice_size, summary)


def _slice_size(layers: list[Node], samples: int) -> int:
    activation_bytes = sum(node.sample_bytes for node in layers)
    weight_bytes = sum(node.op.weight.nbytes for node in layers)
    per_thread = max(_SLICE_BYTES * len(layers), _OUTWEIGH * weight_bytes) / activation_bytes
    most = math.ceil(per_thread * torch.get_num_threads())
    return most if most >= samples else math.ceil(samples / math.ceil(samples / most))


class _Passes:
    """Runs a graph as one step of autograd."""

    def __init__(self, graph: Graph) -> None:
        read_later = (source for n in graph.nodes if n.is_backward for source in n.inputs())
        saved = [n for n in dict.fromkeys(read_later) if not n.is_backward]
        saved = [node for node in saved if node is not graph.grad_output]
        self.logits = Program(graph.nodes, [graph.x], [graph.logits])
        self.forward = Program(graph.nodes, [graph.x], [graph.logits, *saved])
        self.backward = Program(graph.nodes, [graph.grad_output, *saved], [graph.gradient])

    def __call__(self, x: Tensor) -> Tensor:
        # The graph holds the casts that autocast made.
        with torch.autocast(x.device.type, enabled=False):
            if x.requires_grad and torch.is_grad_enabled():
                return _Differentiable.apply(x, self)
            return self.logits(x.shape[0], x)[0]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, passes: _Passes) -> Tensor:
        logits, *saved = passes.forward(x.shape[0], x)
        ctx.passes = passes
        ctx.save_for_backward(*saved)
        return logits

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        if transforms_active() or torch.is_grad_enabled():
            raise RuntimeError("the fast copy's backward pass cannot be vectorised or recorded")
        with torch.autocast(grad_output.device.type, enabled=False):
            return ctx.passes.backward(len(grad_output), grad_output, *ctx.saved_tensors)[0], None
