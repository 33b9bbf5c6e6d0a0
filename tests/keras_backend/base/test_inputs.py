"""What a model makes of 64-bit integers and of sparse data."""

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from keras import layers, ops

import rabbet
from helpers import assert_close, normal


class Hashing(keras.Model):
    def call(self, ids):
        return ids * 100_003 % 1000


def as_generator(x):
    return ((x[i : i + 1],) for i in range(len(x)))


WAYS_IN = {
    "call": lambda model, x: model(x),
    "call on a tensor": lambda model, x: model(ops.array(x)),
    "call on a frame": lambda model, x: model(pd.DataFrame(x)),
    "predict": lambda model, x: model.predict(x, batch_size=1, verbose=0),
    "predict on a frame": lambda model, x: model.predict(pd.DataFrame(x), batch_size=1, verbose=0),
    "predict on a generator": lambda model, x: model.predict(as_generator(x), verbose=0),
    "a batch": lambda model, x: model.predict_on_batch(x),
    "a batch as a list": lambda model, x: model.predict_on_batch(x.tolist()),
    "a batch as a frame": lambda model, x: model.predict_on_batch(pd.DataFrame(x)),
    "a batch of objects": lambda model, x: model.predict_on_batch(x.astype(object)),
}


@pytest.mark.parametrize("way", WAYS_IN)
@pytest.mark.parametrize("dtype", ["int64", "uint64"])
@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_row_of_ids_does_not_depend_on_its_neighbours(way, dtype, run_eagerly):
    model, ids = Hashing(), np.array([[70_001], [2**41 + 5]], dtype)
    model.compile(run_eagerly=run_eagerly)
    for rows in (ids, ids[:1]):
        np.testing.assert_array_equal(WAYS_IN[way](model, rows), rows * 100_003 % 1000)


@pytest.mark.filterwarnings("ignore:The model does not have any trainable")
@pytest.mark.parametrize("run_eagerly", [False, True])
def test_ids_and_targets_keep_their_width_in_training(run_eagerly):
    class Fitted(Hashing):
        def compute_loss(self, x, y, y_pred, sample_weight, training):
            return ops.mean(abs(y_pred - y * 50_000 // 50_000))

    model, ids = Fitted(), np.array([[70_001], [2**41 + 5]])
    model.compile("sgd", run_eagerly=run_eagerly)
    data = ids, ids * 100_003 % 1000 + 90_000
    assert model.fit(*data, batch_size=1, verbose=0).history["loss"] == [90_000]
    assert model.evaluate(*data, batch_size=1, verbose=0) == 90_000
    assert model.train_on_batch(data[0][:1], data[1][:1]) == 90_000


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
@pytest.mark.parametrize("name", ["mod", "floor_divide", "minimum", "equal", "greater"])
def test_an_op_narrows_its_result_and_not_its_operands(name, dtype):
    ids = np.array([2**40 + 1000, 2**32 + 3, 1000], dtype)
    result = getattr(ops, name)(ids, 1000)
    assert result.tolist() == getattr(np, name)(ids, 1000).tolist()
    assert result.dtype == getattr(ops, name)(keras.KerasTensor((3,), dtype), 1000).dtype


def test_python_numbers_and_the_engine_still_default_to_32_bits():
    tensors = ops.array([1, 2]), ops.array(np.int64(1)), rabbet.tensor(np.arange(3))
    assert [x.dtype for x in tensors] == ["int32"] * 3


@pytest.mark.parametrize("from_logits", [False, True])
def test_a_negative_label_points_to_ignore_class(from_logits):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits)
    with pytest.raises(ValueError, match=r"label -100 .*ignore_class"):
        loss(np.array([1, -100]), np.ones((2, 3)))


def test_64_bit_ids_ride_through_loops_and_branches_whose_ops_narrow():
    class Halving(keras.Model):
        def call(self, ids):
            ids = ops.cond(ops.any(ids > 0), lambda: ids, lambda: ops.negative(ids))
            return ops.while_loop(lambda x: ops.any(x > 9), lambda x: ops.floor_divide(x, 2), ids)

    for run in (Halving(), Halving().predict_on_batch):
        assert run(np.array([[-40]])).tolist() == [[5]]


def lookup_after(cast, kind):
    """A model whose result is the id that its `Embedding` was given."""
    rows = keras.initializers.Constant(np.arange(400)[:, None])

    class Casting(layers.Embedding):
        def call(self, ids):
            return super().call(cast(ids))

    class Subclassed(keras.Model):
        def call(self, ids):
            return self.table(cast(ids))

    if kind == "embedding":
        return keras.Sequential([keras.Input((1,), dtype="int32"), Casting(400, 1, rows)])
    table = layers.Embedding(400, 1, rows)
    if kind == "functional":
        ids = keras.Input((1,), dtype="int32")
        return keras.Model(ids, table(cast(ids)))
    model = Subclassed()
    model.table = table
    return model


@pytest.mark.parametrize("kind", ["functional", "subclassed", "embedding"])
def test_an_embedding_takes_the_ids_that_the_user_cast(kind):
    model = lookup_after(lambda ids: ops.cast(ids, "uint8"), kind)
    for run in (model, model.predict_on_batch):
        assert ops.ravel(run(np.array([[300], [1000], [-1]]))).tolist() == [44, 232, 255]


@pytest.mark.parametrize("kind", ["functional", "subclassed", "embedding"])
def test_widening_hides_no_id_that_keras_wrapped(kind):
    model = lookup_after(lambda ids: ops.cast(ids, "int64"), kind)
    for run in (model, model.predict_on_batch):
        with pytest.raises(rabbet.BoundsError, match=f"id {2**32 + 1} "):
            run(np.array([[2**32 + 1]]))


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.coo_array, np.asarray])
def test_a_sparse_input_is_made_dense(kind, tmp_path):
    x, y = np.maximum(normal(6, 3), 0), normal(6, 2)
    model = keras.Sequential([keras.Input((3,), sparse=True), layers.Dense(2, use_bias=False)])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    (kernel,) = model.get_weights()
    model.fit(kind(x), y, verbose=0)
    expected = x @ (kernel - x.T @ (x @ kernel - y) / y.size)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.inputs[0].sparse
    for each in (loaded, keras.Model(model.inputs[0], model.outputs[0])):
        assert_close([each(kind(x)), each.predict(kind(x), verbose=0)], [expected] * 2)
