"""A linear model, and the exact distance to its nearest boundary in each norm."""

import math

import torch
from torch import nn

SHAPE = (3, 4, 4)


def linear_case(count=40, classes=4, seed=0):
    """The model, images on the 8-bit grid of which many features lie at a bound, and labels."""
    generator = torch.Generator().manual_seed(seed)
    layer = nn.Linear(math.prod(SHAPE), classes).requires_grad_(False)
    layer.weight.normal_(generator=generator)
    layer.bias.copy_(-layer.weight.sum(1) / 2)
    x = (1.4 * torch.rand(count, *SHAPE, generator=generator) - 0.2).clamp(0, 1)
    x = (255 * x).round() / 255
    # Moves each image further into its class, so that it takes several features to fool it.
    model = nn.Sequential(nn.Flatten(), layer)
    own = layer.weight[model(x).argmax(1)].view(x.shape)
    x = (x + (30 * own).round() / 255).clamp(0, 1)
    return model, x, model(x).argmax(1)


def length(shifts, norm):
    if norm == "l0-pixels":
        return (shifts != 0).any(1).flatten(1).sum(1).double()
    order = {"linf": math.inf, "l2": 2, "l1": 1, "l0": 0}[norm]
    return shifts.double().flatten(1).norm(order, dim=1)


def exact_distance(model, x, y, norm, mask=True, scale=1.0):
    """Within [0, 1]. It is infinite where no class can be reached."""
    weight, logits, rows = model[1].weight.double(), model(x).double(), x.flatten(1)[:, None]
    gaps = (logits.gather(1, y[:, None]) - logits)[..., None]
    normals = weight - weight[y, None]
    allowed, unit = (torch.as_tensor(each).expand(x.shape).flatten(1) for each in (mask, scale))
    rooms = torch.where(normals > 0, 1 - rows, rows) * allowed[:, None] / unit[:, None]
    slopes = normals.abs() * unit[:, None]
    gains = slopes * rooms
    if norm in ("linf", "l2"):
        rates = slopes if norm == "l2" else torch.ones_like(slopes)
        low, high = torch.zeros_like(gaps), torch.full_like(gaps, 1e4)
        for _ in range(60):
            moves = rooms.minimum((middle := (low + high) / 2) * rates)
            is_enough = (slopes * moves).sum(2, keepdim=True) > gaps
            low, high = torch.where(is_enough, low, middle), torch.where(is_enough, middle, high)
        distances = moves.norm(2 if norm == "l2" else math.inf, dim=2)
    else:
        gains = gains.unflatten(2, (SHAPE[0], -1)).sum(2) if norm == "l0-pixels" else gains
        order = (slopes if norm == "l1" else gains).argsort(2, descending=True)
        ranked = gains.gather(2, order)
        missing = (gaps - ranked.cumsum(2) + ranked).clamp_min(0)
        moves = missing.minimum(ranked) / slopes.gather(2, order) if norm == "l1" else missing > 0
        distances = moves.sum(2).double()
    return distances.masked_fill(gains.sum(2) <= gaps[..., 0], math.inf).amin(1)
