"""Large shuffled batches are gathered by Rabbet, and must be those that Keras would make."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

from helpers import assert_close, normal
from keras_rabbet.src.data.arrays import batches_of
from rabbet_kernels.common import host_copies

X = normal(23, 140, 160)  # Four of these are large enough to be recycled.


@pytest.fixture(autouse=True)
def several_threads(monkeypatch):
    monkeypatch.setattr(host_copies, "PART_BYTES", 1000)
    monkeypatch.setenv("RABBET_NUM_THREADS", "5")


def on_disk(folder):
    np.save(folder / "x.npy", X)
    return np.load(folder / "x.npy", mmap_mode="r")


FORMS = {
    "plain": lambda _: X,
    "bytes": lambda _: (X * 40).astype("int8"),
    "float64": lambda _: X.astype("float64"),
    "strided": lambda _: X[::-1, :, ::2],
    "column-major": lambda _: np.asfortranarray(X),
    "big-endian": lambda _: (X * 40).astype(">i4"),
    "no columns": lambda _: X[:, :0],
    "frame": lambda _: pd.DataFrame(X[:, 0]),
    "on disk": on_disk,
}


@pytest.mark.parametrize("shuffle", [True, "batch", False])
@pytest.mark.parametrize("form", FORMS)
def test_the_batches_are_keras_own_even_if_all_are_kept(form, shuffle, tmp_path):
    adapter = ArrayDataAdapter(FORMS[form](tmp_path), np.arange(23), batch_size=4, shuffle=shuffle)
    kept = list(batches_of(adapter))
    for (x, y), (keras_x, keras_y) in zip(kept, adapter.get_numpy_iterator(), strict=True):
        np.testing.assert_array_equal(x, keras_x, strict=True)
        np.testing.assert_array_equal(y, keras_y, strict=True)


def test_a_batch_that_was_let_go_lends_its_memory_to_a_later_one():
    adapter, blocks = ArrayDataAdapter(X[:20], batch_size=4, shuffle=True), []
    for batch in batches_of(adapter):
        while not isinstance(batch, memoryview):
            batch = batch.base
        blocks.append(batch.obj)
    assert len(blocks) == 5 and len(set(map(id, blocks))) <= 2


@pytest.mark.parametrize("options", [{}, {"steps_per_execution": 3}, {"run_eagerly": True}])
def test_fit_meets_each_sample_with_its_own_target(options, executor):
    model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.GlobalAveragePooling1D()])
    model.compile("sgd", "mae", **options)
    offsets = np.arange(23, dtype="float32")[:, None]
    with pytest.warns(UserWarning, match="no trainable|not have any trainable"):
        history = model.fit(X, X.mean(1) + offsets, batch_size=4, epochs=2, verbose=0).history
    assert_close(history["loss"], [11.0, 11.0])
