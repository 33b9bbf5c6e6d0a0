"""Kernels that follow indices. `gather` and `scatter` clamp; only `check_index` raises."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rabbet_kernels.errors import BoundsError
from rabbet_kernels.ir.dtypes import Array
from rabbet_kernels.reference.arrays import total_type


def check_index(
    x: Array, *, size: int, lowest: int, complaint: tuple[str, str], error: type = BoundsError
) -> Array:
    """`x` as positions in `range(size)`. An error puts the bad value inside `complaint`."""
    exact = x.astype(np.float64)
    valid = (exact > lowest - 1) & (exact < size)
    if not valid.all():
        value = x[~valid].flat[0].item()
        shown = int(value) if float(value).is_integer() else value
        raise error(str(shown).join(complaint))
    positions = x.astype(np.int64)
    return np.where(positions < 0, positions + size, positions)


def _selection(table: Array, positions: Array, axis: int) -> Any:
    return (*[slice(None)] * axis, np.clip(positions, 0, table.shape[axis] - 1))


def gather(table: Array, positions: Array, *, axis: int) -> Array:
    return table[_selection(table, positions, axis)]


def scatter(table: Array, positions: Array, updates: Array, *, axis: int, add: bool) -> Array:
    dtype = table.dtype
    if add and total_type(table, positions.size) != dtype:
        dtype = total_type(table, np.unique(positions, return_counts=True)[1].max())
    result = np.array(table, dtype, order="C")
    if add:
        np.add.at(result, _selection(table, positions, axis), updates.astype(dtype, copy=False))
    else:
        # NumPy promises that the last update wins only when it walks them in order.
        result[_selection(table, positions.ravel(), axis)] = np.ascontiguousarray(updates).reshape(
            (*table.shape[:axis], positions.size, *table.shape[axis + 1 :])
        )
    return result


MOVEMENT: dict[str, Callable[..., Any]] = {"gather": gather}
KERNELS: dict[str, Callable[..., Any]] = {"check_index": check_index, "scatter": scatter}
