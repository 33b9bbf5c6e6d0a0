"""Factorizations and the Fourier transform, on stacks of matrices or signals."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rabbet_kernels.ir.dtypes import Array

_BLOCK = 32  # Below this many rows, splitting a problem costs more than it saves.


def cholesky(x: Array) -> Array:
    return np.linalg.cholesky(x)


def eig(x: Array) -> tuple[Array, ...]:
    return tuple(np.linalg.eig(x))


def eigh(x: Array) -> tuple[Array, ...]:
    return tuple(np.linalg.eigh(x))


def qr(x: Array, *, full: bool) -> tuple[Array, ...]:
    return tuple(np.linalg.qr(x, "complete" if full else "reduced"))


def svd(x: Array, *, full: bool) -> tuple[Array, ...]:
    return tuple(np.linalg.svd(x, full))


def slogdet(x: Array) -> tuple[Array, ...]:
    return tuple(np.linalg.slogdet(x))


def solve(a: Array, b: Array, *, is_upper: bool) -> Array:
    """NumPy has no triangular solver, and its general one is cubic, so halve the triangle."""
    half = a.shape[-1] // 2
    if not is_upper or half < _BLOCK:
        return np.linalg.solve(a, b)
    tail = solve(a[..., half:, half:], b[..., half:, :], is_upper=True)
    rest = b[..., :half, :] - a[..., :half, half:] @ tail
    return np.concatenate([solve(a[..., :half, :half], rest, is_upper=True), tail], -2)


def lu(x: Array) -> tuple[Array, ...]:
    """Both factors in one matrix, the row swapped with each, and the resulting order of rows."""
    *batch, rows, columns = x.shape
    factors = x.astype(np.promote_types(x.dtype, np.float64)).reshape(
        np.prod(batch, dtype=int), rows, columns
    )
    swaps = np.zeros((len(factors), min(rows, columns)), int)
    order, each = np.tile(np.arange(rows), (len(factors), 1)), np.arange(len(factors))
    for k in range(min(rows, columns)):
        # Crout's order: a column and a row are finished at a time, each by one product.
        factors[:, k:, k, None] -= factors[:, k:, :k] @ factors[:, :k, k, None]
        swaps[:, k] = pivot = k + np.abs(factors[:, k:, k]).argmax(1)
        for table in (factors, order):
            table[each, k], table[each, pivot] = table[each, pivot], table[each, k]
        factors[:, k, None, k + 1 :] -= factors[:, k, None, :k] @ factors[:, :k, k + 1 :]
        factors[:, k + 1 :, k] /= np.where(factors[:, k, k] == 0, 1, factors[:, k, k])[:, None]
    return tuple(y.reshape(*batch, *y.shape[1:]) for y in (factors, swaps, order))


def fft(real: Array, imaginary: Array) -> tuple[Array, ...]:
    signal = real.astype(np.promote_types(real.dtype, np.complex64))
    signal.imag = imaginary
    spectrum = np.fft.fft(signal)
    return spectrum.real, spectrum.imag


def _reporting(kernel: Callable[..., Any], *inputs: Array, place: str, **params: Any) -> Any:
    try:
        return kernel(*inputs, **params)
    except np.linalg.LinAlgError as error:
        raise np.linalg.LinAlgError(f"{place}: {error}, at shape {inputs[0].shape}.") from None


_FACTORIZATIONS: tuple[Callable[..., Any], ...] = (cholesky, eig, eigh, lu, qr, slogdet, solve, svd)
KERNELS: dict[str, Callable[..., Any]] = {
    "fft": fft,
    **{kernel.__name__: functools.partial(_reporting, kernel) for kernel in _FACTORIZATIONS},
}
