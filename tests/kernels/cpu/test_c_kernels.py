"""The C kernels at sizes that cross their blocks, tasks and vector tails."""

import platform
import shutil

import numpy as np
import pytest

import oracles
import rabbet
from helpers import assert_close, exact, normal, run_python
from rabbet import nn
from rabbet.compiler.pipeline import compile_graph
from rabbet.numerics import random
from rabbet.runtime import devices
from rabbet_kernels.ir.dtypes import HALVES, NUMPY
from rabbet_kernels.ir.plan import Repeat


def on_c(function, *args):
    return rabbet.jit(function, executor="c")(*args)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        *((1, 1, 1), (1, 800, 130), (7, 3, 9), (800, 5, 3), (37, 401, 277), (5, 7000, 19)),
        *((1, 771, 173), (8, 67, 4201), (11, 259, 517), (1031, 131, 1)),  # For few_rows.c.
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_matmul_in_every_layout(rows, depth, columns, dtype):
    a, b = normal(rows, depth, dtype=dtype), normal(depth, columns, dtype=dtype)

    def products(a, b, a_t, b_t):
        return a @ b, a_t.T @ b, a @ b_t.T, a[:, ::-1] @ b_t.T[::-1]

    results = on_c(products, *map(exact, (a, b, a.T.copy(), b.T.copy())))
    assert_close(results, [a.astype("float64") @ b] * 4, 1e-5 if dtype == "float32" else 1e-12)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_products_with_few_rows_in_batches(dtype):
    a, b = ((9 * normal(*s)).astype("int8").astype(dtype) for s in ((3, 2, 205), (3, 205, 223)))

    def products(a, b, b_t):
        return a @ b, a @ b_t.transpose(0, 2, 1), a[:1] @ b, a @ b[:1]

    results = on_c(products, a, b, b.transpose(0, 2, 1).copy())
    assert_close(results, [a @ b, a @ b, a[:1] @ b, a @ b[:1]], 0)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 3, 1), (1, 7, 150), (1, 401, 75), (2, 9, 5), (25, 75, 300), (3, 801, 203), (40, 64, 128)],
)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_a_loops_weight_is_packed_before_it_at_any_width(rows, depth, columns, dtype):
    shapes = (3, rows, depth), (depth, columns)
    xs, w = ((9 * normal(*shape)).astype("int8").astype(dtype) for shape in shapes)

    def products(xs, w, w_t):
        # The carry keeps the products inside the loop.
        def turn(carry, x):
            return carry + 1, ((x + carry) @ w, (x + carry) @ w_t.T)

        return rabbet.scan(turn, xs[0, 0, 0] * 0, xs)[1]

    arguments = [*map(exact, (xs, w, w.T.copy()))]
    expected = (xs + np.arange(3)[:, None, None]) @ w
    assert_close(on_c(products, *arguments), (expected, expected), 0)
    plan = compile_graph(rabbet.jit(products).graph(*arguments), 0, 0, devices.cpu())
    (loop,) = (step for step in plan.steps if isinstance(step, Repeat))
    read = [step.reads[1] for step in loop.body if step.kernel.name == "contract"]
    assert [len(panels.shape) for panels in read] == [3, 3]


def kernels_of(function, *args):
    plan = compile_graph(rabbet.jit(function).graph(*args), 0, 0, devices.cpu())
    return [step.kernel.name for step in plan.steps]


