"""Accuracy of a model, on clean images or under one attack."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from robustkernels.data import Data, as_batches
from robustkernels.models.modes import in_mode

Attack = Callable[[nn.Module, Tensor, Tensor], Tensor]


def accuracy(
    model: nn.Module,
    data: Data,
    *,
    attack: Attack | None = None,
    batch_size: int = 256,
    progress: bool | str = False,
) -> float:
    """The fraction of ``data`` that ``model`` gets right, in eval mode.

    With ``attack(model, x, y)``, an image counts only if it is right both before and after it.
    ``progress`` says whether to show a progress bar, or gives its label.
    """
    from tqdm.auto import tqdm

    device = device_of(model)
    batches = as_batches(data, batch_size, shuffle=False, device=device)
    label = progress if isinstance(progress, str) else None
    correct, seen = torch.zeros((), dtype=torch.long, device=device), 0
    with in_mode(model, training=False):
        for images, labels in tqdm(batches, desc=label, unit="batch", disable=not progress):
            x, y = images.to(device), labels.to(device)
            right = _is_right(model, x, y)
            if attack is not None:
                right &= _is_right(model, attack(model, x, y), y)
            correct += right.sum()
            seen += len(y)
    if not seen:
        raise ValueError("accuracy: data is empty")
    return int(correct) / seen


def device_of(model: nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))


@torch.no_grad()
def _is_right(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    logits: Tensor = model(x)
    # argmax takes a NaN for the largest value, which must not pass for a right answer.
    return (logits.argmax(dim=1) == y) & ~logits.isnan().any(dim=1)
