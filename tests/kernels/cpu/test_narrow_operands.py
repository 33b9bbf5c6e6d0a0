"""Products of many rows read halves, int8 and coded weights as they are stored."""

import os
from unittest import mock

import numpy as np
import pytest

import rabbet
from fuzzing import harness, narrow_operands
from fuzzing.common import Dice
from helpers import normal
from rabbet import nn
from rabbet.compiler.passes.narrow.primitive import narrow_matmul
from rabbet.compiler.pipeline import compile_graph
from rabbet.runtime import devices
from rabbet_kernels.cpu import instruction_sets
from rabbet_kernels.cpu.device import CpuDevice
from rabbet_kernels.ir.dtypes import HALVES
from rabbet_kernels.ir.narrow import Coding

# VNNI's vpdpbusd with a bias of 128, and NEON's sdot with none, as their manuals define them.
QUADS = """
#define QUAD_BIAS {bias}
#define ADD_QUADS(sums, x, y) \\
    for (int l = 0; l < VECTOR_BYTES / 4; l++) \\
        for (int i = 0; i < 32; i += 8) \\
            sums[l] += ({sign} char)(x[l] >> i) * (signed char)(y[l] >> i)
"""


@pytest.fixture(autouse=True)
def _on_c(monkeypatch):
    monkeypatch.setenv("RABBET_EXECUTOR", "c")


@pytest.mark.compiler
@pytest.mark.parametrize(("bias", "sign"), [(128, "unsigned"), (0, "signed")])
def test_int8_is_exact_with_four_depths_to_a_lane(bias, sign, tmp_path, monkeypatch):
    monkeypatch.setenv("RABBET_LOOPS", "compiled")  # Quicker than building another interpreter.
    header = tmp_path / "quads.h"
    header.write_text(QUADS.format(bias=bias, sign=sign))
    command = f"{os.environ.get('CC', 'cc')} -O0 -fwrapv -include {header.as_posix()}"
    with mock.patch.dict(os.environ, CC=command):
        device = CpuDevice()
    with mock.patch.object(devices, "cpu", lambda: device):
        for seed in range(8):
            narrow_operands.check_bytes(Dice(seed))


@pytest.mark.compiler
def test_the_narrowest_vectors_decode_every_form():
    with harness.narrowest_vectors():
        for seed in range(25):
            narrow_operands.check_weights(Dice(seed))


def test_bfloat16_is_multiplied_in_pairs_in_any_layout():
    for seed in range(20):
        narrow_operands.check_halves(Dice(seed), ["bfloat16"])


@pytest.mark.parametrize("turns_a", [False, True])
@pytest.mark.parametrize("turns_b", [False, True])
def test_the_last_pair_of_an_odd_depth_takes_in_nothing_beyond_it(turns_a, turns_b):
    """A zero comes second in most pairs, which as one float would be subnormal."""
    a, b = np.full((40, 40), np.inf), np.full((40, 40), np.nan)
    a[:, :33], b[:33] = np.arange(1, 34) % 2, np.arange(40) % 5
    stored = [rabbet.tensor(x, "bfloat16") for x in (a.T if turns_a else a, b.T if turns_b else b)]

    @rabbet.jit
    def product(a, b):
        return (a.T if turns_a else a)[:, :33] @ (b.T if turns_b else b)[:33]

    with harness.multiplying_pairs(True):
        np.testing.assert_array_equal(product(*stored).astype("float32"), a[:, :33] @ b[:33])


@pytest.mark.parametrize(
    ("features", "vector_bytes", "expected"),
    [
        ({"AVX512BF16"}, 64, ("bfloat16",)),
        ({"AVX512BF16"}, 32, ()),
        ({"AVX512BF16", "AVX512FP16"}, 64, ()),
        (set(), 64, ()),
    ],
)
def test_only_a_cpu_that_gains_multiplies_pairs(features, vector_bytes, expected, monkeypatch):
    monkeypatch.setattr(instruction_sets, "_has", features.__contains__)
    assert instruction_sets.quick_halves(vector_bytes) == expected


def test_a_sum_of_int8_is_exact_beyond_what_float32_holds():
    a, b = np.full((13, 3001), 127, "int8"), np.full((3001, 20), -127, "int8")
    product = rabbet.jit(lambda a, b: a.astype("int32") @ b.astype("int32"))
    np.testing.assert_array_equal(product(a, b), np.full((13, 20), -3001 * 127 * 127))


