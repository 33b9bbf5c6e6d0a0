"""Random programs that stress fusion, views and the reuse of memory.

All values are small integers, so that every executor must agree exactly. To run many:
`python tests/random_programs.py FIRST LAST`.
"""

import sys

import numpy as np

import rabbet as rb

SIZES = [1, 2, 3, 5, 8, 17, 70]


def _bounded(x):
    return rb.clip(x, -9, 9)


def _fit(x, shape):
    """Any tensor, stretched to `shape` through views."""
    count = int(np.prod(shape))
    flat = x.reshape(-1)[:count]
    return (
        rb.broadcast_to(flat, (-(-count // flat.size), flat.size))
        .reshape(-1)[:count]
        .reshape(shape)
    )


def _partner(rng, x, pool):
    fitting = [
        y
        for y in pool
        if y.ndim <= x.ndim and all(a in (1, b) for a, b in zip(y.shape[::-1], x.shape[::-1]))
    ]
    if rng.random() < 0.8:
        return fitting[rng.integers(len(fitting))]
    return _fit(pool[rng.integers(len(pool))], [n if rng.random() < 0.7 else 1 for n in x.shape])


def _step(rng, pool, depth):
    x = pool[-1 - min(rng.geometric(0.4) - 1, len(pool) - 1)]
    x = x if x.ndim else x[None]
    y, axis = _partner(rng, x, [*pool, x]), int(rng.integers(x.ndim))
    axes = tuple(i for i in range(x.ndim) if i == axis or rng.random() < 0.3)
    keep, seed, order = bool(rng.integers(2)), rng.integers(1 << 30), rng.permutation(x.ndim)
    dtype = str(rng.choice(["float16", "bfloat16", "float64", "int8", "int32", "int64"]))
    picks = rng.integers(-x.shape[axis], x.shape[axis], 3)

    def nested(start, offset=0):
        inner, own = [*pool[-3:], start], np.random.default_rng(seed + offset)
        for _ in range(3):
            inner.append(_step(own, inner, depth + 1))
        return _bounded(_fit(inner[-1], start.shape) + start)

    choices = [
        *[lambda: _bounded(x + y), lambda: _bounded(x * y), lambda: _bounded(y - x)] * 3,
        lambda: rb.where(x > y, x, -y),
        lambda: rb.nn.relu(x),
        lambda: rb.maximum(x.astype(dtype), y.astype(dtype)).astype("float32"),
        *[lambda: _bounded(x.sum(axes, keepdims=keep)), lambda: x.max(axes, keepdims=keep)] * 2,
        lambda: _bounded(x.argmin(axis).astype("float32")),
        lambda: rb.transpose(x, order),
        lambda: x.reshape(x.shape[::-1]),
        lambda: rb.flip(x, axes),
        lambda: x[(*[slice(None)] * axis, slice(x.shape[axis] // 3, None, 1 + keep))],
        lambda: rb.pad(x, [(i == axis, 2 * (i in axes)) for i in range(x.ndim)]),
        lambda: rb.concatenate([x, rb.broadcast_to(y, x.shape)], axis),
        lambda: rb.take(x, picks, axis),
        lambda: _bounded(rb.update(x, [[0, -1, 0]], x[-1], add=keep)),
        lambda: _bounded(rb.cumsum(x, axis)),
        lambda: _bounded(x @ _fit(y, (x.shape[-1], SIZES[seed % len(SIZES)]))),
    ]
    if depth < 2:
        choices += [
            lambda: rb.cond(y.sum() > 0, lambda: nested(x), lambda: nested(x, 1) if keep else x),
            lambda: rb.scan(lambda c, row: (nested(c + row), c), x[0], x[:4], reverse=keep)[1],
            lambda: rb.while_loop(lambda c: c.sum() != 0, nested, x, maximum_iterations=2),
        ]
    result = choices[rng.integers(len(choices))]()
    return result if result.size < 60_000 else x


def check(seed, executor="c"):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice(SIZES, rng.integers(1, 4)))
    starts = [rng.integers(-3, 4, shape).astype("float32") for _ in range(3)]

    def program(x, state):
        rng, pool = np.random.default_rng(seed), [x, *(v.value for v in state)]
        for _ in range(25):
            pool.append(_step(rng, pool, depth=0))
            if rng.random() < 0.15:
                state[rng.integers(2)].assign(_fit(pool[-1], shape))
        return (
            pool[-1],
            pool[-2],
            pool[rng.integers(len(pool))],
            _bounded(sum(y.max() for y in pool[::3])),
        )

    outcomes = []
    for run in (program, rb.jit(program, executor=executor)):
        state = [rb.Variable(start) for start in starts[1:]]
        results = [run(rb.tensor(starts[0]), state) for _ in range(2)]
        outcomes.append([*results[0], *results[1], *state])
    for eager, compiled in zip(*outcomes):
        np.testing.assert_array_equal(compiled.numpy(), eager.numpy(), f"seed {seed}", strict=True)


if __name__ == "__main__":
    for number in range(*map(int, sys.argv[1:])):
        check(number)
