"""Products whose first operand is largely zeros, which zeros.h leaves out."""

import numpy as np
import pytest

import rabbet
from fuzzing import harness
from helpers import assert_close, normal
from rabbet import nn
from rabbet.runtime import devices
from rabbet_kernels.cpu.device import CpuDevice
from rabbet_kernels.ir.dtypes import HALVES, NUMPY


def sparse(*shape):
    return normal(*shape) * (normal(*shape, seed=1) > 0.6)


def on_c(function, *args):
    return rabbet.jit(function, executor="c")(*args)


def each_layout(a, b):
    """With either operand transposed, and with b prepared."""
    weight = rabbet.Variable(b)
    products = on_c(
        lambda a, b, a_t, b_t: [a @ b, a_t.T @ b, a @ b_t.T], a, b, a.T.copy(), b.T.copy()
    )
    return [np.asarray(c) for c in (*products, on_c(lambda a: a @ weight, a))]


SHAPES = [(60, 64, 128), (301, 100, 160), (97, 33, 333), (150, 900, 192), (1000, 130, 256)]


@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
def test_a_row_has_the_same_sums_among_sparse_rows_as_among_dense_ones(rows, depth, columns):
    a, b, dense = sparse(rows, depth), normal(depth, columns), normal(rows, depth, seed=2)
    a[7], dense[::9] = 0, a[::9]
    for skipping, plain in zip(each_layout(a, b), each_layout(dense, b)):
        assert_close(skipping, a.astype("float64") @ b)
        np.testing.assert_array_equal(skipping[::9], plain[::9])


@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
@pytest.mark.parametrize("half", HALVES)
def test_sums_of_halves_are_rounded_once(rows, depth, columns, half):
    a, b = np.round(8 * sparse(rows, depth)), np.round(8 * normal(depth, columns))
    with harness.multiplying_pairs(False):
        results = each_layout(a.astype(NUMPY[half]), b.astype(NUMPY[half]))
    for found in results:
        np.testing.assert_array_equal(found, (a @ b).astype(NUMPY[half]), strict=True)


@pytest.mark.parametrize("l1_bytes", [4 << 10, 64 << 10])
def test_the_size_of_the_cache_changes_no_sum(l1_bytes, monkeypatch):
    a, b = sparse(150, 300), normal(300, 256)
    expected = each_layout(a, b)
    device = CpuDevice(target=devices.cpu().target._replace(l1_bytes=l1_bytes))
    monkeypatch.setattr(devices, "cpu", lambda: device)
    np.testing.assert_array_equal(each_layout(a, b), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_zeros_are_skipped_only_where_they_are_many(dtype):
    """Only a sum that has underflowed to -0.0 tells: a further term of 0.0 would clear its sign."""
    b = np.full((64, 1024), 1e-19, NUMPY[dtype])
    for a, is_skipped in ((sparse(256, 64), True), (normal(256, 64), False)):
        a[100], a[100, :2] = 0, (1.5e-19, -1.6e-19)
        with harness.multiplying_pairs(False):  # Pairs skip nothing.
            found = each_layout(a.astype(b.dtype), b)
        assert [np.signbit(c[100, 0]) for c in found] == [is_skipped] * 4


@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
@pytest.mark.parametrize("value", [np.inf, np.nan])
@np.errstate(invalid="ignore")
def test_zero_times_what_is_not_finite_is_still_nan(rows, depth, columns, value):
    a, b = sparse(rows, depth), normal(depth, columns)
    b[-1, -1], b[0, columns // 2], a[-1, 3] = value, value, value
    expected = np.einsum("ik,kj->ij", a.astype("float64"), b.astype("float64"))
    assert_close(each_layout(a, b), [expected] * 4)


@pytest.mark.parametrize("activation", [nn.relu, nn.sigmoid])
def test_an_epilogue_follows_each_strip(activation):
    def layer(x, kernel, bias, residual):
        return activation(x @ kernel + bias + residual)

    arrays = sparse(400, 420), normal(420, 301), normal(301), normal(400, 301)
    assert_close(on_c(layer, *arrays), layer(*map(rabbet.tensor, arrays)))


@pytest.mark.parametrize(
    ("size", "channels", "options"),
    [(1, 72, {"strides": 2}), (3, 40, {"strides": 2}), (3, 35, {"dilation": 2}), (2, 9, {})],
)
def test_convolution_and_its_gradients(size, channels, options):
    def passes(x, kernel):
        def objective(x, kernel):
            y = nn.conv(x, kernel, padding="same", **options)
            return (y * sparse(*y.shape)).sum(), y

        return rabbet.grad(objective, (0, 1), has_aux=True)(x, kernel)

    arrays = sparse(3, 17, 15, channels), normal(size, size, channels, 144)
    assert_close(
        on_c(passes, *arrays),
        passes(*(rabbet.tensor(x, "float64") for x in arrays)),
        any_dtype=True,
    )
