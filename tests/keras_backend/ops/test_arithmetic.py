"""Ranges, padding, 16-bit floats, and derivatives where a composition changes branch."""

import numpy as np
import optree
import pytest
from keras import ops

import rabbet
from helpers import assert_close, exact, normal


def both_ways(function, *args):
    tensors = optree.tree_map(exact, args)
    return function(*tensors), rabbet.jit(function)(*tensors)


@pytest.mark.parametrize("dtype", ["int32", "float32", "float16"])
@pytest.mark.parametrize(
    ("start", "stop", "num", "endpoint"),
    [(0, 100, 101, True), (98, -49, 50, True), (0, 49, 49, False), (-7, 3, 4, True)],
)
def test_linspace_gives_numpys_very_values(start, stop, num, endpoint, dtype):
    expected = np.linspace(start, stop, num, endpoint, dtype=dtype)
    for points in both_ways(
        lambda a, b: ops.linspace(a, b, num, endpoint, dtype=dtype), start, stop
    ):
        np.testing.assert_array_equal(points, expected, strict=True)


def test_linspace_at_its_limits():
    assert ops.linspace(2**24 + 1, 2**24 + 5, 3, dtype="int32").tolist()[1] == 2**24 + 3
    assert ops.linspace(np.float16(-6e4), np.float16(6e4), 3).tolist() == [-6e4, 0, 6e4]
    assert ops.linspace(0.1, 0.1, 30).tolist() == [np.float32(0.1)] * 30
    assert [ops.linspace(2, 5, num).tolist() for num in (0, 1)] == [[], [2]]
    assert np.isnan(ops.linspace(2, 5, 1, retstep=True)[1])
    with pytest.raises(ValueError, match="not -1"):
        ops.linspace(0, 1, -1)


def test_ranges_of_powers_hit_the_whole_numbers():
    tens, twos = [10**n for n in range(10)], [2**n for n in range(21)]
    for points in both_ways(lambda a, b: ops.logspace(a, b, 10, dtype="int32"), 0, 9):
        assert points.tolist() == tens
    for points in both_ways(lambda a, b: ops.geomspace(a, b, 21), -1, -(2**20)):
        assert (-points).tolist() == twos
    assert ops.logspace(0, 20, 21, base=2).tolist() == twos


@pytest.mark.parametrize("widths", [((1, 2), (2, 1)), ((1, 1), (0, 0)), ((0, 0), (0, 0))])
@pytest.mark.parametrize("values", [7, [7], (7, 9), [(7, 9)], [[7], [9]], ((1, 2), (3, 4))])
def test_pad_takes_its_values_as_numpy_does(widths, values):
    x = normal(2, 2)
    expected = np.pad(x, widths, constant_values=values)
    assert_close(ops.pad(x, widths, constant_values=values), expected)
    traced = rabbet.jit(lambda x, v: ops.pad(x, widths, constant_values=v), executor="numpy")
    assert_close(traced(x, np.array(values)), expected)


def test_pad_takes_a_colour_for_the_last_axis():
    padded = ops.pad(np.zeros((1, 3)), ((1, 0), (0, 0)), constant_values=[1, 2, 3])
    assert padded.tolist() == [[1, 2, 3], [0, 0, 0]]


def distances(x):
    return np.linalg.norm(x[:, None] - x, axis=-1)


# Each result is of the size of its input, or is a ratio.
SCALE_FREE = {
    "norm": (ops.norm, np.linalg.norm),
    "norm of order 9": (lambda x: ops.norm(x, 9, 1), lambda x: np.linalg.norm(x, 9, 1)),
    "norm of order -3": (lambda x: ops.norm(x, -3, 1), lambda x: np.linalg.norm(x, -3, 1)),
    "std": (ops.std, np.std),
    "nanstd": (ops.nanstd, np.nanstd),
    "corrcoef": (ops.corrcoef, np.corrcoef),
    "cdist": (lambda x: ops.cdist(x, x), distances),
    "hypot": (lambda x: ops.hypot(x, x), lambda x: np.hypot(x, x)),
    "average": (lambda x: ops.average(x, 1, abs(x)), lambda x: np.average(x, 1, abs(x))),
    "squareplus": (ops.squareplus, lambda x: (x + np.sqrt(x * x + 4)) / 2),
}


@pytest.mark.parametrize("name", SCALE_FREE)
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("float16", 3e3), ("float16", 1e-4), ("bfloat16", 1e25), ("bfloat16", 1e-25)],
)
def test_a_square_that_leaves_16_bits_spoils_no_result(name, dtype, scale):
    function, oracle = SCALE_FREE[name]
    x = (scale * normal(3, 8)).astype(dtype)
    expected = oracle(x.astype("float64"))
    for result in both_ways(function, x):
        assert result.dtype == dtype
        unit = np.abs(expected).max()
        assert_close(np.asarray(result, "float64") / unit, expected / unit, 1e-2)


