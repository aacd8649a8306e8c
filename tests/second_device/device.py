"""A second device that computes on the CPU, refuses what CUDA refuses, and counts what costs."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tag, Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.second_device.memory import NAME, device_view, host_view, is_on_device, set_storage_

_COPIES = {"copy_", "_to_copy", "_foreach_copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKE_HOST_SCALARS = {"fill_", "masked_fill", "masked_fill_", "index_fill_", "where", *_INDEXING}
_ALLOCATIONS = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}
_READ_VALUES = {Tag.data_dependent_output, Tag.dynamic_output_shape}


@dataclass
class Costs:
    """Each by the name of its operation."""

    waits: Counter = field(default_factory=Counter)
    launches: Counter = field(default_factory=Counter)


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def mapped(change, value):
    if isinstance(value, list | tuple):
        return type(value)(mapped(change, each) for each in value)
    return change(value) if isinstance(value, Tensor) else value


def written_by(op, args, kwargs):
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    names = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    if op._opname == "native_batch_norm" and given["training"]:  # Its schema does not say so.
        names += ["running_mean", "running_var"]
    return list(tensors_in(given.get(name) for name in names))


def _check_mixing(op, args, kwargs, on_host, written):
    name = op._opname
    if name in _INDEXING and is_on_device(args[0]):
        on_host = [t for t in on_host if not any(t is index for index in args[1])]
    takes_scalars = name in _TAKE_HOST_SCALARS or Tag.pointwise in op.tags or name[-1] == "_"
    if takes_scalars and op.namespace == "aten":
        on_host = [t for t in on_host if t.dim() or any(t is each for each in written)]
    if on_host and name not in _COPIES:
        raise RuntimeError(f"{name}: expected all tensors on {NAME}, but found one on the CPU")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{name}: expected a generator on {NAME}, but found one on the CPU")


def _makes_host_wait(op, args, kwargs, ends_on_device):
    name = op._opname
    if name in _COPIES:
        source = args[0] if name == "_to_copy" else next(tensors_in(args[1:]))
        if ends_on_device and not is_on_device(source):
            return not (kwargs.get("non_blocking") or (len(args) > 2 and args[2]))
        return not ends_on_device
    if name in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        has_host_value = name != "index" and not args[2].dim()  # CUDA keeps a number on the host.
        if len(indices) == 1 and indices[0].dtype == torch.bool and has_host_value:
            return indices[0].is_cpu  # It becomes masked_fill_.
        return has_host_value or any(i.is_cpu or i.dtype == torch.bool for i in indices)
    return not _READ_VALUES.isdisjoint(op.tags)


class StandIn(TorchDispatchMode):
    """The device works inside `with StandIn():`."""

    active = None

    def __init__(self):
        super().__init__()
        self.capturing, self._counts = None, []
        StandIn.active = self

    @contextmanager
    def counting(self):
        self._counts.append(costs := Costs())
        try:
            yield costs
        finally:
            self._counts.pop()

    def note_launch(self, name):
        for costs in self._counts:
            costs.launches[name] += 1

    def note_wait(self, name):
        if self.capturing:
            raise RuntimeError(f"{name}: the host may not wait while a graph is captured")
        for costs in self._counts:
            costs.waits[name] += 1

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op._opname
        tensors = list(tensors_in((*args, *kwargs.values())))
        on_device = [tensor for tensor in tensors if is_on_device(tensor)]
        target = kwargs.get("device")
        if not on_device and (target is None or target.type != NAME):
            return op(*args, **kwargs)
        if op.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):  # Under inference mode.
            with self:
                return op.decompose(*args, **kwargs)
        if name == "set_":
            return set_storage_(*args)
        written = written_by(op, args, kwargs)
        ends_on_device = is_on_device(written[0]) if written else not target or target.type == NAME
        if target is None:
            _check_mixing(op, args, kwargs, [t for t in tensors if t.is_cpu], written)
        else:
            _check_mixing(op, args, kwargs, [], written)
            kwargs = kwargs | {"device": torch.device("cpu")}
        if _makes_host_wait(op, args, kwargs, ends_on_device):
            self.note_wait(name)

        views = {id(tensor): host_view(tensor) for tensor in on_device}
        to_host = partial(mapped, lambda tensor: views.get(id(tensor), tensor))
        host_kwargs = {key: to_host(value) for key, value in kwargs.items()}
        run = partial(op, *to_host(args), **host_kwargs)
        storages = [tensor.untyped_storage() for tensor in on_device]
        is_free = op.is_view or Tag.inplace_view in op.tags or name in _ALLOCATIONS
        if is_free or name == "_unsafe_view":
            result = run()
        elif self.capturing:
            result = self.capturing.record(name, run, tensors, to_host(written))
        else:
            self.note_launch(name)
            result = run()

        originals = {}
        for tensor in filter(is_on_device, written):  # It may have been resized.
            originals[id(views[id(tensor)])] = device_view(views[id(tensor)], storages, tensor)

        def to_device(host):
            if id(host) in originals:
                return originals[id(host)]
            tensor = device_view(host, storages)
            if self.capturing and not any(tensor.untyped_storage() is s for s in storages):
                self.capturing.own(tensor)
            return tensor

        return mapped(to_device, result) if ends_on_device else result


def _autocast(op, dtype, *args, **kwargs):
    def cast(tensor):
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype or torch.get_autocast_dtype(NAME)) if is_eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(
        torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
    ):
        return op(*mapped(cast, args), **kwargs)


def _empty_strided(size, stride, dtype=None, **_):
    return device_view(torch.empty_strided(size, stride, dtype=dtype))


def _copy_from(source, target, non_blocking=False):
    StandIn.active.note_wait("tensor")
    host_view(target).copy_(host_view(source) if is_on_device(source) else source)
    return target


_aten, _fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
# `torch.tensor(values, device=...)` goes round every mode, straight to these two.
_aten.impl("empty_strided", _empty_strided, "PrivateUse1")
_aten.impl("_copy_from", _copy_from, "PrivateUse1")
_fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _dtype, _names in (
    (None, ["conv2d.default", "linear.default", "matmul.default"]),
    (torch.float32, ["log_softmax.int", "softmax.int", "cross_entropy_loss.default"]),
):
    for _packet, _overload in (name.split(".") for name in _names):
        _op = getattr(getattr(torch.ops.aten, _packet), _overload)
        _aten.impl(_op, partial(_autocast, _op, _dtype), "AutocastPrivateUse1")
