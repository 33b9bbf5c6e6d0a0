"""A readers-writer lock over sets of variables.

Each call queues with the variables that it uses, and waits for the earlier calls that conflict with
it. So readers run side by side, calls on different models never meet, and no writer starves. A call
only ever waits for earlier ones, which rules out deadlock.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from rabbet_kernels.common.forks import at_fork

# Stands for a variable that a fork writes and all writers read: no child gets half of a step.
_FORK = 0

A = TypeVar("A")
T = TypeVar("T")
_Ticket = type(threading.RLock())  # `RLock` itself is a function in Python.


class Claim(NamedTuple):
    """Variables by their ids, so that the queue keeps none alive."""

    used: frozenset[int]
    written: frozenset[int]

    @staticmethod
    def on(used: Iterable[object], written: Iterable[object] = ()) -> Claim:
        """`used` includes `written`."""
        ids, written_ids = frozenset(map(id, used)), frozenset(map(id, written))
        return Claim(ids | {_FORK} if written_ids else ids, written_ids)

    def conflicts_with(self, other: Claim) -> bool:
        return not (self.written.isdisjoint(other.used) and other.written.isdisjoint(self.used))


# In order of arrival, by a lock that each call holds until it ends: its claim, and what it keeps.
_queue: dict[threading.RLock, tuple[Claim, list[object]]] = {}


def _is_own(ticket: threading.RLock) -> bool:
    return ticket._is_owned()  # type: ignore[attr-defined]


def _wait_for_earlier(claim: Claim) -> None:
    for earlier, (other, _) in _queue.copy().items():
        if _is_own(earlier):
            return  # It is this claim, or one around it whose place it shares.
        if claim.conflicts_with(other):
            with earlier:
                pass


def claiming(claim: Claim, job: Callable[[A], T]) -> Callable[[A], T]:
    """`job`, which now waits until no earlier call conflicts with `claim`.

    This is no context manager, since Ctrl-C can skip the `__exit__` of one written in Python.
    """

    def run(argument: A) -> T:
        with (ticket := _Ticket()):
            try:
                _queue[ticket] = claim, []
                if len(_queue) > 1:
                    _wait_for_earlier(claim)
                return job(argument)
            finally:
                _queue.pop(ticket, None)

    return run


def keep_for_other_calls(variable: object, memory: object) -> None:
    """Keep a variable's old memory until the calls that may have its address have ended."""
    for ticket, (claim, kept) in _queue.copy().items():
        if id(variable) in claim.used and not _is_own(ticket):
            kept.append(memory)


_fork_tickets: list[threading.RLock] = []


def _before_fork() -> None:
    ticket, claim = _Ticket(), Claim(frozenset([_FORK]), frozenset([_FORK]))
    ticket.acquire()
    try:
        _queue[ticket] = claim, []
        _wait_for_earlier(claim)
    finally:
        _fork_tickets.append(ticket)


def _after_fork() -> None:
    ticket = _fork_tickets.pop()
    _queue.pop(ticket, None)
    ticket.release()


at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
at_fork(after_in_child=_queue.clear)
