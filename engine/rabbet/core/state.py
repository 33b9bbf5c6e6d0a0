"""Mutable state. A cell holds a tensor; a frame holds back writes to cells; a snapshot keeps what
one thread reads consistent while others write."""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rabbet.core.context import PendingWrites, context
from rabbet.core.dtypes import INEXACT
from rabbet.core.locks import Claim, claiming, keep_for_other_calls
from rabbet.core.primitive import Alias, identity, same_spec
from rabbet.core.tensors import Tensor
from rabbet_kernels.common.device import Device
from rabbet_kernels.common.forks import at_fork
from rabbet_kernels.common.program import Storage

# Has the value of its first input, a variable's new one, and passes its gradient to the second, the
# old one. So a variable's gradient adds up over all its reads, and no assignment is differentiated.
_assigned = Alias("assigned", same_spec, [None, lambda grad, out, new, old: grad])


_serials = itertools.count()
# For each thread that is inside `snapshot`, the values that it has read or been handed.
_snapshots: dict[int, dict[Cell, Tensor]] = {}
at_fork(after_in_child=_snapshots.clear)


class Stored(NamedTuple):
    """Where a variable's value is: in a tensor, in a buffer that only programs see, or in both.

    While its serial stands, a program that has bound the variable may go on using that address.
    """

    serial: int
    tensor: Tensor | None
    device: Device | None = None
    buffer: Storage | None = None
    is_buffer_stale: bool = False

    @property
    def array(self) -> Storage:
        if self.buffer is not None:
            return self.buffer
        assert self.tensor is not None
        return self.tensor.storage

    @property
    def has_fixed_address(self) -> bool:
        """A CUDA graph needs its variables to stay where they are. On the host they may move."""
        return self.buffer is not None and not isinstance(self.buffer, np.ndarray)


class Cell:
    """The storage of a variable.

    Tensors are immutable, yet a compiled step overwrites a variable in place. So it writes to a
    buffer of the cell's own, and the value moves between that and a tensor on demand. Each move
    replaces `stored` as a whole, so threads that only read need no lock against each other.
    """

    # While no cell at all has moved or been written, a call need not compare hundreds of serials.
    latest_change = -1

    def __init__(self, tensor: Tensor) -> None:
        self.spec = tensor.spec
        self.stored = Stored(next(_serials), tensor.computed().twin())
        self.version = 0  # Counts the writes.
        self.derived: dict[Hashable, weakref.ref[Any]] = {}  # Such as packed copies, by recipe.
        self.is_bound = False
        self._reading = Claim.on([self])

    def __reduce__(self) -> tuple[type[Cell], tuple[Tensor]]:
        return Cell, (self.read_stored(),)

    def note_bound(self) -> None:
        """A program uses the cell, so its values are computed before they are stored from now on.
        That may load a kernel, and a fork could deadlock with a load made under a claim."""
        self.is_bound = True
        _ = self.stored.array

    def read(self) -> Tensor:
        frame = context.frame
        return self.read_stored() if frame is None else frame.read(self)

    def assign(self, tensor: Tensor) -> None:
        """A user's write, through which no gradient flows."""
        if (context.tapes or context.is_replayed) and tensor.dtype in INEXACT:
            tensor = _assigned(tensor, self.read())
        self.write(tensor)

    def write(self, tensor: Tensor) -> None:
        # Tapes tell tensors apart by identity, so two cells must never hold the same one.
        _write_to(context.frame, {self: identity(tensor.computed())})

    def read_stored(self) -> Tensor:
        """The value outside any frame."""
        seen = _snapshots.get(threading.get_ident(), {})
        return seen[self] if self in seen else claiming(self._reading, self._read_into)(seen)

    def _read_into(self, seen: dict[Cell, Tensor]) -> Tensor:
        return seen[self] if self in seen else seen.setdefault(self, self._as_tensor())

    def _move(
        self,
        tensor: Tensor | None,
        device: Device | None = None,
        buffer: Storage | None = None,
        is_buffer_stale: bool = False,
    ) -> Stored:
        stored = Stored(next(_serials), tensor, device, buffer, is_buffer_stale)
        # All at once, since neither another thread nor Ctrl-C may come between.
        old, self.stored, Cell.latest_change = self.stored, stored, stored.serial
        keep_for_other_calls(self, old)
        return stored

    def _as_tensor(self) -> Tensor:
        stored = self.stored
        if stored.tensor is not None:
            return stored.tensor
        if stored.has_fixed_address:
            self._move(tensor := Tensor.holding(stored.array.copy()), stored.device, stored.buffer)
        else:
            self._move(tensor := Tensor.holding(stored.array))
        return tensor

    def store(self, tensor: Tensor) -> None:
        """Replace the value, whatever frames, snapshots and other threads there are."""
        if (stored := self.stored).has_fixed_address:
            self._move(tensor, stored.device, stored.buffer, is_buffer_stale=True)
        else:
            self._move(tensor)

    def place(self, device: Device, writable: bool) -> Stored:
        """Put the value where a program can bind it. The caller holds a claim on the cell."""
        stored = self.stored
        if stored.device is not device:
            tensor = self._as_tensor()
            placed = device.place(tensor.storage, copy=writable)
            if placed is not tensor.storage:
                return self._move(None, device, placed)
            stored = self.stored
            return stored if stored.buffer is None else self._move(tensor)
        if stored.tensor is None or not (writable or stored.is_buffer_stale):
            return stored  # Storing it again could undo another reader's move.
        if stored.is_buffer_stale:
            device.overwrite(stored.array, stored.tensor.storage)
        return self._move(None if writable else stored.tensor, device, stored.array)


