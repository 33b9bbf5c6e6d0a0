"""Gathers what `predict` returns, batch after batch."""

import contextlib
import math
from typing import Any

import numpy as np
from keras.src import tree

from keras_rabbet.src.training.batches import as_arrays, concatenate
from rabbet import Tensor
from rabbet_kernels.common.program import Storage, copy_to_host
from rabbet_kernels.ir.dtypes import Array

_LARGE_BYTES = 1 << 20  # Of one output, over all batches.


class _Output:
    """The batches of a large output go straight to their place, so that none is held twice."""

    def __init__(self, expected_batches: int) -> None:
        self._expected_batches = expected_batches
        self._room: Array | None = None  # Its pages take no memory until they are written.
        self._rows = 0
        self._rest: list[Any] = []

    def add(self, batch: Any) -> None:
        is_array = isinstance(batch, Tensor | np.ndarray)
        if self._rest or not (is_array and self._place(getattr(batch, "storage", batch))):
            self._rest.append(as_arrays(batch))

    def _place(self, batch: Storage) -> bool:
        if self._room is None and batch.shape:
            shape = self._expected_batches * batch.shape[0], *batch.shape[1:]
            if math.prod(shape) * batch.dtype.itemsize >= _LARGE_BYTES:
                with contextlib.suppress(MemoryError, ValueError):  # A callback may stop sooner.
                    self._room = np.empty(shape, batch.dtype)
        if self._room is None or not batch.shape:
            return False
        place = self._room[self._rows : self._rows + batch.shape[0]]
        if (place.shape, place.dtype) != (batch.shape, batch.dtype):
            return False
        copy_to_host(place, batch)
        self._rows += len(place)
        return True

    def joined(self) -> Any:
        placed = [] if self._room is None else [self._room[: self._rows]]
        return concatenate([*placed, *self._rest]) if self._rest else placed[0]


class Outputs:
    def __init__(self, expected_batches: int) -> None:
        self._expected_batches = expected_batches
        self._nest: Any = None

    def add(self, batch: Any) -> None:
        """`batch` is a nest of tensors or arrays."""
        if self._nest is None:
            self._nest = tree.map_structure(lambda _: _Output(self._expected_batches), batch)
        if type(batch) is Tensor and type(self._nest) is _Output:
            self._nest.add(batch)  # Keras's walk of a nest takes as long as a small model.
        else:
            tree.map_structure(_Output.add, self._nest, batch)

    def joined(self) -> Any:
        if self._nest is None:
            raise ValueError("predict() needs at least one sample, but `x` holds none.")
        return tree.map_structure(_Output.joined, self._nest)
