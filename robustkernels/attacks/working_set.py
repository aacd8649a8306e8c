"""The samples that an attack is still working on."""

from typing import Any

import torch
from torch import Tensor

# Dropping rows copies all the state and gives the model a new batch size to tune for, so it waits
# until this share of them has finished.
_WORTH_DROPPING = 1 / 16


class WorkingSet:
    """Per-sample tensors, as attributes, from which finished samples are dropped together.

    `index` gives each row's place in the first batch. A finished row can stay for a while, as
    padding, with `running` false. What it then holds is never used.
    """

    def __init__(self, poll_interval: int, may_shrink: bool, **state: Tensor | None) -> None:
        first = next(tensor for tensor in state.values() if tensor is not None)
        self._poll_interval, self._may_shrink, self._calls = poll_interval, may_shrink, 0
        self.index = torch.arange(len(first), device=first.device)
        self.running = torch.ones_like(self.index, dtype=torch.bool)
        vars(self).update(state)

    def __len__(self) -> int:
        return len(self.index)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the working set holds no {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value

    def finish(self, finished: Tensor, *copies: tuple[Tensor, Tensor]) -> None:
        """Ends these samples. Each `(result, rows)` gets their rows, at their place in `result`."""
        fresh = finished & self.running
        self.running = self.running ^ fresh
        if self._poll_interval == 1:
            chosen = fresh.nonzero()[:, 0]
            for result, rows in copies if len(chosen) else ():
                result.index_copy_(0, self.index[chosen], rows.index_select(0, chosen))
            return
        for result, rows in copies:
            chosen = fresh.view(-1, *[1] * (rows.dim() - 1))
            result.index_copy_(0, self.index, torch.where(chosen, rows, result[self.index]))

    def shrink(self, *, now: bool = False) -> bool:
        """Drops finished rows, and says whether any sample may still be running.

        It waits for the device once in `poll_interval` calls, or `now`.
        """
        self._calls += 1
        if not now and self._calls % self._poll_interval:
            return True
        kept = self.running.nonzero()[:, 0]
        if self._may_shrink and len(kept) <= len(self) * (1 - _WORTH_DROPPING):
            for name, value in vars(self).items():
                if isinstance(value, Tensor):
                    vars(self)[name] = value.index_select(0, kept)
        return len(kept) > 0
