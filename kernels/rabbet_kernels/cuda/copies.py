"""Copies between the host and the GPU through pinned memory, beside the kernels that are queued."""

import collections
import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rabbet_kernels.common.host_copies import HostCopier
from rabbet_kernels.cuda.driver import Allocation, Driver, Event
from rabbet_kernels.ir.dtypes import Array

# Under this, a second stream costs more than it saves.
LARGE_BYTES = 1 << 20
PIECE_BYTES = 1 << 26  # A download needs no more pinned memory than this.


@dataclass
class _Slot:
    pinned: Array
    landing: Allocation | None  # Where a large upload waits on the GPU until its turn comes.
    emptied: Event


class Copier:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._slots: collections.deque[_Slot] = collections.deque()
        self._host = HostCopier(os.cpu_count() or 1)

    def _free_slot(self, nbytes: int) -> _Slot:
        """There are two, used in turn: the host fills one while the GPU works from the other."""
        driver = self._driver
        if len(self._slots) == 2:
            self._slots[0].emptied.synchronize()
            if len((slot := self._slots.popleft()).pinned) >= nbytes:
                return slot
        landing = driver.allocate(nbytes) if nbytes >= LARGE_BYTES else None
        # New memory may be old memory that queued kernels still use.
        return _Slot(driver.pinned(nbytes), landing, driver.mark())

    def upload(self, target: int, arrays: Sequence[tuple[int, Array]]) -> None:
        """Each array goes to its offset from `target`, after the work that is queued so far."""
        driver, nbytes = self._driver, max(offset + x.nbytes for offset, x in arrays)
        slot = self._free_slot(nbytes)
        for offset, x in arrays:
            self._host.copy(np.ndarray(x.shape, x.dtype, slot.pinned, offset), x)
        if slot.landing and nbytes >= LARGE_BYTES:
            with driver.beside("uploads", after=slot.emptied):
                driver.upload(slot.landing.address, slot.pinned[:nbytes])
                landed = driver.mark()
            driver.follow(landed)
            driver.copy(target, slot.landing.address, nbytes)
        else:
            driver.upload(target, slot.pinned[:nbytes])
        slot.emptied = driver.mark()
        self._slots.append(slot)

    def download(self, array: Array, source: int, ready: Event | None) -> None:
        """Fill a contiguous array. Given when it is `ready`, later kernels are not waited for."""
        driver = self._driver
        with driver.beside("downloads", after=ready) if ready else contextlib.nullcontext():
            if array.nbytes < LARGE_BYTES:
                driver.download(array, source)
                return
            flat = array.reshape(-1).view(np.uint8)
            pinned = driver.pinned(min(len(flat), PIECE_BYTES))  # From CuPy's pool.
            for start in range(0, len(flat), PIECE_BYTES):
                piece = flat[start : start + PIECE_BYTES]
                driver.download(pinned[: len(piece)], source + start)
                self._host.copy(piece, pinned[: len(piece)])
