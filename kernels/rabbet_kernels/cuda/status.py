"""How a bad index gets from the GPU to Python, without a trap that would poison the context.

The check sets `failed` in device memory. From then on every kernel returns at once, also those of
steps queued behind it, so no state is written. It also writes which check failed, and on what, to
pinned host memory. So a step that goes well costs no copy to find that out.
"""

import threading
from typing import Any

import numpy as np

from rabbet_kernels import reference
from rabbet_kernels.cuda.driver import Driver
from rabbet_kernels.errors import BoundsError
from rabbet_kernels.ir.dtypes import ITEMSIZE, NUMPY
from rabbet_kernels.ir.plan import Call

_NONE_BAD = (1 << 64) - 1


class Status:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._checks: dict[tuple[Any, ...], int] = {}
        self._report = driver.pinned(16).view(np.uint64)  # As `Report` in prelude.cu.
        self._clean = np.array([0, _NONE_BAD, self._report.ctypes.data], np.uint64)  # As `Status`.
        self._memory = driver.allocate(self._clean.nbytes)
        self.address = self._memory.address
        self._clear()
        self._unchecked_by: int | None = None  # The thread whose checks nobody has waited for.
        self._held: dict[int, BoundsError] = {}

    def _clear(self) -> None:
        self._report[:] = 0
        self._driver.upload(self.address, self._clean)

    def register(self, check: Call) -> int:
        """The number, from 1 up, by which a kernel reports this check."""
        key = (check.op, check.reads[0].dtype, *check.params.items())
        return self._checks.setdefault(key, len(self._checks) + 1)

    def leave_unchecked(self) -> None:
        self._unchecked_by = threading.get_ident()

    def take_over(self) -> None:
        """Settle another thread's checks first, and hold any error for it. Otherwise this thread's
        kernels would be skipped, and it would get an error that is not its own."""
        owner = self._unchecked_by
        if owner is not None and owner != threading.get_ident():
            self._unchecked_by = None
            self._driver.synchronize()
            try:
                self._raise_reported()
            except BoundsError as error:
                self._held[owner] = error

    def raise_if_failed(self) -> None:
        """Raise the error of any failed check that has run so far, as the CPU would word it."""
        if error := self._held.pop(threading.get_ident(), None):
            raise error
        self._raise_reported()

    def _raise_reported(self) -> None:
        if not self._report[0]:
            return
        self._driver.synchronize()
        op, dtype, *params = list(self._checks)[int(self._report[0]) - 1]
        value = np.frombuffer(self._report[1].tobytes()[: ITEMSIZE[dtype]], NUMPY[dtype])
        self._clear()
        reference.run(op, [value], dict(params), ["int64"])
        raise AssertionError(f"The GPU refused {value}, which the reference accepts.")

    def wait(self) -> None:
        self._driver.synchronize()
        self.raise_if_failed()