@pytest.mark.parametrize(
    ("channels", "groups", "filters", "options"),
    [
        (32, 1, 1, {}),
        (13, 1, 3, {"padding": "same"}),
        (35, 1, 4, {"strides": 2, "dilation": (1, 2)}),
        (42, 2, 4, {}),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_convolution_with_few_filters(channels, groups, filters, options, dtype):
    x, kernel = normal(9, 37, 33, channels), normal(3, 3, channels // groups, filters)
    for c in range(channels):  # In a lane that two vectors share, it must not become NaN.
        x[c % 9, c // 9 * 6, 4, c] = np.inf

    def function(x, kernel):
        return nn.conv(x, kernel, **options)

    arguments = [exact(array.astype(dtype)) for array in (x, kernel)]
    assert "few_columns" in kernels_of(function, *arguments)
    expected = function(*(exact(array.astype("float64")) for array in (x, kernel)))
    assert_close(
        on_c(function, *arguments), expected, 1e-6 if dtype == "float32" else 1e-13, any_dtype=True
    )


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_products_with_few_columns_in_batches(dtype):
    a, b = ((9 * normal(*s)).astype("int8").astype(dtype) for s in ((3, 2603, 77), (3, 77, 2)))

    def products(a, b):
        shared = rabbet.broadcast_to(a[:1], a.shape)  # Else its three products become one.
        return a @ b, a @ b[:1], shared @ b, a[:, ::-1] @ b[:, ::-1]

    assert kernels_of(products, a, b).count("few_columns") == 4
    assert_close(on_c(products, a, b), products(a, b), 0)


@pytest.mark.parametrize(
    ("shape", "size", "multiplier", "options"),
    [
        ((2, 9, 14, 115), (3, 3), 1, {"padding": "same"}),
        ((3, 12, 11, 3), (5, 4), 1, {"strides": (3, 2), "padding": [(6, 0), (1, 7)]}),
        ((2, 7, 17, 16), (2, 2), 1, {"strides": (3, 4)}),
        ((2, 5, 23, 5), (1, 4), 3, {"strides": (1, 4), "dilation": (1, 6), "padding": "same"}),
        ((2, 4, 3, 7), (7, 7), 2, {"padding": "same"}),
        ((2, 431, 18), (9,), 1, {"strides": 2, "dilation": 3, "padding": [(24, 0)]}),
        ((1, 5, 6, 7, 9), (2, 3, 3), 1, {"strides": (2, 1, 2), "padding": "same"}),
        # These take strips.
        ((2, 9, 19, 17), (3, 3), 1, {"strides": 2, "padding": "same"}),
        ((2, 8, 18, 32), (3, 3), 1, {"strides": 2, "padding": [(4, 0), (2, 6)]}),
        ((2, 6, 21, 23), (5, 5), 1, {"padding": "same"}),
        ((2, 7, 34, 16), (2, 5), 1, {"strides": (3, 2), "padding": [(0, 0), (3, 0)]}),
        ((2, 3, 2, 19), (7, 7), 1, {"padding": "same"}),
        ((1, 9001, 18), (3,), 1, {}),
        ((1, 4, 5, 9, 20), (2, 3, 3), 1, {"strides": (2, 1, 2), "padding": "same"}),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_depthwise_convolution_in_all_three_passes(shape, size, multiplier, options, dtype):
    def passes(x, kernel):
        y = nn.depthwise_conv(x, kernel, **options)
        return (y * y).sum(), y

    arrays = normal(*shape), normal(*size, shape[-1], multiplier)
    function = rabbet.grad(passes, (0, 1), has_aux=True)
    arguments = [exact(array.astype(dtype)) for array in arrays]
    assert sum("depthwise" in name for name in kernels_of(function, *arguments)) == 3
    expected = function(*(exact(array.astype("float64")) for array in arrays))
    assert_close(
        on_c(function, *arguments), expected, 1e-6 if dtype == "float32" else 1e-13, any_dtype=True
    )


@pytest.mark.parametrize("groups", [1, 20])
def test_convolution_and_pooling_over_many_tasks(groups):
    def loss(x, kernel):
        y = nn.conv(x, kernel, padding="same")
        return (nn.max_pool(y, 3, strides=2) * nn.average_pool(y, 3, strides=2)).sum()

    gradient = rabbet.value_and_grad(loss, (0, 1))
    inputs = [
        exact(normal(*s, dtype="float64")) for s in ((9, 21, 23, 20), (3, 3, 20 // groups, 20))
    ]
    assert_close(on_c(gradient, *inputs), gradient(*inputs), 1e-10)


@pytest.mark.parametrize("batch", [1, 300])
@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (5, 2), (33, 1), (4, 3)])
def test_depthwise_convolution_of_long_sequences(batch, taps, stride):
    def layer(x, kernel, bias):
        return nn.relu(nn.depthwise_conv(x, kernel, strides=stride, padding="causal") + bias)

    x, kernel, bias = (
        normal(batch, 2001 if batch == 1 else 131, 67),
        normal(taps, 67, 1),
        normal(67),
    )
    padded = np.pad(x, [(0, 0), (taps - 1, 0), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, taps, 1)[:, ::stride]
    expected = np.maximum(np.einsum("ntck,kc->ntc", windows, kernel[..., 0]) + bias, 0)
    assert_close(on_c(layer, x, kernel, bias), expected, 1e-5)


@pytest.mark.parametrize("shape", [(300_001,), (3, 70_001), (70_001, 3), (700, 37), (37, 41, 43)])
def test_long_reductions_are_accurate(shape):
    x = normal(*shape) + 10
    axes = [None, *range(x.ndim), (0, -1)[: x.ndim]]
    results = on_c(lambda x: [(x.sum(axis), x.min(axis)) for axis in axes], x)
    assert_close(results, [(x.sum(axis, "float64"), x.min(axis)) for axis in axes], 2e-6)


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("exp", np.exp),
        ("log", np.log),
        ("expm1", np.expm1),
        ("log1p", np.log1p),
        ("tanh", np.tanh),
        ("erf", oracles.erf),
    ],
)
def test_vector_functions_are_within_four_ulp(name, oracle):
    magnitudes = np.concatenate([np.geomspace(1e-30, 1e30, 20_000), np.linspace(0, 90, 60_000)])
    x = np.concatenate([magnitudes, -magnitudes, [np.inf, -np.inf, np.nan]]).astype("float32")
    with np.errstate(all="ignore"):
        expected = oracle(x.astype("float64")).astype("float32")
    function = getattr(rabbet, name)
    for actual in (on_c(function, x), function(x)):
        np.testing.assert_allclose(actual, expected, rtol=4 * 2.0**-24, atol=1.2e-38)


def test_sigmoid_is_within_four_ulp():
    x = np.concatenate([np.linspace(-120, 120, 100_001), [np.inf, -np.inf, np.nan]]).astype(
        "float32"
    )
    with np.errstate(over="ignore"):
        expected = oracles.sigmoid(x.astype("float64"))
    np.testing.assert_allclose(on_c(nn.sigmoid, x), expected, rtol=4 * 2.0**-24, atol=1.2e-38)


def test_gelu_is_within_an_ulp_of_its_input_and_vanishes_far_below_zero():
    sizes = np.concatenate([np.geomspace(1e-30, 3e38, 20_001), np.linspace(0, 12, 100_000)])
    x = np.concatenate([sizes, -sizes]).astype("float32")
    actual = on_c(nn.gelu, x).numpy()
    expected = x * (1 + oracles.erf(x.astype("float64") / np.sqrt(2))) / 2
    assert (abs(actual - expected) <= 2.0**-23 * abs(x)).all()
    assert not actual[x < -11].any()
    special = on_c(nn.gelu, np.array([np.inf, -np.inf, np.nan], "float32"))
    np.testing.assert_array_equal(special, [np.inf, np.nan, np.nan])


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sines_are_within_one_ulp_at_any_size(name):
    zeros = np.geomspace(1, 1e7, 20_000).round() * np.pi / 2
    sizes = np.concatenate([np.geomspace(1e-30, 3e38, 20_001), np.linspace(0, 99, 60_000), zeros])
    x = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan]]).astype("float32")
    np.random.default_rng(0).shuffle(x)  # Large and small share vectors.
    with np.errstate(invalid="ignore"):
        expected = getattr(np, name)(x.astype("float64"))
    actual = on_c(getattr(rabbet, name), x).numpy()
    np.testing.assert_allclose(actual, expected, rtol=2.0**-23, atol=0)
    np.testing.assert_array_equal(np.signbit(actual[x == 0]), np.signbit(expected[x == 0]))


@pytest.mark.parametrize("axis", [0, 1, None])
def test_a_nan_anywhere_reaches_the_extremes(axis):
    x = normal(700, 37)
    x[np.arange(0, 36, 2) * 19, np.arange(0, 36, 2)] = np.nan
    x[1], x[:, 1] = -np.inf, np.inf
    for actual, expected in zip(on_c(lambda x: (x.max(axis), x.min(axis)), x), (x.max, x.min)):
        np.testing.assert_array_equal(actual, expected(axis))


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_conversions_are_exact(dtype):
    halves = np.arange(2**16, dtype="uint16").view(NUMPY[dtype])
    with np.errstate(all="ignore"):
        values = halves.astype("float32")
        midpoints = values[:-1] / 2 + values[1:] / 2
        wide = np.concatenate([values, midpoints, np.nextafter(midpoints, 0), midpoints * 1.0001])
        expected = wide.astype(NUMPY[dtype]).astype("float32")
    widened, rounded = on_c(lambda h, w: (h.astype("float32"), w.astype(dtype)), halves, wide)
    np.testing.assert_array_equal(widened, values)
    np.testing.assert_array_equal(rounded.numpy().astype("float32"), expected)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_fused_half_precision_loop_rounds_as_eager_ops_do(dtype):
    def function(a, b):
        return (a * b + a) / (b * b + 1) - a

    a, b = (rabbet.tensor(normal(1001, seed=i), dtype) for i in range(2))
    assert on_c(function, a, b).numpy().tobytes() == function(a, b).numpy().tobytes()


@pytest.mark.compiler
@pytest.mark.parametrize("dtype", HALVES)
@np.errstate(all="ignore")
def test_arithmetic_on_every_half_keeps_its_nans_and_rounds_ties_to_even(dtype, monkeypatch):
    def function(a):
        return [a * 1.5, a + 257, a - a, a / 3]

    monkeypatch.setenv("RABBET_LOOPS", "compiled")
    halves = np.arange(2**16, dtype="uint16").view(NUMPY[dtype])
    a, constant = halves.astype("float32"), np.float32(NUMPY[dtype].type(257))
    for actual, exact_in_floats in zip(
        on_c(function, halves), [a * 1.5, a + constant, a - a, a / 3]
    ):
        expected = exact_in_floats.astype(NUMPY[dtype]).astype("float32")
        is_flushed = (abs(a) < 2.0**-124) & (a != 0)  # A CPU takes subnormal floats as 0.
        np.testing.assert_array_equal(
            actual.numpy().astype("float32")[~is_flushed], expected[~is_flushed]
        )


def test_sorting_is_stable_and_puts_nan_last():
    x = np.round(3 * normal(40, 1001))
    x[:, ::97] = np.nan
    np.testing.assert_array_equal(on_c(rabbet.argsort, x), np.argsort(x, kind="stable"))


def test_random_bits_are_the_same_on_both_executors():
    key = rabbet.tensor([123, 2**32 - 1], "uint32")
    expected = random.bits(key, 70_003)
    np.testing.assert_array_equal(on_c(lambda key: random.bits(key, 70_003), key), expected)


WORKOUT = """
    import hashlib, numpy as np, rabbet
    from rabbet import nn

    def loss(x, kernel, w):
        y = nn.max_pool(nn.gelu(nn.conv(x, kernel, padding="same")), 2)
        y = nn.batch_norm(y, *nn.moments(y, (0, 1, 2))).astype("bfloat16")
        return nn.log_softmax(y.reshape(len(y), -1) @ w)[:, 0].sum()

    wide = rabbet.tensor(np.ones(3), "float64")  # A library of one loop, with a partial vector.
    assert rabbet.jit(lambda x: x + x, executor="c")(wide).tolist() == [2, 2, 2]
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=s) / 4 for s in ((33, 14, 14, 17), (3, 3, 17, 70), (49 * 70, 21))]
    gradient = rabbet.grad(loss, (0, 1, 2))
    results = rabbet.jit(gradient, executor="c")(*inputs)
    for got, want in zip(results, gradient(*inputs)):
        np.testing.assert_allclose(got, want, atol=1e-2 * float(abs(want).max()))
    print(hashlib.sha256(b"".join(x.numpy().tobytes() for x in results)).hexdigest())
"""


def assert_both_forms_agree(**environment):
    forms = "interpreted", "compiled"
    one, other = (run_python(WORKOUT, RABBET_LOOPS=form, **environment).stdout for form in forms)
    assert one == other != ""


def test_results_do_not_depend_on_the_number_of_threads():
    assert len({run_python(WORKOUT, RABBET_NUM_THREADS=n).stdout for n in "127"}) == 1


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 flags")
@pytest.mark.compiler
def test_the_narrowest_vectors():
    assert_both_forms_agree(CC="cc -march=x86-64")


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
@pytest.mark.compiler
def test_clang():
    assert_both_forms_agree(CC="clang -march=native")


@pytest.mark.parametrize(
    ("shape", "filters", "padding"),
    [
        ((3, 13, 11, 16), 16, "same"),
        ((4, 20, 21, 40), 16, "same"),
        ((3, 15, 14, 16), 77, "same"),
        ((5, 11, 12, 19), 83, "valid"),
        ((2, 9, 30, 70), 33, [(3, 0), (0, 2)]),
        ((30, 4, 3, 256), 17, "same"),
        ((25, 4, 4, 512), 1024, "same"),
    ],
)
def test_winograd_convolution_in_all_three_passes(shape, filters, padding):
    def passes(x, kernel):
        y = nn.conv(x, kernel, padding=padding)
        return (y * y).sum(), y

    x, kernel = normal(*shape), normal(3, 3, shape[-1], filters)
    function = rabbet.grad(passes, (0, 1), has_aux=True)
    assert "winograd_convolve" in kernels_of(function, x, kernel)
    expected = function(exact(x.astype("float64")), exact(kernel.astype("float64")))
    assert_close(rabbet.jit(function, executor="c")(x, kernel), expected, 3e-6, any_dtype=True)


@pytest.mark.parametrize("shape", [(40, 600, 3), (7, 1001, 12), (2003, 37)])
def test_short_rows_are_joined_without_mixing_columns(shape):
    def function(x, bias):
        y = rabbet.maximum(x + bias, 0.5)
        return y, y.sum(range(x.ndim - 1)), (-y).max(range(x.ndim - 1))

    x, bias = normal(*shape), normal(shape[-1])
    y = np.maximum(x + bias, 0.5).reshape(-1, shape[-1])
    assert_close(on_c(function, x, bias), (y.reshape(shape), y.sum(0, "float64"), -y.min(0)))


@pytest.mark.parametrize(
    "shape",
    [
        *[(3, 700, 32, 2), (5, 401, 4, 11), (2, 70, 33, 16), (1, 99, 7, 97)],
        *[(3, 960, 4, 4), (2, 1100, 3, 5)],  # Their rows are joined twice.
        (9, 336, 7, 1),  # Only so far that each sample's totals stay small.
    ],
)
def test_short_rows_are_joined_without_mixing_groups(shape):
    def function(x, mean, scale):
        y = (x - mean) * scale[::-1]
        return y, y.sum((1, 3)), y.max((1, 3)), (y * x).sum((0, 1)), y.min((0, 2))

    arrays = [normal(*s) for s in (shape, (shape[0], 1, shape[2], 1), shape[2:])]
    expected = function(*(array.astype("float64") for array in arrays))
    assert_close(on_c(function, *arrays), expected)


@pytest.mark.parametrize("shape", [(4, 4096, 4, 4), (6, 900, 128)])
def test_sums_over_a_few_images_go_image_by_image_in_long_rows(shape):
    graph = rabbet.jit(lambda x: x.sum((1, *range(3, x.ndim)))).graph(normal(*shape))
    steps = compile_graph(graph, 0, 0, devices.cpu()).steps
    (whole,) = (step for step in steps if step.reads[0].size == np.prod(shape))
    assert whole.tasks == shape[0] and whole.reads[0].shape[-1] >= 128
