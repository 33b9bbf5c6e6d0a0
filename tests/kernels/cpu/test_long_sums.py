"""Equal terms all round the same way, so a float32 total of a million of them is 1% off."""

import numpy as np
import pytest

import rabbet
from helpers import assert_close, exact, normal
from rabbet import nn
from rabbet_kernels.cuda import products

TENTH = float(np.float32(0.1))


def tenths(*shape):
    return np.full(shape, TENTH, "float32")


def assert_total(actual, expected):
    np.testing.assert_allclose(np.asarray(actual, "float64"), expected, rtol=4e-5)


@pytest.fixture
def length(executor):
    return 70_001 if executor == "cuda" else 1_000_003  # The emulator is slow.


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 3), (2, 64), (13, 2)])
def test_products(rows, columns, length):
    depth = length // (8 if columns == 64 else 1)

    def both_layouts(a, b, a_t, b_t):
        return a @ b, a @ b_t.T, a_t.T @ b, rabbet.stack([a, a]) @ b

    shapes = (rows, depth), (depth, columns), (depth, rows), (columns, depth)
    for product in rabbet.jit(both_layouts)(*(tenths(*shape) for shape in shapes)):
        assert_total(product, depth * TENTH**2)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_every_part_of_a_split_product_is_counted_once(dtype, executor, monkeypatch):
    monkeypatch.setattr(products, "_MAX_DEPTH", 9000)
    a, b = (np.sign(normal(*shape)).astype(dtype) for shape in ((2, 3, 33_333), (5, 33_333)))
    results = rabbet.jit(lambda a, b: (a @ b.T, a[1] @ b.T, a[0, :, ::-1] @ b.T[::-1]))(a, b)
    expected = a.astype("float64") @ b.T
    assert_close(results, (expected, expected[1], expected[0]), 0, any_dtype=True)


@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (2, 2), (4, 2)])
def test_the_gradient_of_a_kernel(channels, groups, length):
    gradient = rabbet.grad(lambda kernel, x: nn.conv(x, kernel).sum())
    kernel = tenths(2, channels // groups, channels)
    assert_total(rabbet.jit(gradient)(kernel, tenths(1, length, channels)), (length - 1) * TENTH)


@pytest.mark.parametrize("columns", [1, 3])
def test_cumsum(columns, length):
    sums = rabbet.jit(lambda x: rabbet.cumsum(x, 0))(tenths(length, columns))
    assert_total(sums, TENTH * np.arange(1, length + 1)[:, None].repeat(columns, 1))


def test_a_long_cumsum_keeps_its_columns_apart(executor):
    x = normal(2, 1100, 515 if executor == "c" else 5)
    assert_close(rabbet.jit(lambda x: rabbet.cumsum(x, 1))(x), x.cumsum(1, "float64"), 1e-7)


@pytest.mark.parametrize(("rows", "columns"), [(3, 9), (1 << 18, 1)])
def test_many_updates_of_a_few_rows(rows, columns, length):
    ids = np.arange(length // 4) % 2 * (rows // 2)
    ids[::3] = np.random.default_rng(0).integers(rows, size=len(ids[::3]))
    add = rabbet.jit(lambda table, ids, updates: rabbet.update(table, [ids], updates, add=True))
    totals = add(tenths(rows, columns), ids, tenths(len(ids), columns))
    counts = 1 + np.bincount(ids, minlength=rows)
    assert_total(totals, TENTH * counts[:, None].repeat(columns, 1))


def test_a_long_scatter_keeps_its_slices_and_columns_apart(executor):
    ids, x, weights = np.arange(3000) ** 2 % 7, normal(3, 7, 19), normal(3, 3000, 19)
    gradient = rabbet.jit(rabbet.grad(lambda x: (x[:, ids] * weights).sum()))(x)
    assert_close(gradient, np.einsum("onc,nr->orc", weights, np.eye(7)[ids]), 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_average_pooling_over_a_huge_window(dtype, executor):
    x = exact(tenths(1, 150, 151, 2).astype(dtype))
    assert_total(rabbet.jit(lambda x: nn.average_pool(x, 150, strides=1))(x), float(x[0, 0, 0, 0]))


def test_a_sum_over_axes_that_do_not_lie_together(length):
    total = rabbet.jit(lambda x: x[:, 1:].sum((0, 1)))(tenths(8, length // 8, 4))
    assert_total(total, 8 * (length // 8 - 1) * TENTH)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_are_rounded_once(dtype, executor):
    def sums(x, ids):
        added = rabbet.update(x[:1] * 0, [ids], x, add=True)
        return x.sum(), rabbet.cumsum(x, 0)[-1], x @ (x * 0 + 1), added[0]

    x = rabbet.tensor(np.full(1 << 15, 0.25), dtype)
    assert [float(total) for total in rabbet.jit(sums)(x, np.zeros(1 << 15, "int32"))] == [8192] * 4
