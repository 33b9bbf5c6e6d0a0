import os
import queue
import subprocess
import sys
import textwrap
import threading

import numpy as np
import optree

import rabbet
from rabbet_kernels.ir.dtypes import COMPLEX, FLOATS, INTEGERS

_ORACLE_DTYPES = {"float64": FLOATS, "complex128": COMPLEX, "int64": INTEGERS}


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def exact(array):
    """A tensor of the array's own dtype, 64 bits included."""
    return rabbet.tensor(array, np.asarray(array).dtype)


def _nesting(nest):
    """A list may stand for a tuple."""
    if isinstance(nest, list | tuple):
        return [_nesting(item) for item in nest]
    if isinstance(nest, dict):
        return {key: _nesting(item) for key, item in nest.items()}
    return None if nest is None else "*"


def _has_dtype_of(actual, expected):
    """An oracle outside Rabbet may compute in 64 bits, and then says only which kind is right."""
    if not (hasattr(actual, "dtype") and hasattr(expected, "dtype")):
        return True  # A Python number has none.
    got, want = np.asarray(actual).dtype, np.asarray(expected).dtype
    if isinstance(expected, rabbet.Tensor) or want.name not in _ORACLE_DTYPES:
        return got == want
    return got.name in _ORACLE_DTYPES[want.name]


def assert_close(actual, expected, tolerance=1e-5, *, any_dtype=False):
    """Equal nests, shapes and dtypes, with values that agree to a share of the largest."""
    assert _nesting(actual) == _nesting(expected)
    actual, expected = (optree.tree_leaves(nest) for nest in (actual, expected))
    for result, model in zip(actual, expected, strict=True):
        got, want = np.asarray(result), np.asarray(model)
        assert got.shape == want.shape
        assert any_dtype or _has_dtype_of(result, model), f"{got.dtype} is not {want.dtype}"
        got, want = (
            x.astype("complex128" if x.dtype.kind == "c" else "float64") for x in (got, want)
        )
        scale = np.abs(want[np.isfinite(want)]).max(initial=1e-3)
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * scale)


def weighted_sum(function):
    """A scalar function of the same arguments, in which every output has a weight of its own."""

    def scalar(*args):
        outputs = optree.tree_leaves(function(*args))
        return sum(
            (y * exact(normal(*y.shape, seed=9 + i, dtype=y.dtype))).sum()
            for i, y in enumerate(outputs)
        )

    return scalar


def finite_differences(scalar, arrays, step=1e-6):
    arrays = [np.array(array, "float64") for array in arrays]
    grads = [np.zeros_like(array) for array in arrays]
    for array, grad in zip(arrays, grads):
        for index in np.ndindex(array.shape):
            centre, values = array[index], []
            for array[index] in (centre + step, centre - step):
                values.append(float(scalar(*map(exact, arrays))))
            array[index], grad[index] = centre, (values[0] - values[1]) / (2 * step)
    return grads


def check_gradients(function, arrays, executor, second_order=True):
    """First derivatives in float32, and second ones in float64, against finite differences."""
    scalar = weighted_sum(function)
    gradient = rabbet.grad(scalar, range(len(arrays)))
    expected = finite_differences(scalar, arrays)
    narrow = [np.asarray(array, "float32") for array in arrays]
    assert_close(gradient(*narrow), expected, 1e-4)
    assert_close(rabbet.jit(gradient, executor=executor)(*narrow), expected, 1e-4)
    if not second_order:
        return

    # The square gives even a linear function a second derivative. Hessians are symmetric, so the
    # gradient of (gradient . direction) is the slope of the gradient along that direction.
    curved = rabbet.grad(lambda *args: scalar(*args) ** 2, range(len(arrays)))
    wide = [np.asarray(array, "float64") for array in arrays]
    direction = [normal(*array.shape, seed=9 + i, dtype="float64") for i, array in enumerate(wide)]
    above, below = (
        curved(*(exact(x + step * d) for x, d in zip(wide, direction))) for step in (1e-6, -1e-6)
    )
    expected = [(a - b) / 2e-6 for a, b in zip(above, below)]
    second = rabbet.grad(weighted_sum(curved), range(len(arrays)))
    assert_close(rabbet.jit(second, executor=executor)(*map(exact, wide)), expected, 1e-5)


def in_a_thread(job, timeout=60):
    """The result of `job`, unless it takes too long."""
    results = queue.SimpleQueue()
    threading.Thread(target=lambda: results.put(job()), daemon=True).start()
    return results.get(timeout=timeout)


def run_python(code, cwd=None, check=True, launcher=(), **environment):
    """Run code in a process of its own. A value of None removes that variable."""
    env = {key: value for key, value in {**os.environ, **environment}.items() if value is not None}
    command = [*launcher, sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert not (check and done.returncode), done.stderr
    return done


def _without(*packages):
    """To start a script with. It then runs as if these were not installed."""
    return (
        "from importlib.machinery import PathFinder as _Finder; _find = _Finder.find_spec\n"
        f"_Finder.find_spec = lambda name, *a: None if name in {packages} else _find(name, *a)\n"
    )


_FRAMEWORKS = "jax", "tensorflow", "torch"
WITHOUT_FRAMEWORKS = _without(*_FRAMEWORKS)
# Keras imports these too if it finds them, which takes most of a short script's time.
BARE = _without(*_FRAMEWORKS, "IPython", "matplotlib", "pandas", "scipy", "sklearn")
