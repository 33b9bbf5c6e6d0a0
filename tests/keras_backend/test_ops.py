"""The plug-in's ops against NumPy and SciPy, eagerly and compiled."""

import numpy as np
import pytest
import scipy.special
from keras import ops

import rabbet
from helpers import assert_close, normal

A, B = normal(3, 4), normal(3, 4, seed=1)
INTS = np.array([[12, -18, 0, 7], [8, 27, 5, 0]], "int32")
SPECIAL = np.array([0.0, -0.0, 1.5, -2.5, np.inf, -np.inf, np.nan], "float32")

# Each is written once, for a module `m` that is keras.ops or NumPy.
LIKE_NUMPY = {
    "creation": lambda m, a, b: (
        m.eye(3, 4, 1),
        m.tri(3, 4, -1),
        m.tril(a),
        m.triu(a, 1),
        m.full_like(a, 2),
    ),
    "ranges": lambda m, a, b: (
        m.arange(1, 9, 3),
        m.linspace(a[0], b[0], 5, axis=1),
        m.meshgrid(a[0], b[:, 0]),
    ),
    "logarithms": lambda m, a, b: (
        m.log2(abs(a)),
        m.log10(abs(a)),
        m.logaddexp(a, b),
        m.logaddexp2(a, b),
    ),
    "rounding": lambda m, a, b: (
        m.round(a, 2),
        m.trunc(3 * a),
        m.clip(a, -0.5, b),
        m.ldexp(a, INTS[1]),
    ),
    "closeness": lambda m, a, b: (m.isclose(a, a + b * 1e-5), m.logical_xor(a > 0, b > 0)),
    "statistics": lambda m, a, b: (
        m.var(a, 0),
        m.std(a),
        m.average(a, 1, abs(b[0])),
        m.count_nonzero(a > 0, 1),
    ),
    "extremes": lambda m, a, b: (
        m.max(a, 1, initial=0.5),
        m.min(a[:0], 0, initial=2.0),
        m.cumsum(a),
    ),
    "joining": lambda m, a, b: (m.append(a, b), m.split(a, [1, 3], 1), m.split(a, [3, 1], 1)),
    "repeating": lambda m, a, b: (m.tile(a, (2, 1, 3)), m.repeat(a, [2, 0, 1], 0), m.repeat(a, 2)),
    "rolling": lambda m, a, b: (m.roll(a, 5), m.roll(a, (1, -2), (0, 1))),
    "padding": lambda m, a, b: (
        m.pad(a, ((1, 2), (0, 3)), "reflect"),
        m.pad(a, ((1, 1), (2, 0)), constant_values=7),
    ),
    "diagonals": lambda m, a, b: (m.diag(a, 1), m.diag(a[0], -2), m.diagonal(a, -1)),
    "products": lambda m, a, b: (m.dot(a, b.T), m.outer(a, b[0]), m.tensordot(a, b, ([0], [0]))),
    "norms": lambda m, a, b: [
        m.linalg.norm(a, o, x) for o, x in ((None, None), (1, 0), (3, 1), (np.inf, (0, 1)))
    ],
    "divisors": lambda m, a, b: (m.gcd(INTS[0], INTS[1]), m.lcm(INTS[0], INTS[1])),
}


@pytest.mark.parametrize("name", LIKE_NUMPY)
def test_like_numpy(name, executor):
    function = LIKE_NUMPY[name]
    assert_close(rabbet.jit(lambda a, b: function(ops, a, b))(A, B), function(np, A, B))


@pytest.mark.parametrize("name", ["signbit", "isinf", "isposinf", "isneginf", "nan_to_num"])
def test_special_values(name):
    np.testing.assert_array_equal(getattr(ops, name)(SPECIAL), getattr(np, name)(SPECIAL))


def test_nextafter():
    a, b = np.meshgrid(SPECIAL, SPECIAL)
    np.testing.assert_array_equal(ops.nextafter(a, b), np.nextafter(a, b))


def test_special_functions():
    a, x = np.meshgrid(np.float32([0.01, 1, 7.5, 900]), np.float32([0, 1e-3, 2, 60, 910, np.inf]))
    assert_close(ops.gammainc(a, x), scipy.special.gammainc(a, x), 1e-6)
    y = np.float32([-1, -0.9999999, -0.3, 0, 1e-20, 0.99, 1, 2])
    np.testing.assert_allclose(ops.erfinv(y), scipy.special.erfinv(y.astype("float64")), 1e-6)


ACTIVATIONS = {
    "leaky_relu": lambda x: np.maximum(x, 0.2 * x),
    "selu": lambda x: 1.05070099 * np.where(x > 0, x, 1.67326324 * np.expm1(x)),
    "celu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "log_sigmoid": scipy.special.log_expit,
    "hard_silu": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "sparse_sigmoid": lambda x: np.clip(x / 2 + 0.5, 0, 1),
    "glu": lambda x: x[:, :2] * scipy.special.expit(x[:, 2:]),
    "hard_tanh": lambda x: np.clip(x, -1, 1),
    "tanh_shrink": lambda x: x - np.tanh(x),
    "soft_shrink": lambda x: x - np.clip(x, -0.5, 0.5),
    "hard_shrink": lambda x: x * (abs(x) > 0.5),
    "sparse_plus": lambda x: np.select([x < -1, x < 1], [0, (x + 1) ** 2 / 4], x),
    "softsign": lambda x: x / (1 + abs(x)),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(name):
    assert_close(getattr(ops, name)(3 * A), ACTIVATIONS[name](3 * A))


def test_sparsemax():
    assert_close(ops.sparsemax(np.array([0.1, 1.1, 0.9, -3])), np.array([0, 0.6, 0.4, 0]))


def test_counting_and_ranking(executor):
    def function(ids, scores):
        sums = ops.segment_sum(scores[0], ids - 1, 2)
        return (
            ops.bincount(ids, minlength=4),
            sums,
            ops.top_k(scores, 2),
            ops.in_top_k(ids[:1], scores, 1),
        )

    ids, scores = np.array([2, 0, 2, 1]), np.array([[1.0, 5, 5, 2]])
    expected = [1, 1, 2, 0], [2, 6], [[5, 5]], [[1, 2]], [True]
    assert_close(rabbet.jit(function)(ids, scores), list(map(np.array, expected)))


def test_slices_at_traced_positions(executor):
    def function(x, i):
        return ops.slice(x, (i, 1), (2, -1)), ops.slice_update(x, (i, 2), -x[:2, :2])

    updated = A.copy()
    updated[1:, 2:] = -A[:2, :2]
    assert_close(rabbet.jit(function)(A, np.int32(1)), (A[1:, 1:], updated))
    with pytest.raises(rabbet.BoundsError):
        rabbet.jit(function)(A, np.int32(2))


def test_loops(executor):
    def function(x, n):
        counted = ops.fori_loop(1, n, lambda i, v: v * i, x)
        doubled = ops.while_loop(lambda v, k: k < n, lambda v, k: (2 * v, k + 1), [x, 0], 3)[0]
        slope = ops.grad(lambda v: ops.fori_loop(0, 2, lambda i, v: v * v, v))(x)
        return counted, doubled, slope, ops.map(ops.sum, x)

    assert_close(rabbet.jit(function)(A, np.int32(5)), (24 * A, 8 * A, 4 * A**3, A.sum(1)))
