"""Element-wise ops. In the gradient rules, `g` is the gradient of the output `y`."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

from rabbet.core.dtypes import INEXACT, REAL_OF
from rabbet.core.errors import locate
from rabbet.core.primitive import Elementwise, GradientRule
from rabbet.core.spec import Spec
from rabbet.core.tensors import Tensor
from rabbet.ops.arguments import broadcast_shapes
from rabbet.ops.creation import cast, promote, tensor, zeros_like
from rabbet_kernels.ir.dtypes import COMPLEX, FLOATS, INTEGERS, NUMPY

Function = Callable[..., Tensor]

_ANY = frozenset(NUMPY)
_NUMBERS = _ANY - {"bool"}
_REAL = frozenset(FLOATS + INTEGERS)
_BITS = frozenset(("bool", *INTEGERS))


def _shape(op: str, accepts: Collection[str], result: str | None, *inputs: Tensor) -> Spec:
    dtype = inputs[-1].dtype
    if dtype not in accepts:
        raise TypeError(f"{locate(op)}: dtype {dtype} is not supported.")
    shape = inputs[0].shape
    for x in inputs:
        if x.shape and x.shape != shape:
            return Spec(broadcast_shapes(op, *[x.shape for x in inputs]), result or dtype)
    return Spec(shape, result or dtype)


def _primitive(
    name: str,
    accepts: Collection[str],
    *gradients: GradientRule | None,
    result: str | None = None,
    **traits: Any,
) -> Elementwise:
    return Elementwise(name, functools.partial(_shape, name, accepts, result), gradients, **traits)


def _op(
    name: str,
    accepts: Collection[str],
    *gradients: GradientRule,
    result: str | None = None,
    on_bools: Function | None = None,
    **traits: Any,
) -> Function:
    """Declare a primitive, and return the function that promotes its operands and applies it."""
    primitive = _primitive(name, accepts, *gradients, result=result, **traits)
    inexact = "int32" not in accepts

    def function(*operands: Any) -> Tensor:
        inputs = promote(*operands, inexact=inexact)
        if inputs[0].dtype == "bool" and "bool" not in accepts:
            if on_bools:
                return on_bools(*inputs)
            inputs = [cast(x, "int32") for x in inputs]
        return primitive.bind(inputs, {})[0]

    function.__name__ = function.__qualname__ = name
    return function


def _through(g: Tensor, *_: Tensor) -> Tensor:
    return g


def _negated(g: Tensor, *_: Tensor) -> Tensor:
    return -g


def _if_chosen(g: Tensor, y: Tensor, x: Tensor, other: Tensor) -> Tensor:
    """The gradient of a maximum or minimum in `x`. A tie shares it equally."""
    return where(x == y, where(other == y, g * 0.5, g), 0)


def _if_second_chosen(g: Tensor, y: Tensor, other: Tensor, x: Tensor) -> Tensor:
    return _if_chosen(g, y, x, other)


def _power_base_gradient(g: Tensor, y: Tensor, base: Tensor, exponent: Tensor) -> Tensor:
    # The `where` keeps 0 ** 0 from giving 0 * inf.
    return g * exponent * _power(base, where(exponent == 0, 1, exponent - 1))


def _power_exponent_gradient(g: Tensor, y: Tensor, base: Tensor, exponent: Tensor) -> Tensor:
    return g * y * log(where(base == 0, 1, base))


bitwise_and = _op("bitwise_and", _BITS, is_cheap=True)
bitwise_or = _op("bitwise_or", _BITS, is_cheap=True)
bitwise_xor = _op("bitwise_xor", _BITS)
left_shift = _op("left_shift", INTEGERS)
right_shift = _op("right_shift", INTEGERS)

equal = _op("equal", _ANY, result="bool", is_cheap=True)
not_equal = _op("not_equal", _ANY, result="bool", is_cheap=True)
less = _op("less", _REAL, result="bool", is_cheap=True)
less_equal = _op("less_equal", _REAL, result="bool", is_cheap=True)

add = _op(
    "add", _NUMBERS, _through, _through, on_bools=bitwise_or, is_cheap=True, is_monotonic=True
)
subtract = _op("subtract", _NUMBERS, _through, _negated, is_cheap=True, is_monotonic=True)
negative = _op("negative", _NUMBERS, _negated, is_cheap=True, keeps_zero=True)
multiply = _op(
    "multiply",
    _NUMBERS,
    lambda g, y, a, b: g * b,
    lambda g, y, a, b: g * a,
    on_bools=bitwise_and,
    is_cheap=True,
    keeps_zero=True,
)
maximum = _op("maximum", _REAL | {"bool"}, _if_chosen, _if_second_chosen, is_monotonic=True)
minimum = _op("minimum", _REAL | {"bool"}, _if_chosen, _if_second_chosen, is_monotonic=True)
fmod = _op("fmod", _REAL, _through, lambda g, y, a, b: -g * round((a - y) / b))
# Integers divide toward zero here; `divide` and `floor_divide` give the two usual meanings.
_quotient = _op(
    "divide", _NUMBERS, lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b, keeps_zero=True
)
_power = _op("power", _NUMBERS, _power_base_gradient, _power_exponent_gradient)
_abs = _op("abs", _REAL, lambda g, y, x: g * sign(x), on_bools=tensor, keeps_zero=True)

exp = _op("exp", INEXACT, lambda g, y, x: g * y)
expm1 = _op("expm1", INEXACT, lambda g, y, x: g * (y + 1))
log = _op("log", INEXACT, lambda g, y, x: g / x)
log1p = _op("log1p", INEXACT, lambda g, y, x: g / (x + 1))
sqrt = _op("sqrt", INEXACT, lambda g, y, x: g * (0.5 / y), keeps_zero=True)
sin = _op("sin", INEXACT, lambda g, y, x: g * cos(x))
cos: Function = _op("cos", INEXACT, lambda g, y, x: -g * sin(x))
tan = _op("tan", INEXACT, lambda g, y, x: g * (1 + y * y))
sinh = _op("sinh", INEXACT, lambda g, y, x: g * cosh(x))
cosh: Function = _op("cosh", INEXACT, lambda g, y, x: g * sinh(x))
tanh = _op("tanh", INEXACT, lambda g, y, x: g * (1 - y * y))
arcsin = _op("arcsin", INEXACT, lambda g, y, x: g / sqrt(1 - x * x))
arccos = _op("arccos", INEXACT, lambda g, y, x: -g / sqrt(1 - x * x))
arctan = _op("arctan", INEXACT, lambda g, y, x: g / (1 + x * x))
arctan2 = _op(
    "arctan2",
    FLOATS,
    lambda g, y, a, b: g * b / (a * a + b * b),
    lambda g, y, a, b: -g * a / (a * a + b * b),
)
erf = _op("erf", FLOATS, lambda g, y, x: g * (2 / math.sqrt(math.pi)) * exp(-(x * x)))
# A GELU by way of `erf` takes a CPU a third longer.
normal_cdf = _op("normal_cdf", FLOATS, lambda g, y, x: g * (math.tau**-0.5 * exp(-0.5 * x * x)))
sigmoid = _op("sigmoid", FLOATS, lambda g, y, x: g * (y * (1 - y)))
# x between 0 and a ceiling. The gradient reads only the output, so the input need not be kept.
rectify = _op(
    "rectify",
    FLOATS,
    lambda g, y, x, top: where((y > 0) & (y < top), g, 0),
    is_cheap=True,
    is_monotonic=True,
)
# As in JAX, the gradient of a complex number is (slope in its real part) - 1j * (in the other).
_conjugate = _primitive("conjugate", COMPLEX, lambda g, y, x: conjugate(g))
_imag = _primitive("imag", COMPLEX, lambda g, y, x: cast(real(g), x.dtype) * -1j)
_where = _primitive(
    "where",
    _ANY,
    None,
    lambda g, y, condition, a, b: where(condition, g, 0),
    lambda g, y, condition, a, b: where(condition, 0, g),
    is_cheap=True,
)


def _rounding(name: str) -> Function:
    primitive = _primitive(name, FLOATS)

    def function(x: Any) -> Tensor:
        x = tensor(x)
        return primitive(x) if x.dtype in INEXACT else x

    function.__name__ = function.__qualname__ = name
    return function


floor = _rounding("floor")
ceil = _rounding("ceil")
round: Function = _rounding("round")


def where(condition: Any, if_true: Any, if_false: Any) -> Tensor:
    return _where(cast(condition, "bool"), *promote(if_true, if_false))


def greater(a: Any, b: Any) -> Tensor:
    return less(b, a)


def greater_equal(a: Any, b: Any) -> Tensor:
    return less_equal(b, a)


def invert(x: Any) -> Tensor:
    x = tensor(x)
    return x ^ (True if x.dtype == "bool" else cast(-1, x.dtype))


def divide(a: Any, b: Any) -> Tensor:
    return _quotient(*promote(a, b, inexact=True))


def _remainder(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """C's remainder, and where Python's, which takes the sign of `b`, is `b` more."""
    remainder = fmod(a, b)
    return remainder, (remainder != 0) & ((remainder < 0) != (b < 0))


def mod(a: Any, b: Any) -> Tensor:
    """The remainder, with the sign of `b`. For integers, a divisor of 0 gives 0."""
    a, b = promote(a, b)
    remainder, is_short = _remainder(a, b)
    return where(is_short, remainder + b, remainder)


def floor_divide(a: Any, b: Any) -> Tensor:
    a, b = promote(a, b)
    remainder, is_short = _remainder(a, b)
    if a.dtype not in FLOATS:
        return _quotient(a, b) - is_short
    return round(where(b == 0, a / b, (a - remainder) / b)) - is_short


def power(base: Any, exponent: Any) -> Tensor:
    x, y = promote(base, exponent)
    if exponent.__class__ in (int, float) and x.dtype != "bool":
        # The usual exponents, without a call to pow for each element.
        if exponent in (1, 2, 3, 4):
            return functools.reduce(multiply, [x] * int(exponent))
        if exponent == 0.5:
            return sqrt(x)
    return _power(x, y)


def abs(x: Any) -> Tensor:
    x = tensor(x)
    if x.dtype not in COMPLEX:
        return _abs(x)
    re, im = cast(x, "float64"), cast(imag(x), "float64")
    return cast(root(re * re + im * im), real(x).dtype)


def root(x: Tensor) -> Tensor:
    """`sqrt` with a slope of 0 at 0, where an infinite one would turn a zero vector's into NaN."""
    return where(x == 0, 0, sqrt(where(x == 0, 1, x)))


