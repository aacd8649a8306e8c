"""Several classifiers on one backbone, after Wei et al. (2020)."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustkernels._utils.modules import in_mode
from robustkernels.models.layers import conv_norm, pooled_linear
from robustkernels.models.trunk import cut_trunk
from robustkernels.ops.branch_average import branch_average


class MultiExit(nn.Module):
    """A CNN with an exit after each layer named in ``taps``, from shallow to deep.

    ``model(x)`` is the branch average ``[B, C]``, and ``model.branches(x)`` the logits of every
    exit ``[B, N, C]``. The backbone's layers up to the last tap are shared with it; the rest, its
    own classifier included, are left out.

    Args:
        backbone: any CNN that ``torch.fx`` can trace down to the taps.
        taps: names from ``backbone.named_modules()``.
        num_classes: the number of logits of each exit.
        example: a batch that the backbone accepts, to find the shape of each tap.
        fusion: pass the taps through a top-down feature pyramid, and compress each level to the
            deepest one's size. Without fusion, an exit pools its tap and applies a linear layer.
        pyramid_width: the channels of the pyramid.
        exit_width: the channels of each compressed level.
    """

    def __init__(
        self,
        backbone: nn.Module,
        taps: Sequence[str],
        num_classes: int,
        example: Tensor,
        *,
        fusion: bool = True,
        pyramid_width: int = 64,
        exit_width: int = 128,
    ) -> None:
        super().__init__()
        if isinstance(taps, str) or not taps:
            raise ValueError(f"MultiExit: taps must be a list of layer names, got {taps!r}")
        if num_classes < 2:
            raise ValueError(f"MultiExit: num_classes must be at least 2, got {num_classes}")
        if example.ndim != 4:
            raise ValueError(f"MultiExit: example must be [B, C, H, W], got {list(example.shape)}")
        self.arguments = dict(
            backbone=(type(backbone), getattr(backbone, "arguments", None)),
            taps=list(taps),
            num_classes=num_classes,
            image_shape=list(example.shape[1:]),
            fusion=fusion,
            pyramid_width=pyramid_width,
            exit_width=exit_width,
        )
        self.image_shape = tuple(example.shape[1:])
        self.trunk = cut_trunk(backbone, taps)
        try:
            with in_mode(self.trunk, training=False), torch.no_grad():
                maps = self.trunk(example)
        except (RuntimeError, TypeError) as error:
            raise ValueError(
                "MultiExit: the backbone must accept the example, and each tap must give one "
                f"tensor: {error}"
            ) from error
        for tap, output in zip(taps, maps, strict=True):
            if output.ndim != 4:
                raise ValueError(
                    f"MultiExit: tap {tap!r} must give [B, C, H, W], got {list(output.shape)}"
                )

        channels = [output.shape[1] for output in maps]
        self.pyramid = _Pyramid(channels, pyramid_width) if fusion else nn.Identity()
        self.exits = nn.ModuleList()
        for output in maps:
            if fusion:
                halvings = round(math.log2(output.shape[2] / maps[-1].shape[2]))
                layers = _compress(pyramid_width, exit_width, halvings)
                layers += pooled_linear(exit_width, num_classes)
            else:
                layers = pooled_linear(output.shape[1], num_classes)
            self.exits.append(nn.Sequential(*layers))
        for added in (self.pyramid, self.exits):
            added.to(maps[-1].device, maps[-1].dtype)
        self.train(backbone.training)

    def branches(self, x: Tensor) -> Tensor:
        """The logits of every exit, ``[B, N, C]``.

        Args:
            x: a batch of images.
        """
        maps = self.pyramid(self.trunk(x))
        return torch.stack([head(maps[n]) for n, head in enumerate(self.exits)], dim=1)

    def forward(self, x: Tensor) -> Tensor:
        return branch_average(self.branches(x))


class _Pyramid(nn.Module):
    """Brings each map to one width, and adds the deeper level to it, upsampled."""

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(nn.Conv2d(count, width, 1) for count in channels)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        levels = [lateral(maps[n]) for n, lateral in enumerate(self.laterals)]
        for n in reversed(range(len(levels) - 1)):
            levels[n] = levels[n] + F.interpolate(levels[n + 1], size=levels[n].shape[2:])
        return levels


def _compress(in_channels: int, out_channels: int, halvings: int) -> list[nn.Module]:
    """Strided convolutions. Only the last one widens, where the map is smallest."""
    layers: list[nn.Module] = []
    for _ in range(halvings - 1):
        layers += [*conv_norm(in_channels, in_channels, stride=2), nn.ReLU()]
    last_stride = 2 if halvings > 0 else 1
    return [*layers, *conv_norm(in_channels, out_channels, last_stride), nn.ReLU()]
