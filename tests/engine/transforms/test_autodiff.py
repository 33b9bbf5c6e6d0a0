import numpy as np
import pytest

import rabbet
from helpers import assert_close, normal


@pytest.fixture(params=["eager", "numpy", "c"])
def run(request):
    """Leaves a function alone, or compiles it."""
    return lambda f: f if request.param == "eager" else rabbet.jit(f, executor=request.param)


def test_value_aux_and_nested_gradients(run):
    def function(params, x):
        return (params["w"][0] * x).sum() + params["b"] ** 2, {"double": 2 * x}

    x, params = normal(3), {"w": [normal(3, seed=1), normal(2)], "b": np.float32(3)}
    (value, aux), grads = run(rabbet.value_and_grad(function, has_aux=True))(params, x)
    assert_close([value, aux], [params["w"][0] @ x + 9, {"double": 2 * x}])
    assert_close(grads, {"w": [x, np.zeros(2)], "b": 6})


def test_one_tensor_passed_twice_gets_two_gradients(run):
    x = rabbet.tensor(3.0)
    assert_close(run(rabbet.grad(lambda a, b: a * a * b, (0, 1)))(x, x), (18, 9))


def test_a_variable_is_differentiated_through_a_closure(run):
    w = rabbet.Variable([1.0, 2.0])
    twin = rabbet.Variable([0.0, 0.0])
    twin.assign(w.value)
    grads = run(lambda: rabbet.grad(lambda _: (w * w * twin).sum())([w, twin]))()
    assert_close(grads, [np.float32([2, 8]), np.float32([1, 4])])


def test_third_derivative(run):
    third = rabbet.grad(rabbet.grad(rabbet.grad(rabbet.sin)))
    assert_close(run(third)(np.float32(0.5)), -np.cos(0.5))


def test_an_inner_gradient_does_not_confuse_the_outer_variable(run):
    def function(x):
        return x * rabbet.grad(lambda y: x + y)(x)

    assert_close(run(rabbet.grad(function))(np.float32(5)), 1)


def test_stop_gradient(run):
    assert_close(run(rabbet.grad(lambda x: x * rabbet.stop_gradient(x)))(np.float32(3)), 3)


@rabbet.custom_gradient
def scaled_backward(x, factor):
    tripled = 3 * factor
    return x + 0, lambda upstream: (upstream * tripled, None)


def test_custom_gradient_replaces_the_true_one(run):
    gradient = rabbet.grad(lambda x, k: scaled_backward(x, k) * 2, (0, 1))
    assert_close(run(gradient)(np.float32(1), np.float32(5)), (30, 0))


def test_custom_gradient_survives_a_loop_and_a_branch(run):
    def function(x, factors):
        def turn(x, k):
            return rabbet.cond(k > 0, lambda: scaled_backward(x, k), lambda: x), None

        return rabbet.scan(turn, x, factors)[0]

    assert_close(run(rabbet.grad(function))(np.float32(1), np.array([2.0, -1.0, 5.0])), 6 * 15)


def test_gradient_of_a_compiled_function():
    assert_close(rabbet.grad(rabbet.jit(lambda x: x**3))(2.0), 12)


def test_ties_share_the_gradient_of_a_maximum(run):
    x = np.array([2, 2, 1], "float32")
    assert_close(run(rabbet.grad(rabbet.max))(x), np.array([0.5, 0.5, 0]))


@pytest.mark.parametrize(
    ("function", "argument", "error", "message"),
    [
        (lambda x: x, [1.0, 2.0], rabbet.ShapeError, r"scalar.*\(2,\)"),
        (lambda x: x, 1, TypeError, "int32"),
        (
            rabbet.custom_gradient(lambda x: (x, lambda g: g[None])),
            1.0,
            rabbet.ShapeError,
            r"\(1,\)",
        ),
    ],
)
def test_misuse_is_refused(function, argument, error, message):
    with pytest.raises(error, match=message):
        rabbet.grad(function)(rabbet.tensor(argument))
