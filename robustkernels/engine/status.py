"""Whether the last attack used the fast copy."""

from contextvars import ContextVar
from typing import NamedTuple


class FastCopyStatus(NamedTuple):
    used: bool
    detail: str  # What was rewritten, or else why there was no copy.

    def __str__(self) -> str:
        return f"{'used' if self.used else 'not used'}: {self.detail}"


latest: ContextVar[FastCopyStatus | None] = ContextVar("fast_copy_status", default=None)


def fast_copy_status() -> FastCopyStatus:
    """Whether this thread's last attack or evaluation used the fast copy, and if not, why."""
    return latest.get() or FastCopyStatus(False, "no attack has searched in this thread yet")
