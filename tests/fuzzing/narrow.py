"""Products with quantized and 16-bit weights, decoded as Keras does it, against the eager ops."""

import numpy as np

import rabbet as rb
from fuzzing.common import assert_equal, tensors
from rabbet_kernels.ir.dtypes import NUMPY

_HALVES = "bfloat16", "float16"


def _unpacked(codes, per_byte, axis, length):
    bits, fields = 8 // per_byte, []
    for i in range(per_byte):
        field = (codes >> i * bits) & (1 << bits) - 1
        fields.append((field ^ 1 << bits - 1) - (1 << bits - 1) if codes.dtype == "int8" else field)
    shape = [-1 if i == axis else n for i, n in enumerate(codes.shape)]
    return rb.stack(fields, axis + 1).reshape(shape)[(slice(None),) * axis + (slice(length),)]


def _stored(dice, array):
    """The array or its transpose, and the function that gives the array back."""
    return (array.T.copy(), lambda x: x.T) if dice.chance(0.4) else (array, lambda x: x)


def _floats(dice, shape, dtype):
    stored = dice.pick("float32", *_HALVES)
    array, view = _stored(dice, dice.rng.normal(size=shape).astype(NUMPY[stored]))
    return [array], lambda w: view(w).astype(dtype)


def _integers(dice, shape, dtype):
    kind = "int8" if dtype == "int32" else dice.pick("int8", "uint8")
    per_byte, axis = 1 if dtype == "int32" else dice.pick(1, 2, 2, 4), dice.pick(0, 1)
    packed = [-(-n // per_byte) if i == axis else n for i, n in enumerate(shape)]
    array, view = _stored(dice, dice.rng.integers(0, 256, packed).astype(kind))
    if per_byte == 1:
        return [array], lambda codes: view(codes).astype(dtype)
    return [array], lambda codes: _unpacked(view(codes), per_byte, axis, shape[axis]).astype(dtype)


def _grouped(dice, shape, dtype):
    (codes,), decode = _integers(dice, shape, dtype)
    groups = np.arange(shape[0], dtype="int32") // dice.pick(7, 16, 32, 128, 128)
    table = groups[-1] + 1, shape[1]
    scales = dice.rng.uniform(0.001, 0.01, table).astype(NUMPY[dice.pick("float32", dtype)])
    scales, view = _stored(dice, scales)
    zeros = view(dice.rng.integers(0, 256, table).astype(codes.dtype)).copy()

    def weights(codes, scales, zeros, groups):
        scales, zeros = view(scales).astype(dtype), view(zeros)
        return rb.take(scales, groups, 0) * (
            decode(codes) - rb.take(zeros, groups, 0).astype(dtype)
        )

    return [
        codes,
        scales,
        zeros,
        dice.rng.permutation(groups) if dice.chance(0.3) else groups,
    ], weights


def _divided(dice, shape, dtype):
    arrays, decode = dice.pick(_integers, _grouped)(dice, shape, dtype)
    sizes = dice.pick((shape[0], 1), (shape[1],), (shape[1],), ())
    divisors = np.asarray(dice.rng.uniform(20, 40, sizes), NUMPY[dtype])
    return [*arrays, divisors], lambda *xs: decode(*xs[:-1]) / xs[-1]


def check(dice):
    dtype = dice.pick("int32", "float32", "float32", "float32", *_HALVES)
    shape = [dice.pick(32, 33, 64, 96, 128, 131, 192, 264) for _ in range(2)]
    if dice.chance(0.15):
        shape[dice.pick(0, 1)] = dice.pick(1100, 4200)
    form = _integers if dtype == "int32" else dice.pick(_floats, _integers, _grouped, _divided)
    arrays, weights = form(dice, shape, dtype)
    # The second is an input's gradient. The third has heads first, which no matrix describes.
    are_even = shape[0] % 2 == shape[1] % 2 == 0
    equations = ["td,dn->tn"] * 4 + ["td,nd->tn"] * 2 + ["td,hdn->thn"] * are_even
    equation, rows = dice.pick(*equations), dice.pick(1, 1, 1, 2, 3, 5, 8, 9, 17, 40)
    if "h" in equation:
        shape = dice.pick([2, shape[0] // 2, shape[1]], [2, shape[0], shape[1] // 2])
    matrix = weights(*tensors(*arrays)).reshape(shape)
    size = rows, matrix.shape[equation.split(",")[1].index("d")]
    x = (
        dice.rng.integers(-128, 128, size, "int8")
        if dtype == "int32"
        else dice.rng.normal(size=size).astype(NUMPY[dtype])
    )
    x, view = _stored(dice, x)

    def program(x, *arrays):
        y = rb.einsum(equation, view(x).astype(dtype), weights(*arrays).reshape(shape))
        return -y if dice.number % 2 else y

    inputs = tensors(x, *arrays)
    compiled, eager = rb.jit(program)(*inputs), program(*inputs)
    if dtype in _HALVES:
        # The weights are the very same, so only a sum next to a rounding boundary may differ.
        compiled, eager = (y.numpy().astype("float32") for y in (compiled, eager))
        assert np.mean(compiled != eager) <= 0.03 + 2 / eager.size
    assert_equal(compiled, eager, "compiled", {"int32": 0, "float32": 1e-5}.get(dtype, 1e-2))
