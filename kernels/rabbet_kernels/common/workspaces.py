"""The temporary memory of calls: one workspace for each call that is running."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Memory = TypeVar("Memory")


class Demand:
    """What one program needs. It owns the idle workspaces that were sized for it, so those are
    freed with the program. No finalizer is involved: Python would lose a Ctrl-C in one."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.idle: set[Workspace[Any]] = set()


@dataclass(eq=False)
class Workspace(Generic[Memory]):
    nbytes: int
    memory: Memory
    owner: weakref.ref[Demand]


class WorkspacePool(Generic[Memory]):
    """Shared by all programs of a device. It takes no lock, so a fork cannot leave one held."""

    def __init__(self, allocate: Callable[[int], Memory]) -> None:
        self._allocate = allocate
        self._serials = itertools.count()
        self._idle: list[tuple[int, int, weakref.ref[Workspace[Memory]]]] = []

    def take(self, demand: Demand) -> Workspace[Memory]:
        """The smallest idle workspace that fits. Failing that, a new one replaces the largest."""
        workspace = self._take_idle(demand.nbytes)
        if workspace is None or workspace.nbytes < demand.nbytes:
            del workspace  # Frees it first.
            workspace = Workspace(demand.nbytes, self._allocate(demand.nbytes), weakref.ref(demand))
        return workspace

    def give_back(self, workspace: Workspace[Memory]) -> None:
        if owner := workspace.owner():
            owner.idle.add(workspace)
            self._idle.append((workspace.nbytes, next(self._serials), weakref.ref(workspace)))

    def free_idle(self) -> None:
        while self._take_idle(0):
            pass

    def _take_idle(self, nbytes: int) -> Workspace[Memory] | None:
        while entries := sorted(self._idle):
            for entry in entries:
                if entry[0] >= nbytes:
                    break
            try:
                self._idle.remove(entry)
            except ValueError:  # Another thread was first.
                continue
            if (workspace := entry[2]()) and (owner := workspace.owner()):
                owner.idle.remove(workspace)
                return workspace
        return None
