"""The checks around a kernel that writes its arguments in place."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.autograd.graph import increment_version

from robustkernels.ops import dispatch

Op = TypeVar("Op", bound=Callable[..., Any])


def in_place(reference: Callable[..., Any], *written: int) -> Callable[[Op], Op]:
    """For an op whose positional-only arguments are tensors, of which it writes those at `written`.

    `reference` serves the devices that have no kernel.
    """

    def decorate(op: Op) -> Op:
        name, names = op.__name__, op.__code__.co_varnames[: op.__code__.co_posonlyargcount]

        @functools.wraps(op)
        def call(*tensors: Any, **settings: Any) -> Any:
            if len(tensors) != len(names):
                raise TypeError(f"{name}: pass exactly these by position: {', '.join(names)}")
            for argument, tensor in zip(names, tensors, strict=True):
                dispatch.require_tensor(name, argument, tensor)
            for i in written if torch.is_grad_enabled() else ():
                if tensors[i].requires_grad:
                    raise RuntimeError(
                        f"{name}: {names[i]} requires grad, but the step writes it in place and is "
                        "not differentiable; call it under torch.no_grad()"
                    )
            if not dispatch.has_kernel(tensors[0]):
                return reference(*tensors, **settings)
            with torch.no_grad():
                result = op(*tensors, **settings)
            if not torch.compiler.is_compiling():
                increment_version([tensors[i] for i in written])
            return result

        return cast(Op, call)

    return decorate
