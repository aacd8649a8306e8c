"""A private copy of a model that computes the same function with less work.

The copy shares the model's classes and runs its Python code, so custom gradients and settings are
kept. It is traced, folded and checked afresh for each attack, so it cannot be stale.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from robustkernels._utils.modules import Model, unwrap_model
from robustkernels._utils.torch_private import global_hooks, has_hooks, onednn_supports
from robustkernels.engine.stem import Stem, is_thin

_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
# To stay in a CPU's cache, a batch runs in slices whose widest layer has this size per thread.
_SLICE_BYTES = 1 << 21
# Each slice reads all the weights again, so its activations must be this many times their size.
_OUTWEIGH = 4
# After any of these, Python may take a path that the trace did not see.
_READS_VALUES = frozenset(
    [
        "__array__",
        "__bool__",
        "__float__",
        "__index__",
        "__int__",
        "allclose",
        "equal",
        "item",
        "numpy",
        "tolist",
    ]
)


@dataclass(frozen=True)
class FastCopy:
    """Its existence promises that the model treats each sample alone."""

    model: Callable[[Tensor], Tensor]
    slice_size: int | None  # How many samples to run at a time.
    summary: str  # What was rewritten.


def _slice_size(activation_bytes: list[int], weight_bytes: int) -> int:
    in_cache = _SLICE_BYTES * max(torch.get_num_threads(), 2) // max(activation_bytes)
    return max(in_cache, _OUTWEIGH * weight_bytes // sum(activation_bytes), 1)


def _is_worth_copying(model: nn.Module, sample_passes: int, features: int) -> bool:
    """A copy costs three samples' forward passes, and without BatchNorm it may gain little."""
    if not any(type(module) in _NORMS for module in model.modules()):
        return sample_passes >= 256
    return sample_passes >= (8 if features >= 100_000 else 32)


def channels_last_pays(device: torch.device, dtype: torch.dtype) -> bool:
    """On a GPU it is known to only for the half types. On a CPU it needs oneDNN's kernels."""
    if device.type != "cpu":
        return dtype.itemsize == 2
    return onednn_supports(dtype)


def make_fast_copy(
    model: Model, x: Tensor, precision: torch.dtype | None, sample_passes: int
) -> FastCopy | str:
    """The copy, or the reason why there is none."""
    if not isinstance(model, nn.Module):
        return "the model is not a module"
    if any(not getattr(hook, "is_harmless", False) for hook in global_hooks()):
        return "a hook is registered for every module"
    if not _is_worth_copying(model, sample_passes, x[:1].numel()):
        return "there is too little work to repay it"
    wants_channels_last = channels_last_pays(x.device, precision or x.dtype)
    try:
        with torch.no_grad():
            copy, trace = _copy_tree(model, {}), _Trace()
            with trace:
                expected = copy(x[:1].clone())
            if trace.reads_values:
                return "the model's Python code reads the values of tensors"
            for channels_last in (True, False) if wants_channels_last else (False,):
                folded = _rewrite(copy, trace, channels_last)
                if _agrees(copy, x, expected):
                    _tune_layers(copy, precision)
                    weight_bytes = sum(weight.nbytes for weight in copy.parameters())
                    is_sliced = x.is_cpu and trace.output_bytes
                    size = _slice_size(trace.output_bytes, weight_bytes) if is_sliced else None
                    layout = ", channels-last" if channels_last else ""
                    return FastCopy(copy, size, f"{folded} BatchNorm folded{layout}")
                copy = _copy_tree(model, {})
    except Exception as error:  # If the model is at fault, it raises again when it runs as it is.
        return f"the model could not be copied: {error}"
    return "the copy's logits differ from the model's"


def _copy_tree(module: nn.Module, copies: dict[int, nn.Module]) -> nn.Module:
    """New modules around the same tensors."""
    module = cast(nn.Module, unwrap_model(module))
    if id(module) in copies:
        return copies[id(module)]
    if has_hooks(module) or "forward" in vars(module) or isinstance(module, torch.jit.ScriptModule):
        raise TypeError("this module's behaviour is tied to the original object")
    copy = copies[id(module)] = object.__new__(type(module))
    children = module._modules.items()
    vars(copy).update(
        vars(module),
        _parameters=dict(module._parameters),
        _buffers=dict(module._buffers),
        _modules={name: c if c is None else _copy_tree(c, copies) for name, c in children},
        _compiled_call_impl=None,
    )
    return copy


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors_in(value)


