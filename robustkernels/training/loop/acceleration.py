"""Mixed precision and channels-last."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from robustkernels._utils.checks import check_choice
from robustkernels._utils.modules import in_mode

PrecisionName = Literal["auto", "float32", "bfloat16", "float16"]


def autocast_type(precision: Any, device: torch.device) -> torch.dtype | None:
    precision = getattr(torch, precision, precision) if isinstance(precision, str) else precision
    if precision == "auto":
        is_native = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        return torch.bfloat16 if is_native else None
    check_choice("fit", "precision", precision, (torch.float32, torch.bfloat16, torch.float16))
    return None if precision == torch.float32 else precision


def loss_scaler(
    optimizer: Optimizer, device: torch.device, half: torch.dtype | None
) -> torch.amp.GradScaler:
    """Zeroes fused SGD's momentum, which a skipped first step would leave uninitialised."""
    is_fused_sgd = isinstance(optimizer, torch.optim.SGD) and half == torch.float16
    for group in optimizer.param_groups if is_fused_sgd else ():
        for weight in group["params"] if group.get("fused") and group["momentum"] else ():
            if weight.requires_grad and optimizer.state[weight].get("momentum_buffer") is None:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return torch.amp.GradScaler(device.type, enabled=half == torch.float16)


def reuse_freed_memory() -> None:
    """Saves a CPU run the page faults of getting its activations from the system again each pass.

    glibc keeps freed blocks up to the size of the largest that it has seen freed, at most 32 MiB.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


@contextmanager
def in_channels_last(model: nn.Module, optimizer: Optimizer, x: Tensor) -> Iterator[None]:
    """Lays the filters out channels-last for the block, unless the model then fails on ``x``."""
    filters = [w for w in model.parameters() if w.dim() == 4 and w.is_contiguous()]

    def lay_out(layout: torch.memory_format) -> None:
        for weight in filters:
            weight.data = torch.empty_like(weight, memory_format=layout).copy_(weight.data)
        match_layouts(optimizer)

    optimizer.zero_grad()
    lay_out(torch.channels_last)
    try:
        try:
            with in_mode(model, training=False), torch.no_grad():
                model(x.clone())
        except RuntimeError:  # `.view` refuses channels-last. Any other fault will raise again.
            lay_out(torch.contiguous_format)
        yield
    finally:
        optimizer.zero_grad()
        lay_out(torch.contiguous_format)


def match_layouts(optimizer: Optimizer) -> None:
    """A fused optimizer pairs a weight with its state by their order in memory, unchecked."""
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            is_paired = isinstance(value, Tensor) and value.shape == weight.shape
            if is_paired and value.stride() != weight.stride():
                state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
