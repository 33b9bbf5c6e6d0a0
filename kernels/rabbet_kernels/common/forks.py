"""Only the forking thread lives on in a child, so whatever the others held must be let go."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable


def at_fork(**handlers: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


def fork_safe_lock(*, delays_forks: bool = False) -> threading.RLock:
    """A lock that is free in a forked child. It lasts as long as the process."""
    lock = threading.RLock()
    at_fork(after_in_child=lambda: lock._at_fork_reinit())  # type: ignore[attr-defined]
    if delays_forks:
        at_fork(before=lock.acquire, after_in_parent=lock.release)
    return lock