def real(x: Any) -> Tensor:
    x = tensor(x)
    return cast(x, REAL_OF.get(x.dtype, x.dtype))


def conjugate(x: Any) -> Tensor:
    x = tensor(x)
    return _conjugate(x) if x.dtype in COMPLEX else x


def imag(x: Any) -> Tensor:
    x = tensor(x)
    return real(_imag(x)) if x.dtype in COMPLEX else zeros_like(x)


def sign(x: Any) -> Tensor:
    x = tensor(x)
    if x.dtype == "bool":
        return x
    if x.dtype in COMPLEX:
        return x / where(x == 0, 1, abs(x))
    unit = cast(x > 0, x.dtype) - cast(x < 0, x.dtype)
    return where(isnan(x), math.nan, unit) if x.dtype in FLOATS else unit


def square(x: Any) -> Tensor:
    x = tensor(x)
    return x * x


def rsqrt(x: Any) -> Tensor:
    return 1 / sqrt(x)


def clip(x: Any, low: Any, high: Any) -> Tensor:
    """`x` within the bounds. None leaves that side open."""
    x = tensor(x) if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def isnan(x: Any) -> Tensor:
    x = tensor(x)
    return x != x


def isfinite(x: Any) -> Tensor:
    (x,) = promote(x, inexact=True)
    return x - x == 0
