"""Fused attention against NumPy in float64. tests/fuzzing/attention.py tries its many forms."""

import numpy as np
import pytest

import oracles
import rabbet
from fuzzing.harness import counting_launches
from helpers import assert_close, exact, normal, run_python, weighted_sum
from rabbet import nn
from rabbet.numerics import random
from rabbet.transforms.batching import vectorized_map
from rabbet.transforms.remat import remat


def compiled(function, *args, launches):
    """The result, provided that just these of the two kernels ran."""
    with counting_launches() as counts:
        result = rabbet.jit(function, executor="c")(*args)
    assert {name for name in counts if name.startswith("attention")} == set(launches)
    return result


FORWARD, BOTH = ["attention"], ["attention", "attention_grad"]


def causal(q, k, v):
    return nn.attention(q, k, v, causal=True)


def operands(queries=70, keys=70, size=5, heads=2, shared=2):
    shapes = (2, queries, heads, size), (2, keys, shared, size), (2, keys, shared, size + 1)
    return [normal(*shape, seed=i) for i, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    "sizes",
    [
        (9, 2, 3),
        (40, 33, 1),
        (65, 130, 16),
        (300, 257, 33, 3, 1),
        (70, 70, 128),
        (20, 37, 511, 1, 1),
    ],
)
def test_results_and_gradients_match_float64(sizes):
    queries, keys = sizes[:2]
    arrays, allowed = [*operands(*sizes), normal(queries, keys)], np.tri(queries, keys, dtype=bool)

    def attend(q, k, v, bias):
        return nn.attention(q, k, v, bias=bias, causal=True)

    def oracle(q, k, v, bias):
        return oracles.attention(q, k, v, allowed, bias)

    wide = [x.astype("float64") for x in arrays]
    assert_close(compiled(attend, *arrays, launches=FORWARD), oracle(*wide))
    gradient = rabbet.grad(weighted_sum(attend), range(4))
    expected = [x.numpy() for x in gradient(*map(exact, wide))]
    assert_close(compiled(gradient, *arrays, launches=BOTH), expected)


@pytest.mark.parametrize("keys", [64, 131])  # A query's random words may start within a block.
def test_dropout_draws_what_the_eager_run_draws(keys):
    seed = rabbet.tensor([5, 6], "uint32")

    def attend(q, k, v):
        weights = nn.softmax(q[:, :, 0] @ k[:, :, 0].swapaxes(1, 2))
        is_kept = random.uniform(seed, weights.shape) >= 0.3
        return rabbet.where(is_kept, weights / 0.7, 0) @ v[:, :, 0]

    gradient, arrays = rabbet.value_and_grad(weighted_sum(attend), range(3)), operands(keys=keys)
    assert_close(compiled(gradient, *arrays, launches=BOTH), gradient(*arrays))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2e-2), ("float16", 3e-3)])
def test_halves_are_computed_in_float32(dtype, tolerance):
    halves = [rabbet.tensor(x, dtype) for x in operands(heads=4)]
    gradient = rabbet.grad(lambda *x: (causal(*x).astype("float32") ** 2).sum(), range(3))
    actual = compiled(gradient, *halves, launches=BOTH)
    assert {x.dtype for x in actual} == {dtype}
    expected = gradient(*(x.astype("float64") for x in halves))
    assert_close(actual, expected, tolerance, any_dtype=True)


@pytest.mark.parametrize("sizes", [(0, 5, 3), (5, 0, 3), (40, 40, 0), (40, 1, 3)])
def test_empty_operands_and_single_keys_keep_the_composition(sizes):
    arrays = operands(*sizes)
    assert_close(compiled(causal, *arrays, launches=[]), causal(*arrays))


def test_a_query_that_sees_no_key_attends_evenly():
    q, k, v = operands(keys=150)
    mask = np.arange(150) > 100  # With the causal mask, this leaves no key to any query.
    result = compiled(
        lambda *x: nn.attention(*x, mask=mask, causal=True), q, k, v, launches=FORWARD
    )
    assert_close(result, np.broadcast_to(v.mean(1, keepdims=True), result.shape))


@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("operand", range(3))
def test_a_fault_behind_the_mask_spreads_as_in_the_composition(operand, fault):
    arrays = operands(200, 200)
    arrays[operand][0, 199 if operand else 0, 0, 0] = fault
    for function, launches in (
        (causal, FORWARD),
        (rabbet.grad(weighted_sum(causal), range(3)), BOTH),
    ):
        with np.errstate(invalid="ignore"):
            assert_close(compiled(function, *arrays, launches=launches), function(*arrays))


@pytest.mark.parametrize(
    "transform",
    [
        remat,
        lambda f: lambda *x: vectorized_map(lambda y: [f(*y)], [y[:, None] for y in x], 2),
        lambda f: lambda *x: f(x[0], rabbet.stop_gradient(x[1]), x[2]),
        lambda f: lambda *x: f(x[0], x[1], rabbet.stop_gradient(x[2])),
        lambda f: lambda *x: f(x[0], x[0], x[0]),
    ],
)
def test_gradients_are_fused_under_transforms(transform):
    gradient = rabbet.value_and_grad(weighted_sum(transform(causal)), range(3))
    assert_close(compiled(gradient, *operands(), launches=BOTH), gradient(*operands()))


def test_attention_in_a_loop_is_fused():
    def twice(q, k, v):
        return rabbet.scan(lambda x, _: (causal(x, k, k), None), q, v)[0]

    assert_close(compiled(twice, *operands(), launches=FORWARD), twice(*operands()))


def test_a_second_derivative_keeps_the_composition():
    second = rabbet.grad(weighted_sum(rabbet.grad(weighted_sum(causal))))
    assert_close(compiled(second, *operands(), launches=[]), second(*operands()))


def test_a_custom_gradient_of_the_scores_is_kept():
    @rabbet.custom_gradient
    def reversing(x):
        return x, lambda grad: -grad

    def attend(q, k, v):
        return nn.softmax(reversing(q @ k.T)) @ v

    arrays = [x[0, :, 0] for x in operands()]
    gradient = rabbet.grad(weighted_sum(attend), range(3))
    assert_close(compiled(gradient, *arrays, launches=[]), gradient(*arrays))


def test_gradients_do_not_depend_on_the_threads():
    code = """
        import hashlib, numpy as np, rabbet
        x = np.random.default_rng(0).standard_normal((3, 1, 900, 2, 24), "float32")
        loss = lambda x: (rabbet.nn.attention(x[0], x[1, :, :, :1], x[2, :, :, :1]) ** 2).sum()
        print(hashlib.sha1(rabbet.jit(rabbet.grad(loss), executor="c")(x).tobytes()).hexdigest())
    """
    assert len({run_python(code, RABBET_NUM_THREADS=n).stdout for n in ("1", "3")}) == 1
