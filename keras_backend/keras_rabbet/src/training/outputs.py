"""Gathers what `predict` returns, batch after batch."""

import contextlib
from typing import Any

import numpy as np

from keras_rabbet.src.training.batches import concatenate
from rabbet_kernels.ir.dtypes import Array

_LARGE_BYTES = 1 << 16


class Outputs:
    """Large arrays go straight to their place in the result, so that none is held twice."""

    def __init__(self, expected_batches: int) -> None:
        self._expected_batches = expected_batches
        self._room: Array | None = None  # Its pages take no memory until they are written.
        self._rows = 0
        self._rest: list[Any] = []

    def add(self, batch: Any) -> None:
        is_next = not self._rest and isinstance(batch, np.ndarray)
        if is_next and self._room is None and batch.nbytes >= _LARGE_BYTES:
            shape = self._expected_batches * len(batch), *batch.shape[1:]
            with contextlib.suppress(MemoryError, ValueError):  # A callback may stop much sooner.
                self._room = np.empty(shape, batch.dtype)
        if is_next and self._room is not None and batch.ndim:
            place = self._room[self._rows : self._rows + len(batch)]
            if (place.shape, place.dtype) == (batch.shape, batch.dtype):
                place[...] = batch
                self._rows += len(batch)
                return
        self._rest.append(batch)

    def joined(self) -> Any:
        placed = [self._room[: self._rows]] if self._room is not None and self._rows else []
        if not (placed or self._rest):
            raise ValueError("predict() needs at least one sample, but `x` holds none.")
        return concatenate([*placed, *self._rest]) if self._rest else placed[0]
