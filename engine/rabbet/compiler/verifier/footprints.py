"""Which bytes a view touches."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from rabbet_kernels.ir.dtypes import ITEMSIZE, Array
from rabbet_kernels.ir.memory import Buffer, Cursor, View


class Footprint(NamedTuple):
    """Elements of `width` bytes in a buffer. Offset and strides count bytes."""

    buffer: Buffer
    offset: int
    axes: tuple[tuple[int, int], ...]  # The size and the stride of each.
    width: int

    @staticmethod
    def of(view: View) -> Footprint:
        width = ITEMSIZE[view.dtype]
        axes = tuple((n, s * width) for n, s in zip(view.shape, view.strides) if s and n > 1)
        return Footprint(view.buffer, view.offset * width, axes, width)

    def in_all_iterations(self) -> Footprint:
        """For a cursor, all that it passes over in its sequence. Any other stays as it is."""
        if not isinstance(cursor := self.buffer, Cursor):
            return self
        first = Footprint.of(cursor.sequence)
        axes = ((cursor.sequence.shape[0], cursor.bytes_per_iteration), *self.axes)
        return Footprint(
            first.buffer, first.offset + self.offset, axes, self.width
        ).in_all_iterations()

    @property
    def span(self) -> tuple[int, int]:
        """The first byte, and the one after the last."""
        start = end = self.offset
        for size, stride in self.axes:
            if stride < 0:
                start += (size - 1) * stride
            else:
                end += (size - 1) * stride
        return start, end + self.width

    @property
    def fills_buffer(self) -> bool:
        covered = self.width
        for stride, size in sorted((abs(stride), size) for size, stride in self.axes if size > 1):
            if stride != covered:
                return False
            covered *= size
        return covered == self.buffer.nbytes

    def within(self, flags: Array, unit: int) -> Array:
        """The footprint's part of `flags`, which has one for every `unit` bytes of the buffer."""
        shape = [*(size for size, _ in self.axes), self.width // unit]
        strides = [*(stride // unit for _, stride in self.axes), 1]
        return np.ndarray(shape, bool, flags, self.offset // unit, strides)


def covers(written: frozenset[Footprint], wanted: Footprint) -> bool:
    """Whether some footprints of a buffer hold all of another one."""
    unit = math.gcd(wanted.width, *(footprint.width for footprint in written))
    flags = np.zeros(wanted.buffer.nbytes // unit, bool)
    for footprint in written:
        footprint.within(flags, unit)[...] = True
    return bool(flags.all() or wanted.within(flags, unit).all())


def root_of(buffer: Buffer) -> Buffer:
    """The buffer that holds `buffer` in the end, through placements and cursors."""
    root = buffer.resolve()[0]
    return root_of(root.sequence.buffer) if isinstance(root, Cursor) else root
