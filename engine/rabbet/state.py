"""Mutable state. A cell holds a tensor; a frame holds back writes to cells."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

from rabbet.context import context
from rabbet.primitive import identity
from rabbet.tensors import Tensor
from rabbet_kernels.device import Device
from rabbet_kernels.dtypes import Array

# Held while a device compiles or runs: programs share an arena and write cells in place.
device_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=device_lock.acquire,
        after_in_parent=device_lock.release,
        after_in_child=device_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )


class Cell:
    """The storage of a variable.

    A compiled step overwrites the stored array, yet tensors are immutable. So the array is only
    written in place while no tensor outside the cell holds it, and is copied first otherwise.
    """

    # Changes whenever any cell's array is replaced or handed out. While it stands still,
    # a compiled step need not look at its cells again.
    epoch = 0

    def __init__(self, tensor: Tensor) -> None:
        self.spec = tensor.spec
        self._stored = Tensor.holding(tensor.array)
        self._is_exclusive = False

    def read(self) -> Tensor:
        frame = context.frame
        return self.read_stored() if frame is None else frame.read(self)

    def write(self, tensor: Tensor) -> None:
        # Tapes tell tensors apart by identity, so two cells must never hold the same one.
        self.write_to(context.frame, identity(tensor))

    def read_stored(self) -> Tensor:
        with device_lock:
            if self._is_exclusive:
                self._is_exclusive = False
                Cell.epoch += 1
            return self._stored

    def write_to(self, frame: Frame | None, tensor: Tensor) -> None:
        if frame is not None:
            frame.values[self] = frame.written[self] = tensor
            return
        with device_lock:
            self._stored, self._is_exclusive = tensor, False
            Cell.epoch += 1

    def buffer(self, device: Device, writable: bool) -> Array:
        """The array for a program to bind. The caller holds `device_lock`."""
        array = self._stored.array
        placed = device.place(array, copy=writable and not self._is_exclusive)
        if placed is not array:
            self._stored, self._is_exclusive = Tensor.holding(placed), True
            Cell.epoch += 1
        return placed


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


@contextlib.contextmanager
def transaction() -> Iterator[Frame]:
    """Hold back assignments until the block ends, and drop them if it raises."""
    frame = Frame()
    with context.using(frame=frame):
        yield frame
    for cell, tensor in frame.written.items():
        cell.write_to(frame.parent, tensor)
