"""Naming and promoting dtypes.

The rules are Keras's: a Python scalar takes the dtype of the tensor beside it, an integer with a
float is that float, and a result has 64 bits only if an operand has.
"""

import functools
from typing import Any

import numpy as np

from rabbet_kernels.ir.dtypes import COMPLEX, FLOAT8, FLOATS, HALVES, INTEGERS, NAMES, NUMPY

NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}
OF_PYTHON_TYPE = {bool: "bool", int: "int32", float: "float32", complex: "complex64"}
REAL_OF = {"complex64": "float32", "complex128": "float64"}
COMPLEX_OF = {part: whole for whole, part in REAL_OF.items()}
INEXACT = frozenset(FLOATS + COMPLEX)

_KINDS = (("bool",), INTEGERS, FLOATS, COMPLEX)
_RANK = {name: rank for rank, names in enumerate(_KINDS) for name in names}


def name_of(dtype: Any) -> str:
    """The name of a dtype given as a name, a NumPy dtype or a Python type."""
    if isinstance(dtype, str) and dtype in NUMPY:
        return dtype
    if isinstance(dtype, type) and dtype in OF_PYTHON_TYPE:
        return OF_PYTHON_TYPE[dtype]
    name = NAMES.get(np.dtype(dtype).newbyteorder("="))
    if name is None:
        raise TypeError(f"A tensor cannot hold dtype {dtype}. It can hold: {', '.join(NUMPY)}.")
    return name


@functools.cache
def promote(a: str, b: str) -> str:
    if a == b:
        return a
    if a in FLOAT8 or b in FLOAT8:
        raise TypeError(f"{a} and {b} have no common dtype. Cast one of them first.")
    low, high = sorted((a, b), key=_RANK.__getitem__)
    if high in INEXACT and low not in INEXACT:
        return high
    if low in HALVES or high in HALVES:
        return promote(*("float32" if name in HALVES else name for name in (a, b)))
    common = NAMES[np.promote_types(a, b)]
    if common in FLOATS and high in INTEGERS:  # uint64 with a signed integer
        return "float32"
    return common if a in NARROWED or b in NARROWED else NARROWED.get(common, common)


def promote_with_scalar(dtype: str, scalar_type: type) -> str:
    own = OF_PYTHON_TYPE[scalar_type]
    if _RANK[own] <= _RANK[dtype]:
        return dtype
    return promote(dtype, own)


def inexact(dtype: str) -> str:
    """The dtype in which a function such as `exp` computes on `dtype`."""
    if dtype in INEXACT:
        return dtype
    return "float64" if dtype in NARROWED else "float32"


def accumulator(dtype: str) -> str:
    """The dtype of a sum: small integers would overflow in their own."""
    if dtype in ("bool", "int8", "int16"):
        return "int32"
    return "uint32" if dtype in ("uint8", "uint16") else dtype
