"""The NumPy-style operators and methods that `Tensor` and `Variable` share.

Each forwards to a function of `rabbet`, looked up at call time because those need `Tensor`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

import rabbet
from rabbet.core.context import context
from rabbet.ops.methods import Methods
from rabbet_kernels.ir.dtypes import Array, Shape

if TYPE_CHECKING:
    from rabbet.core.tensors import Tensor

_OPERANDS = (bool, int, float, complex, list, tuple, np.ndarray, np.generic)


def _binary(name: str, reflected: bool = False) -> Callable[[Any, Any], Tensor]:
    def operator(self: Any, other: Any) -> Any:
        if not (hasattr(other, "__rabbet_tensor__") or isinstance(other, _OPERANDS)):
            return NotImplemented
        function = getattr(rabbet, name)
        return function(other, self) if reflected else function(self, other)

    return operator


def _reduction(name: str) -> Callable[..., Tensor]:
    # `numpy.sum(tensor)` and its kin call these methods, and pass `dtype` and `out`.
    def method(
        self: Any, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False
    ) -> Tensor:
        if out is not None:
            raise TypeError(f"Tensors are immutable, so {name} cannot write to `out`.")
        x = self if dtype is None else self.astype(dtype)
        return getattr(rabbet, name)(x, axis, keepdims=keepdims)

    return method


class Operators(Methods):
    __slots__ = ()
    __array_priority__ = 100  # Makes `array + tensor` a tensor.
    shape: Shape
    dtype: str

    def __rabbet_tensor__(self) -> Tensor:
        raise NotImplementedError

    def leaving(self, is_number: bool = False) -> Tensor:
        """The tensor, for outside code to take its values. No gradient follows them there."""
        x = self.__rabbet_tensor__()
        for tape in context.tapes:
            if not context.handles_gradient:
                tape.note_exit(x, is_number)
        return x

    def numpy(self) -> Array:
        """A copy of the values."""
        return self.leaving().array.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = self.leaving().array
        if copy or (dtype is not None and dtype != array.dtype):
            return array.astype(array.dtype if dtype is None else dtype)
        view = array.view()
        view.flags.writeable = False
        return view

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Tensor:
        return rabbet.transpose(self)

    def item(self) -> Any:
        return self.leaving(is_number=True).array.item()

    def tolist(self) -> Any:
        return self.__array__().tolist()

    def astype(self, dtype: Any) -> Tensor:
        return rabbet.cast(self, dtype)

    def reshape(self, *shape: Any) -> Tensor:
        return rabbet.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        return rabbet.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A scalar tensor has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Tensor:
        return rabbet._subscript(self.__rabbet_tensor__(), key)

    def __bool__(self) -> bool:
        return bool(self.__rabbet_tensor__().array)

    def __int__(self) -> int:
        return int(self.__rabbet_tensor__().array.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        return self.__rabbet_tensor__().array.__index__()

    def __format__(self, spec: str) -> str:
        return format(self.__rabbet_tensor__().array.item(), spec) if spec else str(self)

    def __neg__(self) -> Tensor:
        return rabbet.negative(self)

    def __pos__(self) -> Tensor:
        return self.__rabbet_tensor__()

    def __abs__(self) -> Tensor:
        return rabbet.abs(self)

    def __invert__(self) -> Tensor:
        return rabbet.invert(self)

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", True)
    __pow__, __rpow__ = _binary("power"), _binary("power", True)
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", True)
    __and__, __rand__ = _binary("bitwise_and"), _binary("bitwise_and", True)
    __or__, __ror__ = _binary("bitwise_or"), _binary("bitwise_or", True)
    __xor__, __rxor__ = _binary("bitwise_xor"), _binary("bitwise_xor", True)
    __lshift__, __rlshift__ = _binary("left_shift"), _binary("left_shift", True)
    __rshift__, __rrshift__ = _binary("right_shift"), _binary("right_shift", True)
    __lt__, __gt__ = _binary("less"), _binary("greater")
    __le__, __ge__ = _binary("less_equal"), _binary("greater_equal")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    sum, mean, prod = _reduction("sum"), _reduction("mean"), _reduction("prod")
    max, min = _reduction("max"), _reduction("min")
    any, all = _reduction("any"), _reduction("all")
    argmax, argmin = _reduction("argmax"), _reduction("argmin")
