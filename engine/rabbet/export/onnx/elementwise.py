"""The element-wise primitives in ONNX's operators."""

import functools
import math
from collections.abc import Callable

from rabbet.export.onnx.writer import Term, Writer
from rabbet_kernels.ir.dtypes import INTEGERS

_DIRECT = {
    **{"add": "Add", "subtract": "Sub", "multiply": "Mul", "negative": "Neg", "power": "Pow"},
    **{"maximum": "Max", "minimum": "Min", "less_equal": "LessOrEqual"},
    **{f"arc{name}": f"A{name}" for name in ("sin", "cos", "tan")},
    **{name: name.title() for name in ("abs", "equal", "less", "floor", "ceil", "round", "sqrt")},
    **{name: name.title() for name in ("exp", "log", "sigmoid", "sin", "cos", "tan")},
    **{name: name.title() for name in ("sinh", "cosh", "tanh")},
}


def _direct(kind: str, w: Writer, *inputs: Term) -> Term:
    return w.op(kind, *inputs)


def _bitwise(kind: str, w: Writer, a: Term, b: Term) -> Term:
    return w.op(kind if a.dtype == "bool" else f"Bitwise{kind}", a, b)


def cast(w: Writer, x: Term, *, dtype: str) -> Term:
    return w.cast(x, dtype)


def bitcast(w: Writer, x: Term, *, dtype: str) -> Term:
    if x.dtype not in INTEGERS or dtype not in INTEGERS:
        raise w.refusal("it cannot read the bits of a float")
    return x


def not_equal(w: Writer, a: Term, b: Term) -> Term:
    return w.op("Not", w.op("Equal", a, b))


def where(w: Writer, condition: Term, a: Term, b: Term) -> Term:
    if a.dtype == "bool":
        a, b = w.cast(a, "int32"), w.cast(b, "int32")
    return w.op("Where", condition, a, b)


def divide(w: Writer, a: Term, b: Term) -> Term:
    if a.dtype not in INTEGERS:
        return w.op("Div", a, b)
    is_zero = w.op("Equal", b, 0)
    return w.op("Where", is_zero, 0, w.op("Div", a, w.op("Where", is_zero, 1, b)))


def fmod(w: Writer, a: Term, b: Term) -> Term:
    if a.dtype not in INTEGERS:
        return w.op("Mod", a, b, fmod=1)
    remainder = w.op("Sub", a, w.op("Mul", divide(w, a, b), b))
    return w.op("Where", w.op("Equal", b, 0), 0, remainder)


def _power_of_two(w: Writer, count: Term) -> Term:
    """ONNX shifts only unsigned integers."""
    return w.cast(w.op("Pow", 2, w.op("Min", w.cast(count, "float64"), 62)), "int64")


def left_shift(w: Writer, x: Term, count: Term) -> Term:
    return w.op("Mul", w.cast(x, "int64"), _power_of_two(w, count))


def right_shift(w: Writer, x: Term, count: Term) -> Term:
    x, divisor = w.cast(x, "int64"), _power_of_two(w, count)
    return w.op("Div", w.op("Sub", x, w.op("Mod", x, divisor)), divisor)


def rectify(w: Writer, x: Term, ceiling: Term) -> Term:
    if ceiling.shape:
        return w.op("Min", w.op("Relu", x), ceiling)
    return w.op("Relu", x) if ceiling.constant == math.inf else w.op("Clip", x, 0, ceiling)


def erf(w: Writer, x: Term) -> Term:
    return w.op("Erf", w.cast(x, "float32"))  # ONNX Runtime has none for float64.


def normal_cdf(w: Writer, x: Term) -> Term:
    return w.op("Add", w.op("Mul", erf(w, w.op("Mul", x, math.sqrt(0.5))), 0.5), 0.5)


def expm1(w: Writer, x: Term) -> Term:
    """Unlike exp(x) - 1, this is accurate near 0."""
    return w.op("Mul", w.op("Tanh", w.op("Mul", x, 0.5)), w.op("Add", w.op("Exp", x), 1))


def log1p(w: Writer, x: Term) -> Term:
    """The second factor makes up for the rounding of x + 1."""
    total = w.op("Add", x, 1)
    logarithm, rounded = w.op("Log", total), w.op("Sub", total, 1)
    corrected = w.op("Mul", logarithm, w.op("Div", x, rounded))
    corrected = w.op("Where", w.op("Equal", rounded, x), logarithm, corrected)
    return w.op("Where", w.op("Equal", total, 1), x, corrected)


def arctan2(w: Writer, y: Term, x: Term) -> Term:
    angle = w.op("Where", w.op("Equal", y, 0), y, w.op("Atan", w.op("Div", y, x)))
    half_turn = w.op("Where", w.op("Less", y, 0), w.number(-math.pi, y.dtype), math.pi)
    return w.op("Where", w.op("Less", x, 0), w.op("Add", angle, half_turn), angle)


RULES: dict[str, Callable[..., Term]] = {
    **{name: functools.partial(_direct, kind) for name, kind in _DIRECT.items()},
    **{f"bitwise_{k.lower()}": functools.partial(_bitwise, k) for k in ("And", "Or", "Xor")},
    **{rule.__name__: rule for rule in (cast, bitcast, not_equal, where, divide, fmod, rectify)},
    **{rule.__name__: rule for rule in (left_shift, right_shift, expm1, log1p, arctan2)},
    **{rule.__name__: rule for rule in (erf, normal_cdf)},
}
