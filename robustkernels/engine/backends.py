"""PyTorch's global backend flags, changed for a block and then given back."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import backends


def _shared(change: Callable[[ExitStack], None]) -> Callable[[], AbstractContextManager[None]]:
    """The flags belong to the process: the first thread in changes them, the last out restores."""
    lock, undo, users = threading.Lock(), ExitStack(), 0

    @contextmanager
    def block() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                change(undo)
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    undo.close()

    return block


def _set(undo: ExitStack, owner: Any, flag: str, value: object) -> None:
    if (before := getattr(owner, flag)) != value:
        undo.callback(setattr, owner, flag, before)
        setattr(owner, flag, value)


def _restore_precision(operation: Any, before: str) -> None:
    if operation.fp32_precision != before:
        operation.fp32_precision = "none"  # It may have followed its backend's setting.
    if operation.fp32_precision != before:
        operation.fp32_precision = before


@_shared
def true_float32(undo: ExitStack) -> None:
    """No TF32 on a GPU, where it is cuDNN's default, and no bfloat16 products on a CPU."""
    cudnn, onednn = backends.cudnn, backends.mkldnn
    operations: list[Any] = [backends.cuda.matmul]
    operations += [getattr(cudnn, name) for name in ("conv", "rnn")]
    operations += [getattr(onednn, name) for name in ("conv", "rnn", "matmul")]
    for operation in operations:
        undo.callback(_restore_precision, operation, operation.fp32_precision)
    # The older flags must stay in step, as reading them raises once they disagree with the newer.
    with suppress(RuntimeError):
        _set(undo, cudnn, "allow_tf32", False)
    with suppress(RuntimeError):
        if (before := torch.get_float32_matmul_precision()) != "highest":
            undo.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("highest")
    for operation in operations:
        if operation.fp32_precision not in ("none", "ieee"):
            operation.fp32_precision = "ieee"


@_shared
def repeatable(undo: ExitStack) -> None:
    """cuDNN takes the same deterministic algorithms on every run."""
    _set(undo, backends.cudnn, "deterministic", True)
    _set(undo, backends.cudnn, "benchmark", False)


@_shared
def without_cudnn(undo: ExitStack) -> None:
    """For recurrent layers, whose backward pass cuDNN refuses in eval mode."""
    _set(undo, backends.cudnn, "enabled", False)


@contextmanager
def no_autocast_cache() -> Iterator[None]:
    """A weight that was cast without grad mode must not be left for the caller's training step."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
