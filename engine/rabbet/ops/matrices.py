"""Triangles, diagonals and transposes of the last two axes."""

from typing import Any

from rabbet.core.errors import shape_error
from rabbet.core.tensors import Tensor
from rabbet.ops.creation import arange, tensor
from rabbet.ops.elementwise import conjugate, where
from rabbet.ops.shapes import swapaxes


def as_matrices(op: str, x: Any, square: bool = False) -> Tensor:
    x = tensor(x)
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        raise shape_error(op, f"shape {x.shape} is not that of {'square ' * square}matrices.")
    return x


def diagonal_offsets(rows: int, columns: int) -> Tensor:
    """For each element of a matrix, how far above the main diagonal it lies."""
    return arange(columns) - arange(rows)[:, None]


def eye_like(x: Tensor) -> Tensor:
    return (diagonal_offsets(*x.shape[-2:]) == 0).astype(x.dtype)


def tril(x: Tensor, k: int = 0) -> Tensor:
    return where(diagonal_offsets(*as_matrices("tril", x).shape[-2:]) <= k, x, False)


def triu(x: Tensor, k: int = 0) -> Tensor:
    return where(diagonal_offsets(*as_matrices("triu", x).shape[-2:]) >= k, x, False)


def as_diagonal(x: Tensor) -> Tensor:
    return where(diagonal_offsets(x.shape[-1], x.shape[-1]) == 0, x[..., None], False)


def adjoint(x: Tensor) -> Tensor:
    return conjugate(swapaxes(x, -1, -2))


def hermitian_part(x: Tensor) -> Tensor:
    return (x + adjoint(x)) / 2
