"""Products of halves, of int8 and of coded weights in any layout, against NumPy.

Scales are powers of two or have few bits, so that every sum is exact in any order.
"""

import functools

import numpy as np

import rabbet as rb
from fuzzing import attention, harness, kernels
from fuzzing.common import assert_all_agree, assert_equal, pulled_back, signs, tensors
from fuzzing.operands import disguised
from rabbet import nn
from rabbet.compiler.passes.narrow.primitive import narrow_matmul
from rabbet_kernels.ir.dtypes import HALVES, NUMPY
from rabbet_kernels.ir.narrow import COLUMNS, DEPTH, Coding


def _laid_out(dice, array):
    """What to pass, and a function that makes `array` of it as a view."""
    last, turned = array.ndim - 1, np.swapaxes(array, -1, max(-2, -array.ndim))
    bordered = np.pad(array, [(0, 0)] * last + [(1, 2)])
    stored, view = dice.pick(
        *[(array, lambda x: x)] * 3,
        *[(turned, lambda x: rb.swapaxes(x, -1, max(-2, -x.ndim)))] * 3,
        (bordered, lambda x: x[..., 1:-2]),
        (np.repeat(array, 2, last), lambda x: x[..., ::2]),
        (np.flip(array, max(last - 1, 0)), lambda x: rb.flip(x, max(last - 1, 0))),
    )
    return np.ascontiguousarray(stored), view


def _shape(dice):
    def some():
        return dice.pick(1, 2, 3, 7, 16, 17, 33, 70, 131)

    return dice.pick(
        *[(some(), some(), some())] * 4,
        (dice.pick(13, 50), dice.pick(385, 771, 1601), dice.pick(5, 40, 150)),
        (dice.pick(9, 100), dice.pick(2, 40), dice.pick(300, 1100)),
        (dice.pick(400, 800), dice.pick(30, 390), dice.pick(17, 130, 700)),
    )


def _packed(codes, coding, dtype):
    bits, last = 8 // coding.per_byte, codes.swapaxes(coding.packed_axis, -1)
    last = np.pad(last, [(0, 0)] * (last.ndim - 1) + [(0, -last.shape[-1] % coding.per_byte)])
    fields = last.reshape(*last.shape[:-1], -1, coding.per_byte) % (1 << bits)
    packed = (fields << bits * np.arange(coding.per_byte)).sum(-1)
    return packed.astype("uint8").view(dtype).swapaxes(coding.packed_axis, -1)


def _coded_weights(dice, shape):
    """A coding, its operands, and the weights that they stand for."""
    axes = DEPTH, COLUMNS
    dtype, per_byte = dice.pick("float32", "float32", *HALVES), dice.pick(1, 2, 2, 4)
    packed_axis = dice.choice(axes) if per_byte > 1 else COLUMNS
    coding = Coding(dtype, per_byte, packed_axis, dice.pick(None, *axes), dice.chance(0.3))
    byte, levels = dice.pick("int8", "uint8"), 1 << 8 // per_byte

    def rounded(x):
        return x.astype(NUMPY[dtype]).astype("float32")

    def codes_of(shape):
        return dice.rng.integers(0, levels, shape) - (levels // 2 if byte == "int8" else 0)

    weights = codes_of(shape)
    operands = [_packed(weights, coding, byte)]
    if (axis := coding.grouped_axis) is not None:
        groups = np.arange(shape[axis]) // dice.pick(3, 32, 128) + np.zeros((*shape[:-2], 1), int)
        groups = dice.rng.permuted(groups, axis=-1) if dice.chance(0.3) else groups
        table = list(shape)
        table[axis] = groups.max() + 1
        scales, zeros = dice.rng.integers(1, 6, table) / 4, codes_of(table)
        operands += scales.astype(NUMPY[dice.pick(dtype, "float32")]), zeros.astype(byte), groups
        index = np.expand_dims(groups, COLUMNS if axis == DEPTH else DEPTH)
        scales, zeros = (np.take_along_axis(x, index, axis) for x in (scales, zeros))
        weights = rounded(rounded(weights - zeros) * scales)
    if coding.has_divisors:
        sizes = dice.pick((shape[-2], 1), (1, shape[-1]))
        divisors = 2.0 ** dice.rng.integers(-1, 2, (*shape[:-2], *sizes))
        operands.append(divisors.astype(NUMPY[dtype]))
        weights = weights / divisors
    return coding, operands, weights


def _floats_to_round(dice, shape):
    dtype, codes = dice.choice(HALVES), dice.integers(shape, most=5000)
    return Coding(dtype), [codes], codes.astype(NUMPY[dtype])


def _bytes(dice, shape):
    codes = dice.rng.integers(-128, 128, shape, "int8")
    if dice.chance(0.2):  # Instructions that saturate fail here.
        codes[:] = -128
    return Coding("int32"), [codes], codes


def check_weights(dice, kinds=(_coded_weights, _coded_weights, _bytes, _floats_to_round)):
    batch, (rows, depth, columns) = dice.pick((), (), (2,)), _shape(dice)
    coding, operands, weights = dice.choice(kinds)(dice, (*batch, depth, columns))
    if coding.dtype == "int32":
        _, (a,), _ = _bytes(dice, (*batch, rows, depth))
    else:
        a = dice.integers((*batch, rows, depth), NUMPY[dice.pick(coding.dtype, "float32")], most=1)
    arrays, views = zip(*(_laid_out(dice, x) for x in (a, *operands)))
    bias = dice.integers(columns) if dice.chance(0.5) else None

    def finished(c):
        return c if bias is None else c.astype("float32") + bias

    def program(*arrays):
        operands = (view(x) for view, x in zip(views, arrays))
        return finished(narrow_matmul(*operands, coding=coding, columns=columns))

    expected = (a.astype("float64") @ weights.astype("float64")).astype(coding.sum_dtype)
    assert_equal(rb.jit(program)(*tensors(*arrays)), finished(expected), "compiled")


def check_bytes(dice):
    check_weights(dice, [_bytes])


def _large_product(dice):
    rows, depth, columns = _shape(dice)
    return rb.matmul, (rows, depth), (depth, columns)


def _pooling(dice):
    shape = dice.pick(1, 3), dice.randint(4, 9), dice.randint(4, 9), dice.pick(3, 8, 16, 48)
    pool, options = dice.pick(
        (nn.max_pool, {"size": dice.pick(2, 3), "padding": dice.pick("same", "valid")}),
        (nn.average_pool, {"size": dice.pick(2, (1, 4))}),
    )
    return functools.partial(pool, strides=dice.pick(1, 2, 3, 4), **options), shape


def check_halves(dice, dtypes=HALVES):
    op, *shapes = dice.pick(_large_product, _large_product, _pooling, *kernels.PRODUCTS)(dice)
    dtype = dice.choice(dtypes)
    arrays, views = zip(*(disguised(dice, shape, dtype, most=1) for shape in shapes))
    # A view's own gradient would add up halves, in an order that matters.
    program = pulled_back(op, signs(dice))

    def on_views(*arrays):
        return program(*(view(x) for view, x in zip(views, arrays)))

    with harness.multiplying_pairs(dice.chance(0.6)):
        assert_all_agree(on_views, tensors(*arrays))


def check(dice):
    if dice.chance(0.1):
        attention.check(dice, dtype=dice.choice(HALVES))
    elif dice.chance(0.1):
        kernels.check_sparse_gradients(dice, HALVES)
    else:
        dice.pick(check_weights, check_weights, check_halves)(dice)
