"""Compiled code may take a subnormal for zero, but not where that would change a normal result."""

import platform

import numpy as np
import pytest

import rabbet
from helpers import exact

FUNCTIONS = {
    "log": lambda m, x: m.log(x),
    "log of a negative": lambda m, x: m.log(-x),
    "log of a magnitude": lambda m, x: m.log(m.abs(-x)),
    "sqrt of a negative": lambda m, x: m.sqrt(-x),
    "sqrt": lambda m, x: m.sqrt(x),
    "rsqrt": lambda m, x: 1 / m.sqrt(x),
    "power": lambda m, x: x**0.25,
    "negative power": lambda m, x: x**-0.75,
}


def subnormals(dtype):
    limits = np.finfo(dtype)
    return np.geomspace(limits.smallest_subnormal, 4 * limits.tiny, 37).astype(dtype)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 5e-7), ("float64", 1e-15)])
def test_a_function_that_magnifies_a_subnormal_sees_it(name, dtype, tolerance, executor):
    x = np.append(subnormals(dtype), np.array([0, 1, np.inf], dtype))
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[name](np, x.astype("float64"))
    actual = rabbet.jit(lambda x: FUNCTIONS[name](rabbet, x))(exact(x))
    np.testing.assert_allclose(actual, expected, rtol=tolerance)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: rabbet.log(x * 0 + 1e-45),
        lambda x: rabbet.log(rabbet.maximum(x, 1e-42)),
        lambda x: rabbet.where(x > 0, rabbet.log(x), 0),
        lambda x: x / x[::-1],
        lambda x: rabbet.ceil(x),
    ],
)
def test_on_a_cpu_so_does_the_arithmetic_around_it(function):
    x = exact(np.tile(subnormals("float32"), 2000))  # Enough for every thread.
    np.testing.assert_allclose(rabbet.jit(function, executor="c")(x), function(x), rtol=5e-7)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="others are quick on subnormals")
def test_a_decaying_moment_still_ends_at_zero():
    def step(moment, x):
        decayed = moment * 0.5
        return rabbet.log(x), decayed, decayed / rabbet.sqrt(decayed + 1)

    moment = np.full(9, np.finfo("float32").tiny)
    assert not rabbet.jit(step, executor="c")(moment, np.ones(3))[1].numpy().any()
