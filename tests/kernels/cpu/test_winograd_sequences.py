"""Winograd's convolution along one axis is as good as a direct sum, or steps aside."""

import numpy as np
import pytest

import rabbet
from fuzzing.harness import counting_launches
from helpers import normal, run_python
from rabbet import nn
from rabbet_kernels.cpu import winograd_sequences
from rabbet_kernels.cpu.winograd_sequences import _Form


@pytest.fixture(params=[2, 3, 4, 5, 7])
def any_tile(request, monkeypatch):
    def form_for(kernel, y):
        tile = min(request.param, kernel[0])
        return _Form.in_twos(kernel[0]) if tile == 2 else _Form.in_pairs(kernel[0], tile)

    monkeypatch.setattr(winograd_sequences, "_form_for", form_for)


def compiled(x, kernel, dy, pads):
    def objective(x, kernel, dy):
        y = nn.conv(x, kernel, padding=[pads])
        return (y * dy).sum(), y

    with counting_launches() as launches:
        dx, y = rabbet.jit(rabbet.grad(objective, has_aux=True), executor="c")(x, kernel, dy)
    assert launches["winograd_sequences"] and not launches["contract"]
    return y.numpy(), dx.numpy()


@np.errstate(all="ignore")
def direct(x, kernel, dy, pads):
    padded, length = np.pad(x.astype("float64"), [(0, 0), pads, (0, 0)]), dy.shape[1]
    y, dx = np.zeros(dy.shape), np.zeros_like(padded)
    for tap, matrix in enumerate(kernel.astype("float64")):
        y += np.einsum("nlc,cf->nlf", padded[:, tap : tap + length], matrix)
        dx[:, tap : tap + length] += np.einsum("nlf,cf->nlc", dy, matrix)
    return y, dx[:, pads[0] : pads[0] + x.shape[1]]


def operands(shape, taps, filters, pads):
    dy = normal(shape[0], shape[1] + sum(pads) - taps + 1, filters, seed=1)
    return [np.maximum(normal(*shape), 0), normal(taps, shape[-1], filters) / 64, dy / 64]


def assert_as_good_as_direct(arrays, pads):
    """Each element is judged by the size of its own terms."""
    bounds = direct(*map(abs, arrays), pads)
    for got, want, bound in zip(compiled(*arrays, pads), direct(*arrays, pads), bounds):
        finite = np.isfinite(want)
        np.testing.assert_array_equal(got[~finite], want[~finite])
        assert (abs(got[finite] - want[finite]) <= 3e-6 * bound[finite]).all()


@pytest.mark.parametrize(
    ("shape", "taps", "filters", "pads"),
    [
        ((3, 211, 67), 5, 83, (0, 0)),
        ((9, 25, 64), 3, 64, (1, 1)),
        ((2, 100, 70), 4, 144, (3, 0)),
        ((1, 203, 64), 7, 65, (9, 8)),
        ((2, 99, 1365), 3, 70, (1, 1)),
        ((30, 8, 585), 7, 64, (3, 3)),
        ((30, 9, 64), 64, 64, (32, 31)),
        ((2, 99, 64), 40, 64, (20, 19)),
    ],
)
def test_an_extreme_value_spoils_only_the_sums_that_hold_it(shape, taps, filters, pads, any_tile):
    x, kernel, dy = operands(shape, taps, filters, pads)
    for value in (1, -9999, 1e20, -np.inf, np.nan):
        x[0, 0, 0] = x[-1, -1, -1] = dy[0, 6, 5] = value
        assert_as_good_as_direct([x, kernel, dy], pads)


@pytest.mark.parametrize("offset", [0, 5])
def test_it_rounds_no_more_than_a_direct_sum(offset, any_tile):
    x, (_, kernel, dy) = normal(4, 99, 128) + offset, operands((4, 99, 128), 7, 64, pads := (0, 0))
    want = direct(x, kernel, dy, pads)[0]
    # Rabbet's direct sum errs by 2.7e-7 here, and OpenBLAS's by 3.1e-7.
    assert np.std(compiled(x, kernel, dy, pads)[0] - want) < 3e-7 * np.std(want)


@pytest.mark.parametrize(
    ("kernel", "y", "tile"),
    [
        ((3, 128, 128), (8, 300, 128), 2),
        ((5, 128, 128), (8, 300, 128), 5),
        ((7, 128, 128), (8, 300, 128), 7),
        ((7, 128, 128), (1, 40, 128), 2),
        ((7, 512, 512), (8, 300, 512), 2),
    ],
)
def test_a_long_tile_is_chosen_where_it_repays_its_weights(kernel, y, tile):
    assert winograd_sequences._form_for(kernel, y).tile == tile


@pytest.mark.parametrize("taps", [3, 4, 5, 8])
def test_a_causal_convolution_sees_nothing_of_the_future(taps, any_tile):
    x, kernel, dy = operands((4, 61, 64), taps, 64, pads := (taps - 1, 0))
    before = compiled(x, kernel, dy, pads)[0]
    for time in (31, 30):
        x[:, time:] += 100
        np.testing.assert_array_equal(compiled(x, kernel, dy, pads)[0][:, :time], before[:, :time])


@pytest.mark.parametrize("tap", range(5))
def test_nothing_passes_through_a_tap_of_zero(tap, any_tile):
    x, kernel, dy = operands((4, 61, 64), 5, 131, pads := (0, 0))
    kernel[tap, :, 70] = 0
    assert_as_good_as_direct([x, kernel, dy], pads)
    before = compiled(x, kernel, dy, pads)[0]
    x[:, [20 + tap, 41 + tap]] += 100
    after = compiled(x, kernel, dy, pads)[0]
    np.testing.assert_array_equal(after[:, [20, 41], 70], before[:, [20, 41], 70])


def test_results_do_not_depend_on_the_number_of_threads():
    script = """
        import hashlib, numpy as np, rabbet

        rng = np.random.default_rng(0)
        x, kernel = (rng.normal(size=s) for s in ((1, 196, 64), (5, 64, 256)))
        x[0, 7, 7] = -9999
        y = rabbet.jit(lambda x, k: 2 * rabbet.nn.conv(x, k) + 1, executor="c")(x, kernel)
        print(hashlib.sha256(y.numpy().tobytes()).hexdigest())
    """
    assert len({run_python(script, RABBET_NUM_THREADS=n).stdout for n in "15"}) == 1
