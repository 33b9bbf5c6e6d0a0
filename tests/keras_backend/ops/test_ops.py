"""Every function of `keras.ops`: its values and gradients, eagerly and compiled."""

import inspect
from functools import partial

import keras
import numpy as np
import optree
import pytest
import scipy.special
from keras import ops

import rabbet
from helpers import assert_close, exact, normal
from op_table import ROWS

FUNCTIONS = {
    name: function
    for module in (ops, ops.image, ops.linalg, ops.nn, ops.numpy)
    for name, function in vars(module).items()
    if inspect.isfunction(function)
}
SPECIAL = np.array([0.0, -0.0, 1.5, -2.5, np.inf, -np.inf, np.nan], "float32")


def function_of(key):
    return FUNCTIONS[key.split()[0].rstrip(",")]


def floats_in(row):
    return [i for i, x in enumerate(row.inputs) if x.dtype == "float64"]


def scalar_of(results):
    """Every finite float among the results, each with a weight of its own."""
    total = rabbet.tensor(0.0)
    for i, y in enumerate(optree.tree_leaves(results)):
        if isinstance(y, rabbet.Tensor) and ("float" in y.dtype or "complex" in y.dtype):
            y = abs(y + 1 + 2j) if "complex" in y.dtype else y
            total += rabbet.where(rabbet.isfinite(y), y * normal(*y.shape, seed=i), 0).sum()
    return total


def with_gradients(key):
    """A function of the row's inputs that gives (gradients, results)."""
    row = ROWS[key]

    def objective(*inputs):
        results = row.call(function_of(key), *inputs)
        return scalar_of(results), results

    if not row.has_gradient:
        return lambda *inputs: ((), objective(*inputs)[1])
    return rabbet.grad(objective, floats_in(row), has_aux=True)


def test_every_function_has_a_row():
    covered = set(map(function_of, ROWS))
    assert [name for name, function in FUNCTIONS.items() if function not in covered] == []


@pytest.mark.parametrize("key", ROWS)
def test_values_and_gradients_are_the_same_compiled(key):
    row, function = ROWS[key], with_gradients(key)
    inputs = list(map(rabbet.tensor, row.inputs))
    eager = function(*inputs)
    with np.errstate(all="ignore"):
        assert_close(eager[1], row.oracle(*row.inputs), 2e-5, any_dtype=True)
    if not row.is_traceable:
        with pytest.raises(rabbet.TracingError, match=r"depends on the values|needs the value"):
            rabbet.jit(function)(*inputs)
        return
    compiled = rabbet.jit(function)(*inputs)
    assert_close(compiled, eager, 1e-4)
    assert_close(compiled[1], eager[1], 2e-5)
    dtypes = partial(optree.tree_map, lambda x: getattr(x, "dtype", None))
    assert dtypes(compiled) == dtypes(eager)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    "key", [k for k, row in ROWS.items() if row.has_gradient and floats_in(row)]
)
def test_gradients_match_finite_differences(key):
    """In float64. One rounding to float32 along the way would swamp the differences."""
    row, step = ROWS[key], 1e-6
    grads, _ = with_gradients(key)(*map(exact, row.inputs))
    for i, grad in zip(floats_in(row), grads, strict=True):
        for seed in range(2):
            direction, values = normal(*grad.shape, seed=seed, dtype="float64"), []
            for move in (step, -step):
                inputs = [x + move * direction if j == i else x for j, x in enumerate(row.inputs)]
                values.append(float(scalar_of(row.call(function_of(key), *map(exact, inputs)))))
            slope = (np.asarray(grad) * direction).sum()
            assert slope == pytest.approx((values[0] - values[1]) / (2 * step), rel=1e-5, abs=1e-6)


def test_nextafter():
    a, b = np.meshgrid(SPECIAL, SPECIAL)
    np.testing.assert_array_equal(ops.nextafter(a, b), np.nextafter(a, b))


