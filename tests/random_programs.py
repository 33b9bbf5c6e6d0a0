"""Random programs that stress fusion, views, kernels and the reuse of memory.

    python tests/random_programs.py FIRST LAST [--sanitize]

Each runs eagerly and compiled. All values are small integers, so the two must agree exactly, and
their gradients nearly. With --sanitize, the C runs under GCC's AddressSanitizer and UBSan.
"""

import argparse
import os
import subprocess
import sys

import numpy as np

import rabbet as rb
from rabbet import nn
from rabbet.compiler import pipeline
from rabbet_kernels.dtypes import NUMPY
from rabbet_kernels.memory import Buffer, Cursor
from rabbet_kernels.plan import walk

SIZES = [1, 2, 3, 5, 8, 17, 70]
# No gradient passes through the narrow floats, whose rounding would hide a real difference.
NARROW = [name for name in NUMPY if name not in ("float32", "float64", "complex64", "complex128")]


def _bounded(x):
    return rb.clip(x, -9, 9)


def _fit(x, shape):
    """Any tensor, stretched to `shape` through views."""
    count = int(np.prod(shape))
    flat = x.reshape(-1)[:count]
    if not flat.size:
        return rb.ones(shape) + x.sum()
    rows = -(-count // flat.size)
    return rb.broadcast_to(flat, (rows, flat.size)).reshape(rows * flat.size)[:count].reshape(shape)


def _partner(rng, x, pool):
    fitting = [
        y
        for y in pool
        if y.ndim <= x.ndim and all(a in (1, b) for a, b in zip(y.shape[::-1], x.shape[::-1]))
    ]
    if rng.random() < 0.8:
        return fitting[rng.integers(len(fitting))]
    return _fit(pool[rng.integers(len(pool))], [n if rng.random() < 0.7 else 1 for n in x.shape])


def _in_another_dtype(rng, x, y):
    dtype = str(rng.choice([*NARROW, "float64", "complex64"]))
    if dtype in NARROW:
        x, y = (rb.stop_gradient(abs(z) if "uint" in dtype else z) for z in (x, y))
    a, b = x.astype(dtype), y.astype(dtype)
    choices = [lambda: a + b, lambda: a * b, lambda: rb.where(a == b, a, b), lambda: a.sum(0)]
    if "int" in dtype:
        choices += [lambda: a // b, lambda: a ^ b, lambda: a >> b, lambda: rb.maximum(a, b)]
    # A sum of many narrow floats is rounded, in an order that may differ.
    count = 3 if "float" in dtype and dtype in NARROW else len(choices)
    return _bounded(choices[rng.integers(count)]().astype("float32"))


def _windowed(rng, x, y):
    rank, channels = int(rng.integers(1, 4)), int(rng.choice([1, 3, 8, 19]))
    size, strides = rng.integers(1, 4, (2, rank)).tolist()
    lengths = [int(n + rng.integers(12 // rank)) for n in size]
    images, filters = _fit(x, (rng.integers(1, 4), *lengths, channels)), int(rng.choice(SIZES[:6]))
    options = {"strides": strides, "padding": str(rng.choice(["same", "valid"]))}
    dilated = {"dilation": rng.integers(1, 3, rank).tolist(), "padding": "same"}
    choices = [
        lambda: nn.conv(images, _fit(y, (*size, channels, filters)), **options),
        lambda: nn.conv(images, _fit(y, (*size, channels, filters)), **dilated),
        lambda: nn.conv_transpose(images, _fit(y, (*size, filters, channels)), **options),
        lambda: nn.depthwise_conv(images, _fit(y, (*size, channels, 1 + filters % 2)), **options),
        lambda: nn.max_pool(images, size, **options),
        # 216 is a multiple of any window's count of cells, so the means are whole.
        lambda: rb.round(nn.average_pool(216 * images, size, **options)) + images.max(),
    ]
    return _bounded(choices[rng.integers(len(choices))]())


def _step(rng, pool, depth):
    x = pool[-1 - min(rng.geometric(0.4) - 1, len(pool) - 1)]
    x = x if x.ndim else x[None]
    y, axis = _partner(rng, x, [*pool, x]), int(rng.integers(x.ndim))
    axes = tuple(i for i in range(x.ndim) if i == axis or rng.random() < 0.3)
    keep, seed, order = bool(rng.integers(2)), rng.integers(1 << 30), rng.permutation(x.ndim)
    along = (slice(None),) * axis

    def nested(start, offset=0):
        inner, own = [*pool[-3:], start], np.random.default_rng(seed + offset)
        for _ in range(2):
            inner.append(_step(own, inner, depth + 1))
        return _bounded(_fit(inner[-1], start.shape) + start)

    choices = [
        *[lambda: _bounded(x + y), lambda: _bounded(x * y), lambda: _bounded(y - x)] * 2,
        lambda: rb.where(x > y, x, -y),
        lambda: nn.relu(x),
        *[lambda: _in_another_dtype(rng, x, y), lambda: _windowed(rng, x, y)] * 2,
        *[lambda: _bounded(x.sum(axes, keepdims=keep))] * 2,
        lambda: rb.transpose(x, order),
        lambda: x.reshape(x.shape[::-1]),
        lambda: rb.flip(x, axes),
        lambda: x[*along, x.shape[axis] // 3 :: 1 + keep],
        lambda: x[*along, : int(keep)],
        lambda: rb.pad(x, [(i == axis, 2 * (i in axes)) for i in range(x.ndim)]),
        lambda: rb.concatenate([x, rb.broadcast_to(y, x.shape)], axis),
        lambda: _bounded(rb.cumsum(x, axis)),
        lambda: rb.sort(x, axis),
        lambda: _bounded(x @ _fit(y, (x.shape[-1], SIZES[seed % len(SIZES)]))),
    ]
    if x.size:
        choices += [
            lambda: x.max(axes, keepdims=keep),
            lambda: _bounded(x.argmin(axis).astype("float32")),
            lambda: rb.take(x, rng.integers(-x.shape[axis], x.shape[axis], 3), axis),
            lambda: rb.take(x, _fit(y, (2, 2)).astype("int32") % x.shape[axis], axis),
            lambda: _bounded(rb.update(x, [[0, -1, 0]], x[-1], add=keep)),
        ]
    if x.size and depth < 2:
        choices += [
            lambda: rb.cond(y.sum() > 0, lambda: nested(x), lambda: nested(x, 1) if keep else x),
            lambda: rb.scan(lambda c, row: (nested(c + row), c), x[0], x[:4], reverse=keep)[1],
            lambda: rb.while_loop(lambda c: c.sum() != 0, nested, x, maximum_iterations=2),
        ]
    result = choices[rng.integers(len(choices))]()
    return result if result.size < 60_000 and result.ndim < 7 else x


class Program:
    """A function of one tensor that reads and assigns two variables."""

    def __init__(self, seed, length):
        self.seed, self.length, rng = seed, length, np.random.default_rng(seed)
        shape = tuple(rng.choice(SIZES, rng.integers(1, 4)))
        self.x, *self.starts = [rng.integers(-3, 4, shape).astype("float32") for _ in range(3)]

    def new_state(self):
        return [rb.Variable(start) for start in self.starts]

    def _forward(self, x, state):
        rng, pool = np.random.default_rng(self.seed), [*(v.value for v in state), x]
        for _ in range(self.length):
            pool.append(_step(rng, pool, depth=0))
            if rng.random() < 0.15:
                state[rng.integers(2)].assign(_fit(pool[-1], x.shape))
        results = pool[-1], pool[-2], pool[rng.integers(len(pool))]
        return (pool[-1] * rng.integers(1, 4, pool[-1].shape)).sum(), results

    def __call__(self, x, state):
        """The results and, for every other seed, a gradient."""
        if self.seed % 2:
            return (), self._forward(x, state)[1]
        return rb.grad(self._forward, (0,), has_aux=True)(x, state)


def check(seeds, executor="c", length=20):
    """The programs are compiled as one, which takes one run of the compiler."""
    programs = [Program(seed, length) for seed in seeds]

    def run_all(inputs, states):
        return [program(x, state) for program, x, state in zip(programs, inputs, states)]

    outcomes = []
    for run in (run_all, rb.jit(run_all, executor=executor)):
        states = [program.new_state() for program in programs]
        rounds = [run([rb.tensor(p.x) for p in programs], states) for _ in range(2)]
        outcomes.append(
            [([*a[0], *b[0]], [*a[1], *b[1], *state]) for a, b, state in zip(*rounds, states)]
        )
    for seed, eager, compiled in zip(seeds, *outcomes):
        for a, b in zip(compiled[1], eager[1], strict=True):
            np.testing.assert_array_equal(a.numpy(), b.numpy(), f"seed {seed}", strict=True)
        for a, b in zip(compiled[0], eager[0], strict=True):
            slack = 1e-4 * np.abs(b).max(initial=1)
            np.testing.assert_allclose(a, b, atol=slack, err_msg=f"seed {seed}", strict=True)


def _lay_out_apart(steps, arguments):
    """An allocation for each buffer, since the sanitizer sees no overrun within an arena."""
    for step in walk(steps):
        for buffer, _ in (view.buffer.resolve() for view in (*step.reads, *step.writes)):
            if buffer.constant is None and buffer not in arguments and type(buffer) is not Cursor:
                buffer.constant = np.full(buffer.nbytes, 255, "uint8")
    return Buffer(0)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--length", type=int, default=4, help="steps in a program")
    parser.add_argument("--sanitize", action="store_true")
    args = parser.parse_args()
    if args.sanitize and "libasan" not in os.environ.get("LD_PRELOAD", ""):
        library = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
        flags = "-O0 -fsanitize=address,undefined -fno-sanitize-recover=all"
        env = {"LD_PRELOAD": library, "ASAN_OPTIONS": "detect_leaks=0", "CC": f"gcc {flags}"}
        os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, **env})
    os.environ.pop("LD_PRELOAD", None)  # The compiler itself needs no sanitizer.
    in_one_arena = pipeline.lay_out
    for i, start in enumerate(range(args.first, args.last, 20)):
        pipeline.lay_out = _lay_out_apart if args.sanitize and i % 2 else in_one_arena
        seeds = range(start, min(start + 20, args.last))
        check(seeds, length=args.length)
        print(f"{seeds.stop - args.first} programs agree", flush=True)


if __name__ == "__main__":
    main()
