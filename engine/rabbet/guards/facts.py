"""The Python values that a trace depends on, and checking them before each run."""

import collections
import operator
from collections.abc import Callable, Iterable
from types import CellType, MethodType
from typing import Any, NamedTuple

import numpy as np

from rabbet.core.context import context

MISSING: Any = object()
SCALARS = (bool, int, float, complex, str, bytes, range, np.generic)
CONTAINERS = (list, dict, set, collections.deque, bytearray)
# Comparing more than this many bytes of arrays and lists would show in a step's time.
_LARGE = 1 << 20
_BYTES_PER_ITEM = 256  # An item of a list is as slow to compare as so many bytes of an array.


class Edits:
    """Counts the attributes set on objects that announce them, which need no look until then."""

    count = 0


def is_same(a: Any, b: Any) -> bool:
    """Whether no code could tell the two apart, other than by changing one."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple):
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(is_same, a, b)))
    if isinstance(a, float | complex):
        return repr(a) == repr(b)  # Tells 0.0 from -0.0, and finds NaN like itself.
    return isinstance(a, (*SCALARS, MethodType, frozenset)) and bool(a == b)


def cell_contents(cell: CellType, name: str, default: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return default


def contents(container: Any, *_: Any) -> Any:
    """A snapshot of a container or an array, one level deep."""
    if isinstance(container, np.ndarray):
        return container.shape, container.dtype, container.tobytes()
    if isinstance(container, dict):
        return (*container, *container.values())
    if isinstance(container, set):
        return frozenset(container)
    return bytes(container) if isinstance(container, bytearray) else tuple(container)


class Fact(NamedTuple):
    """`read(owner, key, MISSING)` gave `value`."""

    read: Callable[[Any, Any, Any], Any]
    owner: Any
    key: Any
    value: Any
    subject: str  # Whose key it is, in words.

    def now(self) -> Any:
        return self.read(self.owner, self.key, MISSING)

    @property
    def cost(self) -> int:
        if self.read is not contents:
            return 0
        return getattr(self.owner, "nbytes", None) or len(self.value) * _BYTES_PER_ITEM

    def __str__(self) -> str:
        return (
            f"the contents of `{self.key}`"
            if self.read is contents
            else (f"`{self.key}` of {self.subject}")
        )


# Python takes a plain tuple apart much faster than a named one.
_Check = tuple[Callable[[Any, Any, Any], Any], Any, Any, Any, Fact]


def _check_of(fact: Fact) -> _Check:
    return fact.read, fact.owner, fact.key, fact.value, fact


class Guards:
    def __init__(self, polled: Iterable[Fact], announced: list[Fact]) -> None:
        self._announced, self._edits_seen = [*map(_check_of, announced)], -1
        self._polled: list[_Check] = []
        self._large: list[_Check] = []
        self._loop_seen: object = None
        total = 0
        for fact in sorted(polled, key=operator.attrgetter("cost")):
            total += fact.cost
            (self._large if total > _LARGE else self._polled).append(_check_of(fact))

    def broken(self) -> Fact | None:
        """A fact that no longer holds."""
        checks, edits, loop = self._polled, Edits.count, None
        if edits != self._edits_seen:
            checks = checks + self._announced
        if self._large and ((loop := context.quiet_loop) is None or loop is not self._loop_seen):
            checks = checks + self._large
        for read, owner, key, value, fact in checks:
            now = read(owner, key, MISSING)
            if now is not value and not is_same(now, value):
                return fact
        self._edits_seen, self._loop_seen = edits, loop
        return None
