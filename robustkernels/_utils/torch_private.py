"""Every private API of torch that the package uses.

Each has a stand-in that is slower or more cautious, so a torch without it still imports and gives
the same results.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, distributed, nn

Function = TypeVar("Function", bound=Callable[..., Any])


def _find(path: str, stand_in: Any) -> Any:
    """`path` is module:attribute.attribute."""
    module, attributes = path.split(":")
    try:
        return functools.reduce(getattr, attributes.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return stand_in


def _always(*_: object) -> bool:
    return True


def _lerp_each(means: Sequence[Tensor], targets: Sequence[Tensor], weight: float) -> None:
    for mean, target in zip(means, targets, strict=True):
        mean.lerp_(target, weight)


def _copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _broadcast_each(group: Any, tensors: Iterable[Tensor], _: int, source: int) -> None:
    for tensor in tensors:
        distributed.broadcast(tensor, group=group, group_src=source)


transforms_active = _find("torch._C:_are_functorch_transforms_active", _always)
below_autograd = _find("torch._C:_AutoDispatchBelowAutograd", nullcontext)
any_autocast_enabled = _find("torch._C:_is_any_autocast_enabled", _always)
without_function_modes = _find("torch._C:DisableTorchFunction", nullcontext)
graph_is_kept = _find("torch._C:_autograd._get_current_graph_task_keep_graph", _always)
is_legacy_batched = _find("torch._C:_functorch.is_legacy_batchedtensor", _always)
increment_version = _find("torch._C:_increment_version", torch.autograd.graph.increment_version)
lerp_all_ = _find("torch:_foreach_lerp_", _lerp_each)
copy_all_ = _find("torch:_foreach_copy_", _copy_each)
broadcast_coalesced = _find("torch.distributed:_broadcast_coalesced", _broadcast_each)
BatchNorm: Any = _find("torch.nn.modules.batchnorm:_BatchNorm", nn.BatchNorm2d)

_disable_dynamo = _find("torch._compile:_disable_dynamo", torch.compiler.disable)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def has_compiler() -> bool:
    """The compiler takes a second to import, and nothing is compiled or traced before it is."""
    return "torch._dynamo" in sys.modules


def untraced(function: Function) -> Function:
    """Keeps torch.compile out of `function`: one graph break, where tracing would make dozens."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (hidden if has_compiler() else function)(*args, **kwargs)

    hidden = _disable_dynamo(function)
    return cast(Function, call)


class _NoOperatorMode:
    def __enter__(self) -> None:
        raise RuntimeError("this version of PyTorch cannot record operations")

    def __exit__(self, *_: object) -> None: ...


_DispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode", _NoOperatorMode)


class OperatorMode(_DispatchMode):  # type: ignore[misc]
    """Its `__torch_dispatch__` sees each operator that runs, below autograd and autocast."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first operator would import the compiler.


def schema_of(op: Any) -> Any:
    """The name and arguments of an operator that an `OperatorMode` has seen."""
    return op._schema


def has_hooks(module: nn.Module) -> bool:
    return any(vars(module).get(name, True) for name in _HOOKS)


def hooks_of(module: nn.Module) -> list[object]:
    return [hook for table in hook_tables(module) for hook in table.values()]


def hook_tables(module: nn.Module) -> list[dict[int, object]]:
    return [vars(module).get(name, {}) for name in _HOOKS]


def global_hooks() -> list[object]:
    """The hooks that every module runs."""
    tables = (getattr(nn.modules.module, f"_global{name}", {0: None}) for name in _HOOKS)
    return [hook for table in tables for hook in list(table.values())]


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module inside what torch.compile returned."""
    return next((child for name, child in module.named_children() if name == "_orig_mod"), None)


def onednn_supports(dtype: torch.dtype) -> bool:
    """Whether this CPU has oneDNN's own kernels for the type."""
    if not torch.backends.mkldnn.is_available():
        return False
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    return name is None or _find(f"torch:ops.mkldnn._is_mkldnn_{name}_supported", bool)()


def buffer_table(module: nn.Module) -> Any:
    """The module's own buffers by name, as a mapping that can be written to."""
    table = vars(module).get("_buffers")
    return _PublicBuffers(module) if table is None else table


class _PublicBuffers:
    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def items(self) -> Iterable[tuple[str, Tensor]]:
        return list(self._module.named_buffers(recurse=False))

    def __setitem__(self, name: str, buffer: Tensor) -> None:
        setattr(self._module, name, buffer)
