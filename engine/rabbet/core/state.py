"""Mutable state. A cell holds a tensor; a frame holds back writes to cells."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from rabbet.core.context import context
from rabbet.core.dtypes import INEXACT
from rabbet.core.primitive import Alias, identity, same_spec
from rabbet.core.tensors import Tensor
from rabbet_kernels.common.device import Device, Storage, device_lock

# Has the value of its first input, a variable's new one, and passes its gradient to the second, the
# old one. So a variable's gradient adds up over all its reads, and no assignment is differentiated.
_assigned = Alias("assigned", same_spec, [None, lambda grad, out, new, old: grad])


class Cell:
    """The storage of a variable.

    Tensors are immutable, yet a compiled step overwrites a variable in place, and a CUDA graph
    needs it at a fixed address. So the value lives in a tensor, in a buffer that only programs
    see, or in both, and is copied across when the other is asked for.
    """

    # Changes just before that happens to any cell. While it stands still, a compiled step need not
    # look at its cells again.
    epoch = 0

    def __init__(self, tensor: Tensor) -> None:
        self.spec = tensor.spec
        self._tensor: Tensor | None = Tensor.holding(tensor.storage)
        self._buffer: tuple[Device, Storage] | None = None
        self._is_buffer_stale = False

    def __reduce__(self) -> tuple[type[Cell], tuple[Tensor]]:
        return Cell, (self.read_stored(),)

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
        self.write_to(context.frame, identity(tensor))

    def read_stored(self) -> Tensor:
        with device_lock:
            if self._tensor is None:
                assert self._buffer is not None
                _, array = self._buffer
                Cell.epoch += 1
                if isinstance(array, np.ndarray):  # Its address does not matter, so give it away.
                    self._tensor, self._buffer = Tensor.holding(array), None
                else:
                    self._tensor = Tensor.holding(array.copy())
            return self._tensor

    def write_to(self, frame: Frame | None, tensor: Tensor) -> None:
        if frame is not None:
            frame.values[self] = frame.written[self] = tensor
            return
        with device_lock:
            Cell.epoch += 1
            self._tensor, self._is_buffer_stale = tensor, True

    def buffer(self, device: Device, writable: bool) -> Storage:
        """The array for a program to bind. The caller holds `device_lock`."""
        if self._buffer is None or self._buffer[0] is not device:
            value = self.read_stored().storage
            placed = device.place(value, copy=writable)
            if placed is value:
                return placed
            Cell.epoch += 1
            self._buffer, self._tensor, self._is_buffer_stale = (device, placed), None, False
        elif self._is_buffer_stale:
            device.overwrite(self._buffer[1], self.read_stored().storage)
        self._is_buffer_stale = False
        if writable and self._tensor is not None:
            Cell.epoch += 1
            self._tensor = None
        return self._buffer[1]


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
        for cell, tensor in self.written.items():
            cell.write_to(self.parent, tensor)


@contextlib.contextmanager
def transaction() -> Iterator[Frame]:
    """Hold back assignments until the block ends, and drop them if it raises."""
    frame = Frame()
    with context.using(frame=frame):
        yield frame
    try:
        frame.commit()
    except BaseException:  # Ctrl-C must not leave some of them out.
        frame.commit()
        raise
