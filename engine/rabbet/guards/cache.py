"""The traces of one function, kept by signature and by the values that each depends on."""

import itertools
import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from rabbet.guards.facts import Fact, Guards

MAX_TRACES = 256
MAX_GROWTH = 16  # The limit rises, up to this factor, with each dropped signature that comes back.
MAX_VARIANTS = 16  # Of one signature.
_PATIENCE = 10

T = TypeVar("T")


@dataclass(eq=False)
class _Variant(Generic[T]):
    guards: Guards
    value: T
    last_use: int


class TraceCache(Generic[T]):
    """Any thread may `find`, while one at a time does `add`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._entries: dict[Hashable, list[_Variant[T]]] = {}
        # What was found last, unless an `add` has come since.
        self._latest: tuple[Hashable, _Variant[T] | None] = None, None
        self._clock = itertools.count()
        self._dropped: dict[int, None] = {}  # The hashes of the latest signatures to go.
        self._extra_room = 0
        self._stale_in_a_row = 0

    def __len__(self) -> int:
        return sum(map(len, self._entries.values()))

    def find(self, signature: Hashable) -> T | None:
        known, latest = self._latest
        if latest and signature == known and latest.guards.broken() is None:
            return latest.value  # Comparing is faster than hashing.
        variants = self._entries.get(signature, [])
        for entry in variants:
            if entry.guards.broken() is None:
                entry.last_use, self._stale_in_a_row = next(self._clock), 0
                if entry is not variants[0]:
                    self._entries[signature] = [entry, *(x for x in variants if x is not entry)]
                self._latest = signature, entry
                return entry.value
        return None

    def add(self, signature: Hashable, guards: Guards, value: T) -> None:
        variants, self._latest = self._entries.get(signature, []), (None, None)
        if hash(signature) in self._dropped:
            del self._dropped[hash(signature)]
            self._extra_room = min(self._extra_room + 1, (MAX_GROWTH - 1) * MAX_TRACES)
        entry = _Variant(guards, value, next(self._clock))
        self._entries[signature] = [entry, *variants[: MAX_VARIANTS - 1]]
        while len(self) > MAX_TRACES + self._extra_room:
            self._drop_oldest()
        if variants and (cause := variants[0].guards.broken()):
            self._count_stale(cause)

    def _drop_oldest(self) -> None:
        signature, variants = min(self._entries.copy().items(), key=lambda x: x[1][-1].last_use)
        if len(variants) > 1:
            self._entries[signature] = variants[:-1]
            return
        del self._entries[signature]
        self._dropped[hash(signature)] = None
        if len(self._dropped) > MAX_GROWTH * MAX_TRACES:
            del self._dropped[next(iter(self._dropped))]

    def _count_stale(self, cause: Fact) -> None:
        self._stale_in_a_row += 1
        if self._stale_in_a_row == _PATIENCE:
            warnings.warn(
                f"{self._name} has been traced again on {_PATIENCE} calls in a row, which is slow, "
                f"because of a change to {cause}. Keep a value that changes often in a variable, "
                "and `assign` to it.",
                stacklevel=2,
            )
