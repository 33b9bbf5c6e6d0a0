"""The CUDA kernels at sizes that cross their blocks and parts, and what they cover."""

import numpy as np
import pytest

import rabbet
from fuzzing import fusion
from fuzzing.common import Dice
from helpers import assert_close, normal
from rabbet import selfcheck
from rabbet.compiler.pipeline import compile_graph
from rabbet.core.primitive import PRIMITIVES
from rabbet.numerics import random
from rabbet.runtime import devices
from rabbet_kernels.cuda import launch, nccl
from rabbet_kernels.ir.dtypes import HALVES, NUMPY
from rabbet_kernels.ir.plan import Call, walk
from rabbet_kernels.reference import linalg

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("gpu")]


def test_the_cpu_and_the_gpu_have_kernels_for_the_same_primitives():
    cpu, cuda = devices.cpu().kernels, devices.gpu(0).kernels
    # Only the second derivative of max pooling is left to NumPy on a CPU.
    assert set(cuda) - set(cpu) == {"max_pool_pick"}
    # A GPU keeps the products.
    sparse = {"sparse_conv_input_grad", "sparse_conv_kernel_grad"}
    fused = sparse | {"warp", "blend"}
    assert set(cpu) - set(cuda) == fused | {"empty_caches", "grow_cache"}
    widened = {"bfloat16"} if devices.gpu(0).card.capability < 80 else set()
    for op in cpu.keys() & cuda.keys():
        assert set(cpu[op][0]) - widened <= set(cuda[op][0]), op


def test_only_linear_algebra_and_complex_arithmetic_run_on_the_host():
    on_host = set()
    for probe in selfcheck.PROBES.values():
        function, inputs = selfcheck.prepare(probe)
        plan = compile_graph(rabbet.jit(function).graph(*inputs), 0, 0, devices.gpu(0))
        calls = [step for step in walk(plan.steps) if isinstance(step, Call)]
        is_real = [not any("complex" in v.dtype for v in (*c.reads, *c.writes)) for c in calls]
        on_host |= {c.op for c, real in zip(calls, is_real) if real or c.op == "eig"}
    # Collectives move to NCCL when the GPU joins a job, which tests/keras_backend/parallel checks.
    assert on_host == {*linalg.KERNELS, *nccl.OPS, "callback", "hash_decimals"} <= set(PRIMITIVES)


@pytest.mark.parametrize("seed", range(100, 108))
def test_a_random_program_gives_the_same_results(seed):
    with rabbet.device("cpu"):  # For the eager side.
        fusion.check(Dice(seed), length=10, executor="cuda")


@pytest.mark.parametrize("shape", [(9001,), (3, 4099), (4099, 3), (301, 37), (7, 41, 13)])
def test_reductions_in_several_parts(shape):
    x = normal(*shape) + 10
    axes = [None, *range(x.ndim), (0, -1)[: x.ndim]]
    results = rabbet.jit(lambda x: [(x.sum(axis), x.min(axis)) for axis in axes])(x)
    assert_close(results, [(x.sum(axis, "float64"), x.min(axis)) for axis in axes], 2e-6)


def test_threads_take_several_elements_past_the_largest_grid(monkeypatch):
    monkeypatch.setattr(launch, "MAX_BLOCKS", 2)
    x = normal(3, 701)
    assert_close(rabbet.jit(lambda x: (x.T + 1)[::-1][np.arange(701)])(x), (x.T + 1)[::-1])


def test_matmul_in_every_layout():
    a, b = normal(2, 3, 7, 5), normal(2, 3, 5, 9)

    def products(a, b, a_t, b_t):
        a_t, b_t = rabbet.swapaxes(a_t, -1, -2), rabbet.swapaxes(b_t, -1, -2)
        awkward = a[::-1, ::2, 1:, :3] @ b[:1, :2, ::-2, :1], a[0, 0, :1] @ b_t[1]
        return a @ b, a_t @ b, a @ b_t, a_t @ b_t, *awkward

    results = rabbet.jit(products)(a, b, a.swapaxes(-1, -2).copy(), b.swapaxes(-1, -2).copy())
    awkward = a[::-1, ::2, 1:, :3] @ b[:1, :2, ::-2, :1], a[0, 0, :1] @ b[1]
    assert_close(results, [*[a @ b] * 4, *awkward])


def test_sorting_through_several_merges():
    x = np.round(3 * normal(3, 601))
    x[:, ::97] = np.nan
    np.testing.assert_array_equal(rabbet.argsort(x), np.argsort(x, kind="stable"))


def test_repeated_ids_add_up_in_order():
    ids, values = np.arange(700) ** 2 % 11, normal(700, 3)
    added, last = np.zeros((2, 11, 3), "float32")
    for i, value in zip(ids, values):
        added[i], last[i] = added[i] + value, value
    for add, expected in ((True, added), (False, last)):
        np.testing.assert_array_equal(
            rabbet.update(np.zeros((11, 3)), [ids], values, add=add), expected
        )


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_rounds_to_nearest_even(dtype):
    values = np.arange(1024, 2**16, 7, dtype="uint16").view(NUMPY[dtype]).astype("float32")
    with np.errstate(all="ignore"):
        values = values[~(abs(values) < 1e-30)]  # CuPy has the GPU flush subnormal float32.
        wide = np.concatenate([values * (1 + 2.0**-k) for k in (8, 11, 12)])
        expected = wide.astype(NUMPY[dtype]).astype("float32")
    np.testing.assert_array_equal(rabbet.tensor(wide).astype(dtype).astype("float32"), expected)


def test_random_bits_are_those_of_the_cpu():
    draw, key = (lambda key: random.bits(key, 3003)), np.array([123, 2**32 - 1], "uint32")
    np.testing.assert_array_equal(rabbet.jit(draw)(key), rabbet.jit(draw, executor="numpy")(key))