def test_nan_to_num_defaults_to_the_largest_floats():
    np.testing.assert_array_equal(ops.nan_to_num(SPECIAL), np.nan_to_num(SPECIAL))


def test_an_extreme_of_nothing_is_its_initial_value():
    assert_close(ops.min(np.zeros((0, 3)), 0, initial=2.0), np.full(3, 2.0))
    assert_close(ops.max(np.eye(2), 0, initial=1.5), np.full(2, 1.5))


def test_gammainc_at_the_edges():
    a, x = np.meshgrid(np.float32([0.01, 1, 7.5, 900]), np.float32([0, 1e-3, 2, 60, 910, np.inf]))
    assert_close(ops.gammainc(a, x), scipy.special.gammainc(a, x), 1e-6)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("name", "oracle", "values"),
    [
        ("erfinv", scipy.special.erfinv, [-1, -0.999, -0.3, 0, 1e-20, 0.99, 1, 2]),
        ("erfc", scipy.special.erfc, [-np.inf, -3, 0, 2.49, 2.51, 5, 26, np.inf, np.nan]),
        ("i0", scipy.special.i0, [0, 1e-9, -3, 19.99, 20.01, 700, 900, np.nan]),
        ("arcsinh", np.arcsinh, [-np.inf, -1e300, -2, 0, 1e-200, 1e-9, 1e160, np.nan]),
        ("arccosh", np.arccosh, [0.5, 1, 1 + 1e-12, 3, 1e300, np.inf]),
        ("arctanh", np.arctanh, [-1, -0.5, 0, 1e-200, 1 - 1e-12, 1, 2]),
    ],
)
def test_special_functions_keep_their_digits_over_their_range(name, oracle, values):
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(getattr(ops, name)(np.array(values)), oracle(values), 1e-11)


def test_a_block_at_a_traced_position_must_fit(executor):
    with pytest.raises(rabbet.BoundsError):
        rabbet.jit(lambda x, i: ops.slice(x, (i, 1), (2, -1)))(normal(3, 4), np.int32(2))


@pytest.mark.parametrize(
    ("function", "message"),
    [(ops.cholesky, "not positive definite"), (ops.inv, "Singular matrix")],
)
def test_a_matrix_with_no_factors_raises_and_assigns_nothing(function, message, executor):
    count = rabbet.Variable(0)

    def step(x):
        count.assign_add(1)
        return function(x)

    with pytest.raises(ValueError, match=message):
        rabbet.jit(step)(np.zeros((5, 5)))
    assert count == 0


def test_a_compiled_bincount_grows_past_its_minlength(executor):
    calls = rabbet.Variable(0)

    @rabbet.jit
    def count(x):
        calls.assign_add(1)
        return ops.bincount(x, minlength=3)

    for x in map(np.tile, ([0, 2, 2], [0, 7, 2], [1, 1, 0]), [9] * 3):
        assert count(x).tolist() == np.bincount(x, minlength=3).tolist()
    with pytest.raises(rabbet.BoundsError, match="value -1"):
        count(x - 1)
    assert calls == 3


def test_a_step_is_eager_only_for_a_batch_that_outgrows_bincount():
    is_traced = []

    class Commonest(keras.Model):
        def call(self, x):
            is_traced.append(x.is_traced)
            return self.dense(ops.max(ops.bincount(x, minlength=3), 1, keepdims=True))

    model = Commonest()
    model.dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model.compile(keras.optimizers.SGD(0.01), "mae")
    model.train_on_batch(np.array([[0, 1, 1]]), np.zeros(1))
    is_traced.clear()
    x = np.array([[2, 2, 0], [5, 5, 5], [0, 1, 2]])
    model.fit(x, np.zeros(3), batch_size=1, shuffle=False, verbose=0)
    assert is_traced.count(False) == 1
    assert_close(model.predict_on_batch(x), np.array([[2], [3], [1]]) * (1 - 0.01 * 8))
