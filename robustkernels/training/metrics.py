"""Accuracy of a model, on clean images or under one attack."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from robustkernels._utils.modules import Model, device_of, in_mode
from robustkernels.data import Data, as_batches
from robustkernels.engine.fast_copy import make_fast_copy
from robustkernels.training.adversaries.adversary import Attack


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

    batches = as_batches(data, batch_size, shuffle=False, device=device_of(model))
    label = progress if isinstance(progress, str) else None
    bar = tqdm(batches, desc=label, unit="batch", disable=not progress)
    seen, *right = count_right(model, bar, [] if attack is None else [attack])
    if not seen:
        raise ValueError("accuracy: data is empty")
    return right[-1] / seen


def count_right(
    model: nn.Module, batches: Iterable[Sequence[Tensor]], attacks: Sequence[Attack]
) -> list[int]:
    """How many images there are, how many are right, and how many also after each attack."""
    device = device_of(model)
    counts, seen = torch.zeros(1 + len(attacks), dtype=torch.long, device=device), 0
    score = None
    with in_mode(model, training=False):
        for images, labels in batches:
            x, y = images.to(device), labels.to(device)
            score = score or _fastest_form(model, x)
            clean = _is_right(score, x, y)
            attacked = [clean & _is_right(score, attack(model, x, y), y) for attack in attacks]
            counts += torch.stack([clean, *attacked]).sum(1)
            seen += len(y)
    return [seen, *counts.tolist()]


def _fastest_form(model: nn.Module, x: Tensor) -> Model:
    """On a CPU, the attack engine's private copy in cache-sized slices, where there is one."""
    copy = make_fast_copy(model, x, None, len(x)) if x.is_cpu else "not on a CPU"
    if isinstance(copy, str) or not (size := copy.slice_size):
        return model
    return lambda batch: torch.cat([copy.model(part) for part in batch.split(size)])


@torch.no_grad()
def _is_right(model: Model, x: Tensor, y: Tensor) -> Tensor:
    logits: Tensor = model(x)
    # argmax takes a NaN for the largest value, which must not pass for a right answer.
    return (logits.argmax(dim=1) == y) & ~logits.isnan().any(dim=1)
