"""Recurrent layers and loops in models: masks, unrolling, open loops and lookups in a cell."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import rabbet
from helpers import assert_close, normal

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")

X = normal(3, 5, 2)
MASK = np.array([[0, 0, 1, 0, 1], [1, 1, 0, 0, 0], [0, 0, 0, 0, 0]], bool)


class Readout(layers.Layer):
    state_size = output_size = 2

    def call(self, x, states):
        return ops.sigmoid(x + states[0]), [x + states[0]]


RECURRENT = {
    "lstm": lambda **options: layers.LSTM(2, **options),
    "gru": lambda **options: layers.GRU(2, **options),
    "simple": lambda **options: layers.SimpleRNN(2, **options),
    "custom": lambda **options: layers.RNN(Readout(), **options),
    "unrolled": lambda **options: layers.RNN(Readout(), unroll=True, **options),
}


@pytest.mark.parametrize("name", RECURRENT)
@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("zeros", [False, True])
def test_a_masked_step_repeats_an_output_and_never_the_initial_state(name, backwards, zeros):
    layer = RECURRENT[name](
        return_sequences=True, go_backwards=backwards, zero_output_for_mask=zeros
    )
    start = [rabbet.tensor(normal(3, 2, seed=i)) for i in range(1 + (name == "lstm"))]
    found, expected = layer(X, start, mask=MASK), np.zeros((3, 5, 2))
    for row, mask in enumerate(MASK[:2]):
        real = layer(X[row : row + 1, mask], [x[row : row + 1] for x in start])[0].array
        order = mask[::-1] if backwards else mask
        expected[row] = np.concatenate([np.zeros((1, 2)), real])[np.cumsum(order)]
        expected[row, ~order] *= not zeros
    assert_close(found, expected)
    layer.return_sequences = False
    assert_close(layer(X, start, mask=MASK), expected[:, -1])


def test_an_unrolled_cell_may_grow_its_state_and_add_losses():
    class Remember(layers.Layer):
        state_size = output_size = 2

        def get_initial_state(self, batch_size=None):
            return [ops.zeros((batch_size, 0, 2))]

        def call(self, x, states):
            self.add_loss(ops.sum(x))
            seen = ops.concatenate([states[0], x[:, None]], 1)
            return ops.max(seen, 1), [seen]

    model = keras.Sequential([keras.Input((5, 2)), layers.RNN(Remember(), unroll=True)])
    model.compile(loss="mae")
    assert_close(model.predict_on_batch(X), X.max(1))
    assert_close(model.test_on_batch(X, X.max(1)), X.sum())


@pytest.mark.parametrize("name", ["lstm", "gru", "simple"])
def test_a_built_in_layer_stays_one_loop_when_unrolled(name):
    layer = RECURRENT[name](unroll=True)
    start = [rabbet.ones((1, 2))] * (1 + (name == "lstm"))
    assert_close(layer(X, start), layer(X, [rabbet.ones((3, 2))] * len(start)))
    sizes = [len(rabbet.jit(layer).graph(normal(3, steps, 2)).nodes) for steps in (5, 50)]
    assert sizes[0] == sizes[1]


class Ponder(layers.Layer):
    """Takes as many noisy iterations as its input says."""

    def __init__(self, loop):
        super().__init__()
        self.loop, self.dense, self.drop = (
            loop,
            layers.Dense(2, "tanh"),
            layers.Dropout(0.3, seed=1),
        )

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x, training=False):
        def iteration(_, h):
            return h + 0.1 * self.dense(self.drop(h, training=training))

        iterations = ops.cast(ops.max(ops.abs(x)) * 4, "int32")
        if self.loop == "fori":
            return ops.fori_loop(0, iterations, iteration, x)
        return ops.while_loop(
            lambda i, _: i < iterations, lambda i, h: (i + 1, iteration(i, h)), (0, x)
        )[1]


class Spell(layers.Layer):
    state_size = output_size = 4

    def __init__(self):
        super().__init__()
        self.table = layers.Embedding(499, 4)

    def build(self, shape):
        self.table.build()

    def call(self, x, states):
        h = ops.tanh(states[0] + self.table(ops.cast(ops.abs(x[:, 0]) * 4, "int32")))
        return h, [h]


def trained(make_layer, eagerly):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((5, 2)), make_layer(), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=eagerly)
    for _ in range(2):
        model.train_on_batch(X, np.ones((3, *model.output_shape[1:])))
    return model


@pytest.mark.filterwarnings("error:.*cannot be compiled")
@pytest.mark.parametrize(
    "make_layer",
    [lambda: Ponder("while"), lambda: Ponder("fori"), lambda: layers.RNN(Spell())],
    ids=["while", "fori", "lookup"],
)
def test_a_compiled_step_trains_like_an_eager_one(make_layer):
    assert_close(*([v.numpy() for v in trained(make_layer, e).variables] for e in (False, True)))


def test_a_lookup_in_a_cell_updates_only_its_rows(monkeypatch):
    graphs, rewrite = [], rabbet.compiler.pipeline.update_used_rows

    def spy(*args):
        graphs.append(rewrite(*args))
        return graphs[-1]

    monkeypatch.setenv("RABBET_EXECUTOR", "c")
    monkeypatch.setattr(rabbet.compiler.pipeline, "update_used_rows", spy)
    trained(lambda: layers.RNN(Spell()), eagerly=False)
    whole = [n for g in graphs for n in g.nodes if any(y.shape == (499, 4) for y in n.outputs)]
    work = [n for n in whole if n.primitive.name != "broadcast_to"]
    assert [(n.primitive.name, n.params.get("add")) for n in work] == [("scatter", False)]