@pytest.mark.parametrize("dtype", HALVES)
def test_a_long_sum_of_halves_is_rounded_once(dtype):
    """Rounding after each block of the depth would lose some of what the next ones add."""
    a, b = np.ones((500, 1536), "float32"), np.full((1536, 600), 3 * 2.0**-12, "float32")
    b[0] = 256
    a, b = (rabbet.tensor(x, dtype) for x in (a, b))
    expected = rabbet.tensor(np.full((500, 600), 256 + 1535 * 3 * 2.0**-12), dtype)
    np.testing.assert_array_equal(rabbet.jit(lambda a, b: a @ b)(a, b), expected)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [(rabbet.matmul, [(900, 700), (700, 800)]), (nn.conv, [(4, 30, 30, 96), (1, 1, 96, 128)])],
)
def test_a_product_of_halves_makes_no_wide_copy(function, shapes):
    operands = [rabbet.zeros(shape, "bfloat16") for shape in shapes]
    plan = compile_graph(rabbet.jit(function).graph(*operands), 0, 0, devices.cpu())
    assert {view.dtype for step in plan.steps for view in step.writes} == {"bfloat16"}


def test_no_sum_depends_on_the_caches_or_the_threads():
    a, codes = normal(50, 1700), np.random.default_rng(0).integers(0, 256, (1700, 167), "uint8")

    def products(a, codes):
        halves = a.astype("bfloat16"), codes.astype("bfloat16")
        coded = narrow_matmul(a, codes, coding=Coding("float32", per_byte=2), columns=333)
        return coded, halves[0] @ halves[1], halves[0].T @ halves[0]

    def on(cache_bytes, threads):
        sizes = {"l1_bytes": cache_bytes // 16, "l2_bytes": cache_bytes, "threads": threads}
        device = CpuDevice(target=devices.cpu().target._replace(**sizes))
        with mock.patch.object(devices, "cpu", lambda: device):
            return rabbet.jit(products)(a, codes)

    for small, large in zip(on(64 << 10, 1), on(4 << 20, 3)):
        assert small.numpy().tobytes() == large.numpy().tobytes()


def test_sums_of_int8_take_no_memory_beside_their_floats():
    def scaled(a, b):
        return (a.astype("int32") @ b.astype("int32")).astype("float32") / 8

    a, b = (np.random.default_rng(0).integers(-128, 128, s, "int8") for s in ((300, 64), (64, 500)))
    assert compile_graph(rabbet.jit(scaled).graph(a, b), 0, 0, devices.cpu()).arena.nbytes == 0
    np.testing.assert_array_equal(rabbet.jit(scaled)(a, b), a.astype("float32") @ b / 8)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("pool", "reduce"), [(nn.max_pool, np.max), (nn.average_pool, np.mean)])
def test_pooling_and_its_gradient_copy_no_halves(dtype, pool, reduce):
    def passes(x):
        return rabbet.grad(lambda x: ((y := pool(x, 2)).sum(), y), has_aux=True)(x)

    cells = np.random.default_rng(0).permuted(np.tile([1, 2, 4, 9], (3, 4, 5, 48, 1)), axis=-1)

    def as_images(cells):
        return cells.reshape(3, 4, 5, 48, 2, 2).transpose(0, 1, 4, 2, 5, 3).reshape(3, 8, 10, 48)

    x, compiled = rabbet.tensor(as_images(cells), dtype), rabbet.jit(passes)
    dx, y = (result.astype("float32") for result in compiled(x))
    np.testing.assert_array_equal(y, reduce(cells, -1))
    np.testing.assert_array_equal(dx, as_images(cells == 9) if reduce is np.max else 0.25)
    steps = compile_graph(compiled.graph(x), 0, 0, devices.cpu()).steps
    assert {view.dtype for step in steps for view in step.writes if view.size > 1} == {dtype}


def test_the_gradient_of_overlapping_pools_is_rounded_once():
    """In bfloat16, 256 + 1 is 256."""
    x, weights = np.zeros((1, 5, 16)), np.array([[256], [1], [1]])
    x[0, 2] = 1
    gradient = rabbet.jit(rabbet.grad(lambda x, w: (nn.max_pool(x, 3, strides=1) * w).sum()))
    dx = gradient(rabbet.tensor(x, "bfloat16"), rabbet.tensor(weights, "bfloat16"))
    np.testing.assert_array_equal(dx.astype("float32"), 258 * x)
