"""Transforms inside each other: eager and compiled gradients against finite differences."""

import itertools

import pytest

import rabbet
from helpers import assert_close, exact, normal
from rabbet.transforms.autodiff import push_forward
from rabbet.transforms.batching import vectorized_map
from rabbet.transforms.remat import remat

# Each wraps a function of a vector in another. `w` reaches all of them through a closure.


def mapped(f, w):
    return lambda x: vectorized_map(lambda v: [f(v[0])], [rabbet.stack([x, x * w])], 2)[0].mean(0)


def scanned(f, w):
    def loop(x):
        turn = lambda c, item: ((f(c[0]) * item, c[1], c[0]), c[0] * w)  # noqa: E731
        carry, ys = rabbet.scan(turn, (x, x, w), rabbet.stack([x, w]))
        return (sum(carry) + ys.sum(0)) / 4

    return loop


def repeated(f, w, bound=3):
    def loop(x):
        turn = lambda c: (c[0] + 1, f(c[1]) * w)  # noqa: E731
        start = (x[0] > 99).astype("int32"), x
        return rabbet.while_loop(lambda c: c[0] < 2, turn, start, maximum_iterations=bound)[1]

    return loop


def unbounded(f, w):
    return repeated(f, w, bound=None)


def branched(f, w):
    def choose(x):
        a, b, c = rabbet.cond(x[0] < 99, lambda: (y := f(x), y, w), lambda: (x, w, x))
        return a * c + b

    return choose


def recomputed(f, w):
    return remat(lambda x: f(x) * w)


def customized(f, w):
    sine = rabbet.custom_gradient(lambda x: (rabbet.sin(x), lambda g: g * rabbet.cos(x)))
    return lambda x: sine(f(x))


def pushed(f, w):
    return lambda x: push_forward(lambda v: [f(v[0])], [x], [w])[0]


def pulled(f, w):
    return rabbet.grad(lambda x: (f(x) * w).sum())


TRANSFORMS = mapped, scanned, repeated, unbounded, branched, recomputed, customized, pushed, pulled
NESTINGS = [
    *((mapped, inner) for inner in TRANSFORMS),
    *((outer, unbounded) for outer in TRANSFORMS[1:]),
    *((outer, mapped, inner) for outer in TRANSFORMS for inner in (scanned, repeated, branched)),
    *((mapped, *pair) for pair in itertools.permutations((scanned, unbounded, recomputed), 2)),
]


def check(nesting):
    def total(x, w):
        f = lambda v: rabbet.tanh(v * w + v[::-1])  # noqa: E731
        for transform in reversed(nesting):
            f = transform(f, w)
        return (f(x) ** 2).sum()

    point, direction = (normal(2, 2, seed=seed, dtype="float64") for seed in (1, 2))
    above, below = (float(total(*map(exact, point + h * direction))) for h in (1e-6, -1e-6))
    gradient = rabbet.grad(total, (0, 1))
    for run in (gradient, rabbet.jit(gradient, executor="numpy")):
        slope = (rabbet.stack(run(*map(exact, point))) * exact(direction)).sum()
        assert_close(slope, (above - below) / 2e-6, 1e-6)


@pytest.mark.parametrize("nesting", NESTINGS, ids=lambda n: "-".join(t.__name__ for t in n))
def test_gradients_of_nested_transforms(nesting):
    check(nesting)
