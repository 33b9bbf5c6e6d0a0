import numpy as np
from keras import ops

from op_table.rows import CUBE, LINE, A, B, Row, direct, wide

PLACES = np.int32([[0, 1], [2, 3], [0, 1]])
REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def updated(x, values, ufunc=None):
    x = x.copy()
    for place, value in zip(map(tuple, PLACES), values):
        x[place] = ufunc(x[place], value) if ufunc else value
    return x


def with_block(x, i):
    x = x.copy()
    x[i : i + 2, 2:] = -x[:2, :2]
    return x


def recurrence(a, b):
    totals = [b[:, -1]]
    for t in reversed(range(a.shape[1] - 1)):
        totals.insert(0, a[:, t] * totals[0] + b[:, t])
    return np.stack(totals, 1)


def sine(x):
    return ops.sin(x), lambda upstream: upstream * ops.cos(x)


ROWS = {
    "cast": Row(lambda op, x: op(3 * x, "int32") * x, lambda x: np.trunc(3 * x) * x, (A,)),
    "saturate_cast": Row(
        lambda op, x: op(x * 200, "int8"),
        lambda x: np.clip(x * 200, -128, 127).astype("int8"),
        (A,),
    ),
    "convert_to_tensor": Row(lambda op, x: op([x[0], x[2]]), lambda x: x[::2], (A,)),
    "convert_to_numpy": Row(lambda op, x: op(x), lambda x: x, (A,), False, False),
    "is_tensor": Row(lambda op, x: [op(x), op(A)], lambda x: [True, False], (A,)),
    "dtype": Row(lambda op, x: op(x > 0) == "bool", lambda x: True, (A,)),
    "shape": direct(np.shape, CUBE),
    "unstack": direct(lambda x: list(x.T), A, axis=1),
    "rearrange": direct(
        lambda x: x.transpose(2, 0, 1).reshape(4, 6), CUBE, pattern="a b c -> c (a b)"
    ),
    "slice": Row(lambda op, x, i: op(x, (i, 1), (2, -1)), lambda x, i: x[i:, 1:], (A, np.int32(1))),
    "slice_update": Row(lambda op, x, i: op(x, (i, 2), -x[:2, :2]), with_block, (A, np.int32(1))),
    "scatter": Row(
        lambda op, values: op(PLACES, values, (3, 4)),
        lambda values: updated(np.zeros((3, 4)), values, np.add),
        (wide(3),),
    ),
    "scatter_update": Row(
        lambda op, x, values: [op(x, PLACES, values, name) for name in (None, *REDUCTIONS)],
        lambda x, values: [updated(x, values, ufunc) for ufunc in (None, *REDUCTIONS.values())],
        (A, wide(3)),
    ),
    "cond": Row(
        lambda op, x: [op(sign * x[0, 0] > 0, lambda: x * x, lambda: -x) for sign in (1, -1)],
        lambda x: [x * x if sign * x[0, 0] > 0 else -x for sign in (1, -1)],
        (A,),
    ),
    "switch": Row(
        lambda op, x, i: [op(k, [ops.sin, ops.cos, ops.exp], x) for k in (i, i + 9)],
        lambda x, i: [np.cos(x), np.exp(x)],
        (A, np.int32(1)),
    ),
    "scan": Row(
        lambda op, start, xs: op(lambda c, x: (c * x, c * x), start, xs),
        lambda start, xs: (start * xs.prod(0), start * xs.cumprod(0)),
        (LINE, A),
    ),
    "fori_loop": Row(lambda op, x: op(1, 4, lambda i, v: v * x * i, x), lambda x: 6 * x**4, (A,)),
    "fori_loop to a traced end": Row(
        lambda op, x, n: op(1, n, lambda i, v: v * i, x), lambda x, n: 24 * x, (PLACES, np.int32(5))
    ),
    "while_loop": Row(
        lambda op, x, n: op(lambda v, k: k < n, lambda v, k: (v * x, k + 1), [x, 0], 3)[0],
        lambda x, n: x**3,
        (A, np.int32(2)),
    ),
    "map": Row(
        lambda op, x: op(lambda row: row * row.sum(), x), lambda x: x * x.sum(1)[:, None], (A,)
    ),
    "vectorized_map": Row(
        lambda op, a, b: op(lambda pair: ops.outer(*pair) * b[0], (a, b)),
        lambda a, b: a[..., None] * b[:, None] * b[0],
        (A, B),
    ),
    "associative_scan": Row(
        lambda op, a, b: op(lambda x, y: (x[0] * y[0], y[0] * x[1] + y[1]), (a, b), True, 1)[1],
        recurrence,
        (wide(2, 11), wide(2, 11, seed=1)),
    ),
    "grad": Row(
        lambda op, x: op(lambda x: ops.sin(x) * x)(x), lambda x: np.cos(x) * x + np.sin(x), (A,)
    ),
    "custom_gradient": Row(lambda op, x: op(sine)(x), np.sin, (A,)),
    "stop_gradient": Row(
        lambda op, x: ops.grad(lambda x: x * op(x))(x), lambda x: x, (A,), has_gradient=False
    ),
}
