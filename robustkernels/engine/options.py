"""How an attack runs the model."""

from dataclasses import dataclass

import torch

from robustkernels._utils.checks import check_choice, check_counts


@dataclass(frozen=True)
class EngineOptions:
    """How an attack runs the model.

    Args:
        eval_mode: False leaves each module in its own mode. Its statistics are still restored.
        fast: False always runs the model itself, never the fast copy.
        precision: ``torch.bfloat16`` or ``torch.float16`` runs the search under autocast.
        replay: runs each pass as a CUDA graph.
        poll_interval: steps between looks at which samples have finished, each of which makes the
            host wait for the device. By default 1 on a CPU and 8 elsewhere.
        draws: for a random model, how many passes to average each gradient and loss over.
    """

    eval_mode: bool = True
    fast: bool = True
    precision: torch.dtype | None = None
    replay: bool = False
    poll_interval: int | None = None
    draws: int | None = None

    def __post_init__(self) -> None:
        half_types = (None, torch.bfloat16, torch.float16)
        check_choice("EngineOptions", "precision", self.precision, half_types)
        counts = {"poll_interval": self.poll_interval, "draws": self.draws}
        check_counts("EngineOptions", 1, **{k: n for k, n in counts.items() if n is not None})
