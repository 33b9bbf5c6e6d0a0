"""Large copies on the host, by several threads: one core is much slower than a GPU's bus."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from rabbet_kernels.ir.dtypes import Array

PART_BYTES = 1 << 20  # With less to do, a thread costs more than it saves.
_MAX_THREADS = 8


class HostCopier:
    """Its threads start when they are first needed, and end with it."""

    def __init__(self, cores: int) -> None:
        self._threads = min(cores, _MAX_THREADS)
        self._pool = ThreadPoolExecutor(self._threads, "rabbet-copy")

    def copy(self, target: Array, source: Array) -> None:
        parts = self._parts(target)
        axis = next((i for i, size in enumerate(target.shape) if size >= parts), 0)
        self._in_parts(np.copyto, target, source, parts, axis)

    def gather(self, target: Array, source: Array, rows: Array) -> None:
        """`source` is contiguous, or NumPy would first copy it whole. `rows` are all in range."""

        def take(target: Array, rows: Array) -> None:
            source.take(rows, 0, target, "clip")  # To raise, NumPy would go through a buffer.

        self._in_parts(take, target, rows, self._parts(target), 0)

    def _parts(self, target: Array) -> int:
        return min(self._threads, target.nbytes // PART_BYTES)

    def _in_parts(
        self, fill: Callable[[Array, Array], None], target: Array, x: Array, parts: int, axis: int
    ) -> None:
        if parts < 2:
            return fill(target, x)
        own, *rest = zip(np.array_split(target, parts, axis), np.array_split(x, parts, axis))
        try:
            others = [self._pool.submit(fill, *pair) for pair in rest]
        except RuntimeError:  # Python starts no thread once it has begun to exit.
            return fill(target, x)
        fill(*own)
        for other in others:
            other.result()
