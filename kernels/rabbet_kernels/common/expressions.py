"""Renders the body of a fused loop as statements of a C-like language.

Nothing here knows whether a value is a scalar or a vector. A target's header supplies the type
`<dtype>_v` and these macros, in which `T` is a dtype:

    test(comparison)       the comparison as a bool value
    select(T, c, a, b)     a where c holds, else b
    constant(T, literal)   a literal as a value
    convert(T, x)          C's conversion
    math(T, name, x...)    a function of <math.h>, `ipow`, `negated`, `normal_cdf`, `rectify`
                           or `sigmoid`
    INFINITE               infinity, as a literal
    round_to(T, x)         a float32 value rounded to float16 or bfloat16
    round_result(T, x)     the same for arithmetic on halves, whose NaNs have no bits to lose
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rabbet_kernels.common.expansion import as_words
from rabbet_kernels.ir.dtypes import (
    FLOATS,
    HALVES,
    INTEGERS,
    ITEMSIZE,
    SIGNED,
    compute_dtype,
    reduction_identity,
)
from rabbet_kernels.ir.plan import Instruction, Loop

DTYPES = frozenset({"bool", "float32", "float64", *HALVES, *INTEGERS})

_ANY_DTYPE = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "negative": "-{0}",
    "equal": "test({0} == {1})",
    "not_equal": "test({0} != {1})",
    "less": "test({0} < {1})",
    "less_equal": "test({0} <= {1})",
    "where": "select({T}, {0}, {1}, {2})",
}
_BITS = {"bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}"}
_UNARY_MATH = (
    *("exp", "expm1", "log", "log1p", "sqrt", "erf", "normal_cdf", "sigmoid", "floor", "ceil"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh"),
)
_FLOAT = {
    **_ANY_DTYPE,
    **{name: f"math({{T}}, {name}, {{0}})" for name in _UNARY_MATH},
    "abs": "math({T}, fabs, {0})",
    "negative": "math({T}, negated, {0})",
    "round": "math({T}, rint, {0})",
    "arcsin": "math({T}, asin, {0})",
    "arccos": "math({T}, acos, {0})",
    "arctan": "math({T}, atan, {0})",
    "arctan2": "math({T}, atan2, {0}, {1})",
    "divide": "{0} / {1}",
    "fmod": "math({T}, fmod, {0}, {1})",
    "power": "math({T}, pow, {0}, {1})",
    "rectify": "math({T}, rectify, {0}, {1})",
    # A NaN on either side comes through, as in NumPy.
    "maximum": "select({T}, test({0} > {1}) | test({0} != {0}), {0}, {1})",
    "minimum": "select({T}, test({0} < {1}) | test({0} != {0}), {0}, {1})",
}
# Dividing by 0, or the lowest integer by -1, would trap.
_SAFE_DIVISOR = "select({T}, test({1} == {zero}) | {by_minus_one}, {one}, {1})"
_SHIFT_FITS = "test(({1} & ~{top_bit}) == {zero})"
_INTEGER = {
    **_ANY_DTYPE,
    **_BITS,
    "abs": "select({T}, test({0} < {zero}), -{0}, {0})",
    "divide": (
        "select({T}, test({1} == {zero}), {zero}, "
        "select({T}, {by_minus_one}, -{0}, {0}) / " + _SAFE_DIVISOR + ")"
    ),
    "fmod": "{0} % " + _SAFE_DIVISOR,
    "power": "math({T}, ipow, {0}, {1})",
    "maximum": "select({T}, test({0} > {1}), {0}, {1})",
    "minimum": "select({T}, test({0} < {1}), {0}, {1})",
    "left_shift": "select({T}, " + _SHIFT_FITS + ", {0} << ({1} & {top_bit}), {zero})",
    "right_shift": (
        "select({T}, " + _SHIFT_FITS + ", {0} >> ({1} & {top_bit}), {0} >> {top_bit} >> {one})"
    ),
}
_BOOL = {**_ANY_DTYPE, **_BITS, "maximum": "{0} | {1}", "minimum": "{0} & {1}"}
# These give one of their operands, or 0, give or take its sign.
_EXACT = frozenset({"abs", "maximum", "minimum", "negative", "rectify", "where"})
_ARITHMETIC = frozenset({"add", "subtract", "multiply", "divide"})


def _templates(dtype: str) -> dict[str, str]:
    return _FLOAT if dtype in FLOATS else _BOOL if dtype == "bool" else _INTEGER


class Operation(NamedTuple):
    """An op, and the dtypes in which its operands and its result are computed."""

    op: str
    operands: tuple[str, ...]
    result: str


def operations() -> Iterator[Operation]:
    """All that have an expression."""
    computed = sorted(DTYPES.difference(HALVES))
    for dtype in computed:
        yield from (Operation("cast", (dtype,), other) for other in computed)
        for op, template in _templates(dtype).items():
            operands = (dtype,) * (1 + ("{1}" in template))
            result = "bool" if template.startswith("test(") else dtype
            yield Operation(op, ("bool", *operands) if op == "where" else operands, result)


def can_render(op: str, dtypes: Sequence[str]) -> bool:
    """Whether `op` has an expression. `dtypes` are those of its inputs, then of its output."""
    return DTYPES.issuperset(dtypes) and (op == "cast" or op in _templates(dtypes[-2]))


def with_renderable_dtypes(loop: Loop) -> Loop:
    """A loop can only copy the dtypes that have no expressions, so it moves them as integers."""
    if DTYPES.issuperset(view.dtype for view in loop.reads):
        return loop
    reads, writes = tuple(map(as_words, loop.reads)), tuple(map(as_words, loop.writes))
    return Loop(reads, writes, reads[0].shape, loop.body, loop.results)


def render_op(op: str, dtype: str, operands: Sequence[str]) -> str:
    """`op` applied to named values, the last of which has `dtype`."""
    last = operands[-1]
    return _templates(dtype)[op].format(
        *operands,
        T=dtype,
        zero=f"constant({dtype}, 0)",
        one=f"constant({dtype}, 1)",
        top_bit=f"constant({dtype}, {8 * ITEMSIZE[dtype] - 1})",
        by_minus_one=f"test({last} == constant({dtype}, -1))"
        if dtype in SIGNED
        else "constant(bool, 0)",
    )


def render_combine(reducer: str, dtype: str, total: str, value: str) -> str:
    """A statement that reduces the expression `value` into the variable `total`."""
    combined = render_op(reducer, dtype, (total, "item"))
    return f"{{ const {dtype}_v item = {value}; {total} = {combined}; }}"


def render_identity(reducer: str, dtype: str) -> str:
    return render_literal(reduction_identity(reducer, dtype), dtype)


def indent(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def render_literal(value: float, dtype: str) -> str:
    if dtype == "bool":
        return f"test(constant(int32, {int(value)}) != constant(int32, 0))"
    if dtype in INTEGERS:
        return f"constant({dtype}, {int(value) % 2**64}ull)"
    return f"constant({dtype}, {repr(float(value)).replace('inf', 'INFINITE')})"


def _render_cast(x: str, source: str, target: str) -> str:
    if target == "bool":
        return f"test({x} != constant({source}, 0))"
    if source == "bool":
        return f"select({target}, {x}, constant({target}, 1), constant({target}, 0))"
    if source not in FLOATS or target in FLOATS:
        return f"convert({target}, {x})"
    # C leaves a float outside the integer's range undefined. Rabbet saturates, and NaN gives 0.
    limits = np.iinfo(target)
    low = f"test({x} <= {render_literal(limits.min, source)})"
    high = f"test({x} >= {render_literal(limits.max + 1, source)})"
    inside = f"select({source}, {low} | {high} | test({x} != {x}), constant({source}, 0), {x})"
    floored = (
        f"select({target}, {low}, {render_literal(limits.min, target)}, "
        f"convert({target}, {inside}))"
    )
    return f"select({target}, {high}, {render_literal(limits.max, target)}, {floored})"


def is_rounded(instruction: Instruction) -> bool:
    """Rounding each result keeps a fused loop equal to the same ops run one by one."""
    return instruction.dtype in HALVES and instruction.op not in _EXACT


def render_body(read_dtypes: Sequence[str], body: Sequence[Instruction]) -> list[str]:
    """Statements that define `v<register>` for each instruction, given those of the reads."""
    dtypes = [compute_dtype(dtype) for dtype in read_dtypes]
    statements = []
    for instruction in body:
        op, dtype, registers = instruction
        operands = [f"v{register}" for register in registers]
        source, computed = dtypes[registers[-1]], compute_dtype(dtype)
        if op == "cast":
            expression = _render_cast(operands[0], source, computed)
        else:
            expression = render_op(op, source, operands)
        if is_rounded(instruction):
            macro = "round_result" if op in _ARITHMETIC else "round_to"
            expression = f"{macro}({dtype}, {expression})"
        statements.append(f"const {computed}_v v{len(dtypes)} = {expression};")
        dtypes.append(computed)
    return statements
