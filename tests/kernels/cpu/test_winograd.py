"""Winograd's kernels step aside wherever they could not match a direct sum."""

from unittest import mock

import numpy as np
import pytest

import rabbet
from fuzzing.harness import counting_launches
from helpers import assert_close, normal, run_python
from rabbet import nn
from rabbet.compiler.pipeline import compile_graph
from rabbet.runtime import devices
from rabbet_kernels.cpu.device import CpuDevice
from rabbet_kernels.ir.dtypes import HALVES, NUMPY

LAYERS = pytest.mark.parametrize(
    ("shape", "filters", "padding"),
    [((5, 13, 11, 16), 16, "same"), ((7, 12, 15, 19), 83, "valid"), ((30, 4, 4, 200), 37, "same")],
)


def passes(x, kernel, dy, padding):
    def objective(x, kernel):
        y = nn.conv(x, kernel, padding=padding)
        return (y * dy).sum(), y

    (dx, dk), y = rabbet.grad(objective, (0, 1), has_aux=True)(x, kernel)
    return y, dx, dk


def compiled(*arrays, padding="same"):
    function = rabbet.jit(lambda *arrays: passes(*arrays, padding), executor="c")
    plan = compile_graph(function.graph(*arrays), 0, 0, devices.cpu())
    names = [step.kernel.name for step in plan.steps]
    assert (names.count("winograd_convolve"), names.count("winograd_correlate")) == (2, 1)
    return [result.numpy() for result in function(*arrays)]


@np.errstate(all="ignore")
def direct(x, kernel, dy, padding):
    """In float64, tap by tap, and with no product for the padding."""
    x, kernel, dy = (array.astype("float64") for array in (x, kernel, dy))
    y, dx, dk = map(np.zeros_like, (dy, x, kernel))
    for tap in np.ndindex(3, 3):
        inputs, outputs = [slice(None)], [slice(None)]
        for shift, size, count in zip(
            np.subtract(tap, padding == "same"), x.shape[1:], y.shape[1:]
        ):
            first, end = max(0, -shift), min(count, size - shift)
            inputs.append(slice(first + shift, end + shift))
            outputs.append(slice(first, end))
        inputs, outputs = tuple(inputs), tuple(outputs)
        y[outputs] += np.einsum("nhwc,cf->nhwf", x[inputs], kernel[tap])
        dx[inputs] += np.einsum("nhwf,cf->nhwc", dy[outputs], kernel[tap])
        dk[tap] = np.einsum("nhwc,nhwf->cf", x[inputs], dy[outputs])
    return y, dx, dk


def operands(shape, filters, padding="same"):
    lost = 0 if padding == "same" else 2
    dy = normal(shape[0], shape[1] - lost, shape[2] - lost, filters, seed=1)
    return [np.maximum(normal(*shape), 0), normal(3, 3, shape[-1], filters) / 64, dy / 64]


def assert_as_good_as_direct(arrays, padding):
    """Each element is judged by the size of its own terms."""
    bounds = direct(*map(abs, arrays), padding)
    for got, want, bound in zip(
        compiled(*arrays, padding=padding), direct(*arrays, padding), bounds
    ):
        finite = np.isfinite(want)
        np.testing.assert_array_equal(got[~finite], want[~finite])
        assert (abs(got[finite] - want[finite]) <= 3e-6 * bound[finite]).all()


@LAYERS
@pytest.mark.parametrize("value", [-9999, 1e20, np.finfo("float32").min, -np.inf, np.nan])
@pytest.mark.parametrize("operand", range(3), ids=["input", "kernel", "gradient"])
def test_an_extreme_value_spoils_only_the_sums_that_hold_it(
    shape, filters, padding, value, operand
):
    arrays = operands(shape, filters, padding)
    arrays[0] /= 64
    arrays[2] *= normal(*arrays[2].shape, seed=2) > 0
    arrays[operand][0, 0, 0, 0] = arrays[operand][-1, -1, -1, -1] = value
    arrays[operand][1, 1:3, 1:3, 5] = value
    assert_as_good_as_direct(arrays, padding)


