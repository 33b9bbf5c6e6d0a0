"""The element types. Everywhere in Rabbet a dtype is its name, as in Keras."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
Shape: TypeAlias = tuple[int, ...]

SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = SIGNED + UNSIGNED
HALVES = ("float16", "bfloat16")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
# Stored narrow, computed in float32 and rounded after each primitive.
NARROW_FLOATS = HALVES + FLOAT8
FLOATS = ("float32", "float64", *NARROW_FLOATS)
COMPLEX = ("complex64", "complex128")
# The additions in a row that float32 takes without drifting by much more than 1e-5. A longer sum is
# split into parts, or gets a wider total.
LONG_SUM = 1024

NUMPY: dict[str, np.dtype[Any]] = {
    name: np.dtype(getattr(ml_dtypes, name, name))
    for name in ("bool", *INTEGERS, *FLOATS, *COMPLEX)
}
NAMES = {dtype: name for name, dtype in NUMPY.items()}
ITEMSIZE = {name: dtype.itemsize for name, dtype in NUMPY.items()}


def compute_dtype(dtype: str) -> str:
    """The dtype in which arithmetic on `dtype` is carried out."""
    return "float32" if dtype in NARROW_FLOATS else dtype


def sum_dtype(dtype: str, terms: int) -> str:
    """The dtype of a total to which so many `terms` are added, one after another."""
    wider = {"float32": "float64", "complex64": "complex128"} if terms > LONG_SUM else {}
    return wider.get(compute_dtype(dtype), compute_dtype(dtype))


def reduction_identity(reducer: str, dtype: str) -> float:
    """The value that leaves `reducer` (add, multiply, maximum or minimum) unchanged."""
    if reducer in ("add", "multiply"):
        return int(reducer == "multiply")
    lowest: float = -np.inf
    highest: float = np.inf
    if dtype == "bool":
        lowest, highest = False, True
    elif dtype in INTEGERS:
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    return lowest if reducer == "maximum" else highest