MANY = 70_000  # More than float16 can count.
LONG_SUMS = {
    "nanmean": (ops.nanmean, np.nanmean),
    "nanvar": (ops.nanvar, np.nanvar),
    "cov": (ops.cov, np.cov),
    "trapezoid": (lambda x: ops.trapezoid(x * 9e3, dx=1e-5), lambda x: np.trapezoid(x) * 0.09),
    "segment_sum": (
        lambda x: ops.segment_sum(x / 8, ops.zeros(MANY, "int32"), 1),
        lambda x: x.sum(keepdims=True) / 8,
    ),
    "einsum": (lambda x: ops.einsum("i,i,j->j", x, x, x[:2] / 99), lambda x: x @ x * x[:2] / 99),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_a_sum_that_leaves_float16_spoils_no_result(name):
    function, oracle = LONG_SUMS[name]
    x = (2 + normal(MANY)).astype("float16")
    for result in both_ways(function, x):
        assert result.dtype == "float16"
        assert_close(result, oracle(x.astype("float64")), 2e-3)


def test_float16_products_that_cancel_and_certain_predictions():
    a, b = np.float16([300, 301, 0]), np.float16([302, 303, 0])
    assert ops.cross(a, b).tolist() == [0, 0, -2]
    sure = np.float16([0, 1])
    assert_close(ops.binary_crossentropy(sure, sure), np.zeros(2), 1e-3)
    assert float(ops.categorical_crossentropy(sure, np.float16([-4e4, 4e4]), True)) == 0


@pytest.mark.parametrize(
    ("function", "slope"),
    [(ops.arcsinh, 1e-3), (ops.arccosh, 1e-3), (lambda x: ops.arctan2(x, 1e3), 5e-4)],
)
def test_a_float16_slope_survives_a_large_square(function, slope):
    assert float(rabbet.grad(function)(np.float16(1e3))) == pytest.approx(slope, 1e-2)


# A smooth function, and its first two derivatives at 0.
AT_ZERO = {
    "logaddexp": (lambda x: ops.logaddexp(x, 0.0), 0.5, 0.25),
    "logaddexp, second": (lambda x: ops.logaddexp(3.0, x + 3), 0.5, 0.25),
    "logaddexp, both": (lambda x: ops.logaddexp(x, -x), 0, 1),
    "logaddexp2": (lambda x: ops.logaddexp2(x, 0.0), 0.5, np.log(2) / 4),
    "logsumexp": (lambda x: ops.logsumexp(ops.stack([x, 0.0])), 0.5, 0.25),
    "softplus": (ops.softplus, 0.5, 0.25),
    "log_sigmoid": (ops.log_sigmoid, 0.5, -0.25),
    "squareplus": (ops.squareplus, 0.5, 0.25),
    "binary_crossentropy": (lambda x: ops.binary_crossentropy(1.0, x, True), -0.5, 0.25),
    "hypot": (lambda x: ops.hypot(x, 2.0), 0, 0.5),
    "norm": (lambda x: ops.norm(ops.stack([x, 2.0])), 0, 0.5),
    "sinc": (ops.sinc, 0, -(np.pi**2) / 3),
    "sinc, nearby": (lambda x: ops.sinc(x + 1e-4), -1e-4 * np.pi**2 / 3, -(np.pi**2) / 3),
    "arcsinh": (ops.arcsinh, 1, 0),
    "i0": (ops.i0, 0, 0.5),
}


@pytest.mark.parametrize("name", AT_ZERO)
def test_a_smooth_function_has_no_kink_where_its_formula_changes(name):
    function, *expected = AT_ZERO[name]
    slope = rabbet.grad(function)
    for found in both_ways(lambda x: (slope(x), rabbet.grad(slope)(x)), np.float32(0)):
        assert_close(found, expected, any_dtype=True)


def test_logaddexp_of_infinities_and_nan():
    a, b = np.meshgrid(*[np.float32([-np.inf, -3e38, 0, 3e38, np.inf, np.nan])] * 2)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(ops.logaddexp(a, b), np.logaddexp(a, b), 1e-6)
        np.testing.assert_allclose(ops.logaddexp2(a, b), np.logaddexp2(a, b), 1e-6)


def test_float16_vectors_of_any_length_are_normalized():
    x = np.float16([[300, 400], [3e-4, 4e-4], [0, 0]])
    for result in both_ways(ops.normalize, x):
        assert result.dtype == "float16"
        assert_close(result, np.array([[0.6, 0.8], [0.6, 0.8], [0, 0]]), 1e-3)
