"""Lookups, their gradients and sorting, at sizes that reach each form of their kernels."""

import numpy as np
import pytest

import rabbet
from fuzzing.common import Dice
from helpers import normal
from rabbet import nn
from rabbet.runtime import devices
from rabbet_kernels.errors import BoundsError

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("gpu")]


def small_integers(*shape, dtype="float32"):
    return np.round(2 * normal(*shape)).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int8"])
def test_rows_of_any_width_and_alignment(dtype):
    ids, widths = np.arange(40) ** 2 % 7, (1, 6, 12, 32)
    flat = small_integers(2 * 7 * 32 + 32, dtype=dtype)

    def tables(flat):
        return [flat[i : i + 2 * 7 * n].reshape(2, 7, n) for n in widths for i in (0, 2)]

    found = rabbet.jit(lambda flat: [rabbet.take(x, ids, 1) for x in tables(flat)])(flat)
    for rows, table in zip(found, tables(flat), strict=True):
        np.testing.assert_array_equal(rows, table[:, ids])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "counts", [(640,), (128, 0, 256, 1), (1, 127, 129, 300, 3), (5, 255, 1, 250)], ids=str
)
def test_long_runs_of_an_id_may_start_and_end_anywhere_in_a_chunk(counts, dtype):
    ids = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))
    table, weights = small_integers(2, 5, 8, dtype=dtype), small_integers(2, len(ids), 8)
    gradient = rabbet.jit(rabbet.grad(lambda x: (x[:, ids] * weights).sum()))(table)
    np.testing.assert_array_equal(gradient, np.einsum("onc,nr->orc", weights, np.eye(5)[ids]))


@pytest.mark.parametrize("shape", [(129,), (1025,), (3, 171)])
def test_warps_sort_as_single_threads_do(shape, monkeypatch):
    x = np.round(3 * normal(*shape))
    x[..., ::97] = np.nan
    expected = np.argsort(x, kind="stable")
    np.testing.assert_array_equal(rabbet.jit(rabbet.argsort)(x), expected)
    gpu = devices.gpu(0)
    monkeypatch.setattr(gpu, "kernels", gpu.without(["indexing"]).kernels)
    np.testing.assert_array_equal(rabbet.jit(lambda x: rabbet.argsort(x))(x), expected)


@pytest.mark.parametrize("count", [2500, 9000])
def test_the_first_bad_id_is_named_by_one_block_or_by_many(count):
    ids = np.zeros(count, "int32")
    ids[[1023, 1024, count - 1]] = 7, 8, 9
    with pytest.raises(BoundsError, match="id 7 "):
        rabbet.jit(nn.embedding)(normal(5, 1), ids)


@pytest.mark.parametrize("seed", range(8))
def test_random_updates_with_a_few_frequent_ids(seed):
    dice = Dice(seed)
    count, width, is_added = dice.randint(1, 1500), dice.pick(1, 3, 4), dice.chance(0.8)
    ids = np.minimum(dice.rng.zipf(dice.pick(1.2, 2.0), count), 50).astype("int32") - 1
    expected, rows = dice.integers((50, width)), dice.integers((count, width))
    actual = rabbet.jit(lambda x, ids, rows: rabbet.update(x, [ids], rows, add=is_added))(
        expected.copy(), ids, rows
    )
    for i, row in zip(ids, rows):
        expected[i] = expected[i] + row if is_added else row
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("is_added", [False, True])
def test_an_update_of_one_row(is_added):
    table, row = small_integers(5, 8), small_integers(1, 8) + 1
    update = rabbet.jit(lambda x, ids: rabbet.update(x, [ids], row, add=is_added))
    actual = update(table.copy(), np.array([3], "int32"))
    table[3] = row + is_added * table[3]
    np.testing.assert_array_equal(actual, table)
