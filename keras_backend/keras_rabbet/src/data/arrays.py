"""The batches of Keras's adapter for arrays, with large shuffled ones gathered more quickly.

Keras indexes the array, so one thread fills fresh memory. For images that takes longer than a
GPU's whole step.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from keras.src.trainers.data_adapters import array_slicing
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

from rabbet_kernels.common import host_copies
from rabbet_kernels.cpu.machine import thread_count
from rabbet_kernels.cpu.recycling import Recycler
from rabbet_kernels.ir.dtypes import NAMES


def _is_dense(x: Any) -> bool:
    is_plain = type(x) in (np.ndarray, np.memmap) and x.dtype in NAMES
    return is_plain and x.flags.c_contiguous and x.flags.aligned


class _Slicer:
    def __init__(self) -> None:
        self._memory = Recycler()

    @functools.cached_property
    def _copier(self) -> host_copies.HostCopier:
        return host_copies.HostCopier(thread_count())

    def __call__(self, sliceable: array_slicing.Sliceable, indices: Any) -> Any:
        x = sliceable.array
        if type(indices) is np.ndarray and type(sliceable) is array_slicing.NumpySliceable:
            nbytes = x.nbytes // len(x) * len(indices)
            if nbytes >= host_copies.PART_BYTES and _is_dense(x):
                batch = self._memory.allocate(nbytes)[0].view(x.dtype).reshape(-1, *x.shape[1:])
                self._copier.gather(batch, np.asarray(x), indices)
                return batch
        return sliceable.convert_to_numpy(sliceable[indices])


def _array_batches(adapter: ArrayDataAdapter) -> Iterator[Any]:
    """A generator, because Keras asks for the next epoch's iterator as each ends, and converting
    all the arrays should wait until a batch is wanted."""
    inputs = array_slicing.convert_to_sliceable(adapter._inputs, target_backend="numpy")
    yield from adapter._get_iterator(_Slicer(), inputs)


def batches_of(adapter: Any) -> Iterator[Any]:
    """One pass over any of Keras's adapters."""
    if type(adapter) is ArrayDataAdapter:
        return _array_batches(adapter)
    batches: Iterator[Any] = adapter.get_numpy_iterator()
    return batches
