"""Borrows the caller's model for an attack, and hands it back as it was."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torch import Tensor, nn

from robustkernels._utils.modules import Model
from robustkernels._utils.torch_private import BatchNorm


@contextmanager
def borrowed(model: Model, eval_mode: bool) -> Iterator[list[nn.Module]]:
    """Sets the mode and shields the buffers of `model`, and yields its modules.

    Its weights are not frozen. Autograd skips their gradients anyway, and with a frozen weight
    `matmul` takes a much slower path on a transposed input, as in `nn.MultiheadAttention`.
    """
    owner = getattr(model, "__self__", model)  # A bound method belongs to its module.
    modules = list(owner.modules()) if isinstance(owner, nn.Module) else []
    modes = [module.training for module in modules]
    buffers: list[tuple[nn.Module, str, Tensor]] = []
    try:
        if eval_mode and any(modes):
            with suppress(NotImplementedError):  # An exported program's mode is built in.
                modules[0].eval()
        for module in modules:
            if isinstance(module, BatchNorm) and not module.training:
                continue
            # Copying values back instead would bump versions that a pending backward pass checks.
            for name, buffer in module._buffers.items():
                if buffer is not None:
                    buffers.append((module, name, buffer))
                    module._buffers[name] = buffer.clone()
        yield modules
    finally:
        for module, name, buffer in buffers:
            module._buffers[name] = buffer
        # Parents come first, so each module ends in its own mode. `train` may be overridden.
        for module, mode in zip(modules, modes, strict=True):
            if module.training != mode:
                module.train(mode)