@LAYERS
@pytest.mark.parametrize("channels", [slice(None), slice(-1, None)], ids=["all", "one"])
@pytest.mark.parametrize(
    "taps", [[4, 5, 6, 7, 8], [0], range(9)], ids=["causal", "corner", "every"]
)
def test_nothing_passes_through_a_tap_of_zero(shape, filters, padding, channels, taps):
    x, kernel, dy = operands(shape, filters, padding)
    kernel.reshape(9, -1, filters)[taps, channels, -1] = 0
    assert_as_good_as_direct([x, kernel, dy], padding)

    rows, columns = np.add(np.divmod(taps, 3), padding != "same")
    dy[...] = 0
    dy[:, 1, 1, -1] = 1
    y, dx, _ = compiled(x, kernel, dy, padding=padding)
    assert dx.any() == (len(taps) < 9 or channels != slice(None))
    assert not dx[:, rows, columns, channels].any()
    x[:, rows, columns, channels] += 100
    changed = compiled(x, kernel, dy, padding=padding)[0]
    np.testing.assert_array_equal(changed[:, 1, 1, -1], y[:, 1, 1, -1])


@pytest.mark.parametrize("filters", [144, 131])
@pytest.mark.parametrize("threads", [1, 5])
def test_an_epilogue_runs_once_on_each_output_however_tasks_are_shared(filters, threads):
    """Few tiles under prepared weights, with an outlier, and a tap of zero in just one panel."""
    x, kernel, dy = operands((1, 9, 7, 70), filters)
    x[0, 8, 6, 0], kernel[0, 0, 0, 100] = np.inf, 0
    weights = rabbet.Variable(kernel)
    device = CpuDevice(target=devices.cpu().target._replace(threads=threads))

    def layer(x, skip):
        return 2 * nn.conv(x, weights.value, padding="same") + skip

    with mock.patch.object(devices, "cpu", lambda: device), counting_launches() as launches:
        y = rabbet.jit(layer, executor="c")(x, dy)
    assert launches["winograd_convolve"] == 1
    assert_close(y, 2 * direct(x, kernel, dy, "same")[0] + dy, 1e-5, any_dtype=True)


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("filters", [19, 300])
def test_halves_are_read_as_stored_and_each_sum_is_rounded_once(half, is_masked, filters):
    """Small whole numbers, whose sums are exact either way."""
    x, kernel, dy = (np.ceil(abs(4 * a)) * np.sign(a) for a in operands((3, 11, 12, 17), filters))
    kernel[2] *= not is_masked
    with counting_launches() as launches:
        found = compiled(*(a.astype(NUMPY[half]) for a in (x, kernel, dy)))
    assert launches["winograd_convolve"] and launches["winograd_correlate"]
    for actual, expected in zip(found, direct(x, kernel, dy, "same"), strict=True):
        np.testing.assert_array_equal(actual, expected.astype(NUMPY[half]), strict=True)


def test_batches_of_any_size_share_one_transformed_kernel():
    weights = rabbet.Variable(normal(3, 3, 64, 64))
    layer = rabbet.jit(lambda x: nn.conv(x, weights.value), executor="c")
    with counting_launches() as launches:
        layer(normal(1, 12, 12, 64)), layer(normal(7, 20, 18, 64))
    assert (launches["winograd_convolve"], launches["winograd_transform_kernel"]) == (2, 1)


def test_an_outlier_leaves_the_other_samples_bit_for_bit():
    x, kernel, dy = operands((9, 6, 8, 24), 24)
    clean = compiled(x, kernel, dy)
    x[4, 0], dy[4, -1] = np.inf, 1e30
    for before, after in zip(clean[:2], compiled(x, kernel, dy)):
        np.testing.assert_array_equal(np.delete(after, 4, 0), np.delete(before, 4, 0))


def test_sparse_data_and_random_weights_keep_to_winograd():
    """The two ways round differently, and each is exact under scaling by a power of two."""
    x, kernel, dy = operands((9, 8, 8, 128), 128)
    x[0], dy[1:4] = 0, 0
    usual, small, large = (
        [y / scale for y in compiled(x * scale, kernel, dy * scale)] for scale in (1, 2**-20, 2**30)
    )
    for y, y_small, y_large, power in zip(usual, small, large, (0, 0, 1)):
        np.testing.assert_array_equal(y_small / 2 ** (-20 * power), y)
        assert not np.array_equal(y_large / 2 ** (30 * power), y)


def test_stepping_aside_does_not_depend_on_the_number_of_threads():
    script = """
        import hashlib, numpy as np, rabbet

        rng = np.random.default_rng(0)
        x, kernel = (rng.normal(size=s) for s in ((9, 21, 22, 17), (3, 3, 17, 70)))
        x[3, 5:9, 7] = -9999
        gradient = rabbet.grad(lambda x, k: (rabbet.nn.conv(x, k) ** 2).sum(), (0, 1))
        results = rabbet.jit(gradient, executor="c")(x, kernel)
        print(hashlib.sha256(b"".join(y.numpy().tobytes() for y in results)).hexdigest())
    """
    assert len({run_python(script, RABBET_NUM_THREADS=n).stdout for n in "13"}) == 1
