"""Copies that transpose, and products that pack a transposed matrix."""

import numpy as np
import pytest

import rabbet
from helpers import assert_close, exact, normal


@pytest.mark.parametrize("dtype", ["float32", "int32", "float64"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((131, 257), (1, 0)),
        ((3, 17, 5, 191), (0, 3, 2, 1)),
        ((2, 33, 7, 9, 19), (4, 2, 0, 3, 1)),
        ((1500, 15), (1, 0)),
    ],
)
def test_a_transposing_copy_keeps_every_bit(shape, axes, dtype):
    # Random bytes include NaNs with payloads, and subnormals.
    count = np.prod(shape) * np.dtype(dtype).itemsize
    x = np.frombuffer(np.random.default_rng(0).bytes(count), dtype).reshape(shape)
    copy = rabbet.jit(lambda x: rabbet.transpose(x[::-1], axes), executor="c")(exact(x))
    assert copy.numpy().tobytes() == x[::-1].transpose(axes).tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("depth", "columns"), [(3, 70), (17, 17), (531, 9), (531, 149)])
def test_a_product_with_a_transposed_matrix(depth, columns, dtype):
    a, b = normal(37, depth, dtype=dtype), normal(columns, depth, dtype=dtype)
    b[-1, -1], b[0, 1] = np.inf, np.nan
    actual = rabbet.jit(lambda a, b: a @ b.T, executor="c")(exact(a), exact(b))
    assert_close(actual, np.einsum("ik,jk->ij", a.astype("float64"), b))


def test_a_transposed_left_operand_whose_rows_clash_in_the_cache():
    a, b = normal(77, 512), normal(77, 601)
    actual = rabbet.jit(lambda a, b: a[:, :45].T @ b, executor="c")(a, b)
    assert_close(actual, a[:, :45].T.astype("float64") @ b)