class _Trace(TorchFunctionMode):
    """Notes, during one forward pass, which BatchNorm reads which layer and who else does."""

    def __init__(self) -> None:
        super().__init__()
        self.uses: Counter[int] = Counter()
        self.weight_of: dict[int, tuple[Tensor, Tensor]] = {}  # Holding an output keeps its id.
        self.input_of: dict[int, Tensor] = {}  # By the id of the running mean.
        self.reads_values = False
        self.output_bytes: list[int] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self.reads_values |= getattr(func, "__name__", "") in _READS_VALUES
        if result is not None and not any(True for _ in _tensors_in([result])):
            return result  # A question about shape or type.
        for tensor in _tensors_in((*args, *kwargs.values())):
            self.uses[id(tensor)] += 1
        if (func in _CONVOLUTIONS or func is functional.linear) and len(args) > 1:
            self.output_bytes.append(result.nbytes)
            if result.dim() == args[1].dim():  # Otherwise BatchNorm scales another dimension.
                self.weight_of[id(result)] = args[1], result
                self.uses[id(result)] = 0
        elif func is functional.batch_norm:
            self.input_of[id(args[1])] = args[0]
        return result

    def weight_before(self, norm: nn.Module) -> Tensor | None:
        """The weight of the layer that feeds `norm` and nothing else, if each runs just once."""
        output = self.input_of.get(id(norm.running_mean))
        if norm.training or norm.running_mean is None or id(output) not in self.weight_of:
            return None
        weight = self.weight_of[id(output)][0]
        is_private = all(self.uses[id(t)] == 1 for t in (weight, output, norm.running_mean))
        return weight if is_private else None


def _rewrite(copy: nn.Module, trace: _Trace, channels_last: bool) -> int:
    modules: list[Any] = list(copy.modules())
    norms = {id(trace.weight_before(m)): m for m in modules if type(m) in _NORMS}
    folded = 0
    for layer in modules:
        if type(layer) not in _LAYERS:
            continue
        weight, norm = layer.weight, norms.get(id(layer.weight))
        is_image = channels_last and weight.dim() == 4
        layout = torch.channels_last if is_image else torch.preserve_format
        if norm is None:
            layer._parameters["weight"] = weight.to(memory_format=layout)
            continue
        scale, shift = _as_affine(norm)
        layer._parameters["weight"] = torch.mul(
            weight,
            scale.view(-1, *[1] * (weight.dim() - 1)),
            out=torch.empty_like(weight, memory_format=layout),
        )
        bias = shift if layer.bias is None else shift.addcmul(layer.bias, scale)
        layer._parameters["bias"] = bias.to(weight.dtype)
        vars(norm)["forward"] = _identity
        folded += 1
    return folded


def _as_affine(norm: Any) -> tuple[Tensor, Tensor]:
    variance = norm.running_var.to(torch.promote_types(norm.running_var.dtype, torch.float32))
    scale = (variance + norm.eps).rsqrt_()
    if norm.weight is not None:
        scale *= norm.weight
    shift = -norm.running_mean * scale
    return scale, shift if norm.bias is None else shift.add_(norm.bias)


def _identity(x: Tensor) -> Tensor:
    return x


def _agrees(copy: nn.Module, x: Tensor, expected: Tensor) -> bool:
    """The second sample exposes a model that mixes the samples of a batch."""
    try:
        found = copy(x[:2].clone())[0]
    except RuntimeError:  # `.view` refuses channels-last tensors.
        return False
    tolerance = max(1e-3, 8 * torch.finfo(expected.dtype).eps)
    error = (found - expected).nan_to_num(0).abs().max()
    return bool(error <= tolerance * expected.nan_to_num(0, 0, 0).abs().max())


def _tune_layers(copy: nn.Module, precision: torch.dtype | None) -> None:
    for layer in copy.modules():
        if precision and type(layer) in _LAYERS and layer.weight.dtype == torch.float32:
            # Otherwise autocast would cast it on every pass. `borrowed` says why it is not frozen.
            layer._parameters["weight"] = cast(Any, layer.weight).to(precision).requires_grad_()
        elif is_thin(layer):
            vars(layer)["forward"] = Stem(layer)
