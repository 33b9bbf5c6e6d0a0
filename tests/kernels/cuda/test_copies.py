"""Batches and results travel beside the kernels, and the host runs ahead of them."""

import keras
import numpy as np
import pytest
from keras import layers

import rabbet
from emulation import emulator
from helpers import assert_close, normal
from rabbet.runtime import devices
from rabbet_kernels.common import host_copies
from rabbet_kernels.cuda import copies

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(copies, "LARGE_BYTES", 64)
    monkeypatch.setattr(host_copies, "PART_BYTES", 64)
    monkeypatch.setattr(copies, "PIECE_BYTES", 1000)


def doubler(width):
    model = keras.Sequential([keras.Input((width,)), layers.Rescaling(2.0)])
    model.compile(loss="mse")
    return model


@pytest.mark.parametrize("verbose", [0, 1])
@pytest.mark.parametrize("width", [1, 37, 4099])
def test_every_batch_and_result_arrives_whole(gpu, width, verbose):
    x, model = normal(23, 2 * width)[::-1, ::2], doubler(width)
    np.testing.assert_array_equal(model.predict(x, batch_size=4, verbose=verbose), 2 * x)
    assert_close(model.evaluate(x, x, batch_size=4, verbose=verbose), float((x**2).mean()))


def test_uploads_of_changing_sizes_do_not_overtake_each_other(gpu):
    function, batches = rabbet.jit(lambda x: x + 1), [normal(n) + n for n in (3, 90, 91, 3) * 3]
    with devices.running_ahead():
        results = [function(x) for x in batches]
    assert_close(results, [x + 1 for x in batches])


@pytest.mark.emulated
@pytest.mark.parametrize("verbose", [0, 1])
def test_a_result_is_read_while_the_next_batch_is_still_queued(gpu, monkeypatch, verbose):
    model, download, launch = doubler(37), copies.Copier.download, emulator.Module.launch
    model.predict(normal(8, 37), batch_size=4, verbose=0)
    before, ran, seen = gpu.machine.counts["graph"], [], []

    def spy(*arguments):
        download(*arguments)
        seen.append((gpu.machine.counts["graph"] - before, len(ran)))

    monkeypatch.setattr(copies.Copier, "download", spy)
    monkeypatch.setattr(emulator.Module, "launch", lambda *given: ran.append(launch(*given)))
    model.predict(normal(16, 37), batch_size=4, verbose=verbose)
    # Batches queued, and batches computed: the fake does only what is waited for.
    assert seen == [(2, 1), (3, 2), (4, 3), (4, 4)]


@pytest.mark.parametrize("verbose", [0, 1])
@pytest.mark.parametrize("row", [0, 5, 11])
def test_a_bad_id_stops_predict(gpu, row, verbose):
    with keras.device("cpu"):
        model = keras.Sequential([keras.Input((3,), dtype="int32"), layers.Embedding(9, 4)])
    ids = np.ones((12, 3), "int32")
    bad = np.where(np.arange(12)[:, None] == row, 77, ids)
    with pytest.raises(rabbet.BoundsError, match="id 77"):
        model.predict(bad, batch_size=2, verbose=verbose)
    assert_close(model.predict(ids, batch_size=2, verbose=0), model.get_weights()[0][ids])


def test_a_call_that_outgrows_its_trace_is_made_again_at_once(gpu):
    count = rabbet.jit(lambda x: keras.ops.bincount(x, minlength=3))
    batches = [np.array(x, "int32") for x in ([0, 1], [4, 1], [2, 2])]
    with devices.running_ahead():
        results = [count(x) for x in batches]
    assert [y.numpy().tolist() for y in results] == [[1, 1, 0], [0, 1, 0, 0, 1], [0, 0, 2]]
