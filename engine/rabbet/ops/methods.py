"""NumPy's everyday methods for `Tensor` and `Variable`, and attaching those and the operators."""

import inspect
from typing import Any

import numpy as np

from rabbet.core.dtypes import INEXACT, REAL_OF, accumulator
from rabbet.core.primitive import identity
from rabbet.core.tensors import Tensor, TensorLike
from rabbet.ops import elementwise, indexing, reductions, shapes
from rabbet.ops.associative import associative_scan
from rabbet.ops.creation import arange, promote, tensor, zeros_like
from rabbet.ops.operators import Operators
from rabbet_kernels.ir.dtypes import compute_dtype


def _along(x: Any, axis: int | None) -> tuple[Tensor, int]:
    """No axis means the flattened tensor."""
    return (x.ravel(), 0) if axis is None else (tensor(x), axis)


def _variance(x: Any, axis: Any, dtype: Any, ddof: float, keepdims: bool) -> tuple[Tensor, str]:
    """In a dtype with room for the squares, and the dtype that the result should have."""
    (x,) = promote(tensor(x, dtype), inexact=True)
    wide = x.astype(compute_dtype(x.dtype))
    deviations = wide - wide.mean(axis, keepdims=True)
    squares = (deviations * deviations.conj()).real.sum(axis, keepdims=keepdims)
    count = reductions.count(x, axis)
    return squares / max(count - ddof, 0), x.real.dtype


class _Methods:
    """Those that NumPy's functions would call, were it not for `__array_function__`."""

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """`numpy.clip(tensor)` and its kin give arrays, though they would call these methods."""
        if function.__name__ in (*vars(_Methods), "around"):
            args = tuple(np.asarray(x) if isinstance(x, TensorLike) else x for x in args)
            kwargs = {
                k: np.asarray(x) if isinstance(x, TensorLike) else x for k, x in kwargs.items()
            }
        return np.ndarray.__array_function__(np.empty(0), function, (np.ndarray,), args, kwargs)

    @property
    def real(self: Any) -> Tensor:
        x = tensor(self)
        return x.astype(REAL_OF.get(x.dtype, x.dtype))

    @property
    def imag(self: Any) -> Tensor:
        is_complex = self.dtype in REAL_OF
        return elementwise.imag(+self) if is_complex else zeros_like(self)

    def conj(self: Any) -> Tensor:
        is_complex = self.dtype in REAL_OF
        return elementwise.conjugate(+self) if is_complex else +self

    def copy(self: Any) -> Tensor:
        return identity(+self)

    def tobytes(self: Any) -> bytes:
        return self.numpy().tobytes()

    def ravel(self: Any) -> Tensor:
        return shapes.reshape(self, self.size)

    flatten = ravel

    def squeeze(self, axis: Any = None) -> Tensor:
        return shapes.squeeze(self, axis)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        return shapes.swapaxes(self, axis1, axis2)

    def take(self, indices: Any, axis: int | None = None) -> Tensor:
        x, axis = _along(self, axis)
        return indexing.take(x, indices, axis)

    def repeat(self, repeats: Any, axis: int | None = None) -> Tensor:
        x, axis = _along(self, axis)
        if isinstance(repeats, int):
            return shapes.repeat(x, repeats, axis)
        counts = tensor(repeats).values_for("repeat")
        return indexing.take(x, np.repeat(np.arange(x.shape[axis]), counts), axis)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        x = shapes.moveaxis(self, (axis1, axis2), (-2, -1))[
            ..., max(-offset, 0) :, max(offset, 0) :
        ]
        steps = arange(min(x.shape[-2:]))
        return x[..., steps, steps]

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        return self.diagonal(offset, axis1, axis2).sum(-1)

    def nonzero(self: Any) -> tuple[Tensor, ...]:
        return tuple(map(tensor, np.nonzero((+self).values_for("nonzero"))))

    def argsort(self, axis: int | None = -1) -> Tensor:
        return indexing.argsort(*_along(self, axis))

    def clip(self: Any, min: Any = None, max: Any = None) -> Tensor:
        x = +self if min is None else elementwise.maximum(self, min)
        return x if max is None else elementwise.minimum(x, max)

    def round(self: Any, decimals: int = 0) -> Tensor:
        if decimals == 0 or (decimals > 0 and self.dtype not in INEXACT):
            return elementwise.round(self)
        x = self.astype(compute_dtype(self.dtype) if self.dtype in INEXACT else "float64")
        scale = 10.0 ** abs(decimals)
        x = (
            elementwise.round(x * scale) / scale
            if decimals > 0
            else elementwise.round(x / scale) * scale
        )
        return x.astype(self.dtype)

    def __round__(self: Any, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    def dot(self: Any, other: Any) -> Tensor:
        other = other if np.isscalar(other) else tensor(other)
        if not self.ndim or not np.ndim(other):
            return self * other
        columns = shapes.moveaxis(other, -min(other.ndim, 2), 0)
        product = self @ columns.reshape(len(columns), -1)
        return product.reshape((*self.shape[:-1], *columns.shape[1:]))

    def cumsum(self, axis: int | None = None, dtype: Any = None) -> Tensor:
        return tensor(reductions.cumsum(*_along(tensor(self, dtype), axis)), dtype)

    def cumprod(self, axis: int | None = None, dtype: Any = None) -> Tensor:
        x, axis = _along(tensor(self, dtype), axis)
        dtype = dtype or accumulator(x.dtype)
        factors = [shapes.moveaxis(x.astype(dtype), axis, 0)]
        found = associative_scan(lambda a, b: [a[0] * b[0]], factors)
        return shapes.moveaxis(found[0], 0, axis)

    def var(
        self, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
    ) -> Tensor:
        variance, dtype = _variance(self, axis, dtype, ddof, keepdims)
        return variance.astype(dtype)

    def std(
        self, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
    ) -> Tensor:
        variance, dtype = _variance(self, axis, dtype, ddof, keepdims)
        return elementwise.sqrt(variance).astype(dtype)


def attach_methods() -> None:
    for source in (_Methods, Operators):
        for name, member in vars(source).items():
            if inspect.isfunction(member) or isinstance(member, property):
                setattr(TensorLike, name, member)
