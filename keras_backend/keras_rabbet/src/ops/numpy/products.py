"""Matrix products and their kin."""

import string
from typing import Any

import rabbet
from keras_rabbet.src.conversion import convert_to_tensor, promote
from rabbet import Tensor
from rabbet.errors import shape_error
from rabbet.ops.arguments import check_axes


def _factors(*operands: Any) -> list[Tensor]:
    """Keras's quantized layers rely on products of int8 giving int32."""
    tensors = promote(*operands)
    are_int8 = all(convert_to_tensor(x).dtype == "int8" for x in operands)
    return [x.astype("int32") for x in tensors] if are_int8 else tensors


def matmul(x1: Any, x2: Any) -> Tensor:
    return rabbet.matmul(*_factors(x1, x2))


def einsum(subscripts: str, *operands: Any, **kwargs: Any) -> Tensor:
    return rabbet.einsum(subscripts, *_factors(*operands))


def tensordot(x1: Any, x2: Any, axes: Any = 2) -> Tensor:
    a, b = promote(x1, x2)
    pair = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    first, second = (check_axes("tensordot", own, x.shape) for own, x in zip(pair, (a, b)))
    if [a.shape[i] for i in first] != [b.shape[i] for i in second]:
        raise shape_error("tensordot", f"shapes {a.shape} and {b.shape} differ on axes {axes}.")
    left, right = list(string.ascii_lowercase[: a.ndim]), list(string.ascii_uppercase[: b.ndim])
    for i, j in zip(first, second):
        right[j] = left[i]
    kept = [label for label in left + right if (label in left) != (label in right)]
    return rabbet.einsum(f"{''.join(left)},{''.join(right)}->{''.join(kept)}", a, b)


def dot(x1: Any, x2: Any) -> Tensor:
    a, b = promote(x1, x2)
    return tensordot(a, b, (-1, -min(b.ndim, 2))) if a.ndim and b.ndim else a * b


def outer(x1: Any, x2: Any) -> Tensor:
    a, b = promote(x1, x2)
    return a.reshape(-1, 1) * b.reshape(1, -1)
