"""`keras.ops.linalg`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
from keras.src import tree

import rabbet
from keras_rabbet.src.base.conversion import (
    canonical,
    convert_to_tensor,
    floating,
    to_result_type,
    with_room_to_square,
)
from rabbet import Tensor
from rabbet.core.dtypes import REAL_OF
from rabbet.core.errors import shape_error
from rabbet.numerics import linalg
from rabbet.ops.arguments import check_axes
from rabbet.ops.elementwise import root
from rabbet.ops.matrices import adjoint, eye_like
from rabbet.transforms.autodiff import push_forward
from rabbet_kernels.ir.dtypes import COMPLEX, compute_dtype


def cholesky(a: Any, upper: bool = False) -> Tensor:
    low = linalg.cholesky(floating(a))
    return adjoint(low) if upper else low


def cholesky_inverse(a: Any, upper: bool = False) -> Tensor:
    up = floating(a) if upper else adjoint(floating(a))
    inverse = linalg.solve_triangular(up, eye_like(up))
    return inverse @ adjoint(inverse)


def det(a: Any) -> Tensor:
    return linalg.det(floating(a))


def eig(x: Any) -> tuple[Tensor, ...]:
    return tuple(linalg.eig(floating(x)))


def eigh(x: Any) -> tuple[Tensor, ...]:
    return tuple(linalg.eigh(floating(x)))


def inv(a: Any) -> Tensor:
    return linalg.inv(floating(a))


def lu_factor(x: Any) -> tuple[Tensor, ...]:
    return tuple(linalg.lu(floating(x)))


def qr(x: Any, mode: str = "reduced") -> tuple[Tensor, ...]:
    if mode not in ("reduced", "complete"):
        raise ValueError(f"qr: mode is {mode!r}. Expected one of {{'reduced', 'complete'}}.")
    return tuple(linalg.qr(floating(x), full=mode == "complete"))


def svd(x: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    factors = linalg.svd(floating(x), full=bool(full_matrices and compute_uv))
    return tuple(factors) if compute_uv else factors[1]


def _solved(solver: Callable[[Tensor, Tensor], Tensor], a: Any, b: Any) -> Tensor:
    a, b = to_result_type(a, b, inexact=True)
    return solver(a, b[..., None])[..., 0] if b.ndim in (1, a.ndim - 1) else solver(a, b)


def solve(a: Any, b: Any) -> Tensor:
    return _solved(linalg.solve, a, b)


def solve_triangular(a: Any, b: Any, lower: bool = False) -> Tensor:
    return _solved(lambda a, b: linalg.solve_triangular(a, b, lower), a, b)


def _noise(x: Tensor) -> float:
    """The share of the largest singular value that rounding alone can produce."""
    return max(x.shape[-2:]) * float(ml_dtypes.finfo(compute_dtype(x.dtype)).eps)


def pinv(x: Any, rcond: Any = None) -> Tensor:
    x = floating(x)
    return linalg.pinv(x, 10 * _noise(x) if rcond is None else rcond)


def lstsq(a: Any, b: Any, rcond: Any = None) -> Tensor:
    return _solved(lambda a, b: pinv(a, _noise(a) if rcond is None else rcond) @ b, a, b)


def matrix_rank(x: Any, tol: Any = None) -> Tensor:
    values = svd(x, compute_uv=False)
    floor = values[..., :1] * _noise(floating(x)) if tol is None else floating(tol)[..., None]
    return (values > floor).sum(-1)


def matrix_power(a: Any, n: int) -> Tensor:
    x = inv(a) if n < 0 else canonical(a)
    if abs(n) < 2:
        return x if n else rabbet.broadcast_to(eye_like(x), x.shape)
    wide = x.astype(compute_dtype(x.dtype))
    power = matrix_power(wide @ wide, abs(n) // 2)
    return (power @ wide if n % 2 else power).astype(x.dtype)


def _vector_norm(x: Tensor, order: Any, axes: tuple[int, ...]) -> Tensor:
    if order in (None, 2, "fro"):
        x = abs(x) if x.dtype in COMPLEX else x  # `abs` would hide the curvature at 0.
        return root(rabbet.sum(x * x, axes, keepdims=True))
    x = abs(x)
    if order == 0:
        return rabbet.sum(x != 0, axes, keepdims=True).astype(x.dtype)
    if order == 1 or not (x.size or math.isinf(order)):
        return rabbet.sum(x, axes, keepdims=True)
    extreme = (rabbet.max if order > 0 else rabbet.min)(x, axes, keepdims=True)
    if math.isinf(order):
        return extreme
    # In units of the term that counts most, no power can overflow.
    unit = rabbet.stop_gradient(rabbet.where((extreme > 0) & (extreme < math.inf), extreme, 1))
    return unit * rabbet.sum((x / unit) ** order, axes, keepdims=True) ** (1 / order)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    x = floating(x)
    x, dtype = with_room_to_square(x), REAL_OF.get(x.dtype, x.dtype)
    axes = check_axes("norm", axis, x.shape)
    if ord is None or (len(axes) == 1 and not isinstance(ord, str)):
        result = _vector_norm(x, ord, axes)
    elif len(axes) != 2 or ord not in ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise ValueError(f"norm: ord={ord!r} is not supported over {len(axes)} axes.")
    elif ord == "fro":
        result = _vector_norm(x, ord, axes)
    elif ord in ("nuc", 2, -2):
        values = svd(rabbet.moveaxis(x, axes, (-2, -1)), compute_uv=False)
        total = values.sum(-1) if ord == "nuc" else values[..., 0 if ord == 2 else -1]
        result = rabbet.expand_dims(total, axes)
    else:
        summed, compared = axes[::-1] if math.isinf(ord) else axes
        result = _vector_norm(abs(x).sum(summed, keepdims=True), ord * math.inf, (compared,))
    return (result if keepdims else rabbet.squeeze(result, axes)).astype(dtype)


def jvp(fun: Callable[..., Any], primals: Any, tangents: Any, has_aux: bool = False) -> Any:
    inputs = [convert_to_tensor(x) for x in tree.flatten(primals)]
    moves = [convert_to_tensor(t, x.dtype) for t, x in zip(tree.flatten(tangents), inputs)]
    shapes = [[x.shape for x in part] for part in (inputs, moves)]
    if shapes[0] != shapes[1]:
        raise shape_error("jvp", f"primals {shapes[0]} and tangents {shapes[1]} must match.")
    results: list[Any] = []

    def flat(inputs: Sequence[Tensor]) -> list[Tensor]:
        result = fun(*tree.pack_sequence_as(primals, inputs))
        results.extend(result if has_aux else [result])
        return [convert_to_tensor(y) for y in tree.flatten(results[0])]

    slopes = push_forward(flat, inputs, moves)
    return results[0], tree.pack_sequence_as(results[0], slopes), *results[1:]