def begin_write(written: Collection[Cell]) -> None:
    """Call this before overwriting some cells, under a claim on them.

    Another thread that has read one of them is handed the old values of all, so that it sees none
    of this write. One that has not will see all of it.
    """
    Cell.latest_change = next(_serials)
    for cell in written:
        cell.version += 1
    for thread, seen in _snapshots.copy().items():
        if thread == threading.get_ident():
            for cell in written:
                seen.pop(cell, None)
        elif any(cell in seen for cell in written):
            for cell in written:
                cell._read_into(seen)


@contextlib.contextmanager
def snapshot() -> Iterator[None]:
    """Eager code in this block sees all of another thread's step, or none of it."""
    thread = threading.get_ident()
    if thread in _snapshots:
        yield
        return
    try:
        _snapshots[thread] = {}
        yield
    finally:
        _snapshots.pop(thread, None)


def has_snapshot() -> bool:
    return threading.get_ident() in _snapshots


def agrees_with_snapshot(cells: Collection[Cell]) -> bool:
    """Whether a program would read what eager code in this thread's snapshot does. The caller holds
    a claim on the cells, which count as read from now on."""
    seen = _snapshots[threading.get_ident()]
    return all(cell._read_into(seen) is cell.stored.tensor for cell in cells)


def _store_all(values: Mapping[Cell, Tensor]) -> None:
    begin_write(values)
    for cell, tensor in values.items():
        cell.store(tensor)


def _write_to(frame: PendingWrites | None, values: Mapping[Cell, Tensor]) -> None:
    if frame is not None:
        frame.values.update(values)
        frame.written.update(values)
    elif values:
        for cell, tensor in values.items():
            if tensor.deferred and cell.is_bound:
                _ = tensor.storage
        claiming(Claim.on(values, values), _store_all)(values)


class Frame:
    def __init__(self) -> None:
        self.parent = context.frame
        self.values: dict[Cell, Tensor] = {}
        self.written: dict[Cell, Tensor] = {}

    def read(self, cell: Cell) -> Tensor:
        if cell not in self.values:
            self.values[cell] = self.first_read(cell)
        return self.values[cell]

    def first_read(self, cell: Cell) -> Tensor:
        return cell.read_stored() if self.parent is None else self.parent.read(cell)

    def commit(self) -> None:
        _write_to(self.parent, self.written)


@contextlib.contextmanager
def transaction() -> Iterator[Frame]:
    """Hold back assignments until the block ends, and drop them if it raises."""
    frame = Frame()
    with snapshot(), context.using(frame=frame):
        yield frame
    try:
        frame.commit()
    except BaseException:  # Ctrl-C must not leave some of them out.
        frame.commit()
        raise
