"""`model(x)` compiles under `rabbet.grad` too. Each script also runs op by op."""

import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import keras_hub
import numpy as np
import pytest
from keras import layers, ops

import keras_models
import rabbet
from call_paths import IDS, Own, X, check, compiling, mlp, observe, stack
from fuzzing import harness
from helpers import assert_close, normal
from rabbet.runtime import taped
from rabbet.transforms.autodiff import push_forward

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* mask")


def total(result):
    return sum(ops.mean(ops.sin(ops.cast(y, "float32"))) for y in keras.tree.flatten(result))


def step(model, x, loss=total, **options):
    """The gradients of the weights, and all that the call leaves behind."""

    def objective(_):
        seen = observe(model, x, **options)
        return loss(seen[0]) + sum(model.losses), seen

    return rabbet.grad(objective, has_aux=True)(model.trainable_weights)


def steps(model, x, count=3, **options):
    return [step(model, x, **options) for _ in range(count)]


@pytest.mark.parametrize("name", ["images", "sequences", "transformer"])
def test_a_model_and_its_gradient_are_compiled_from_the_second_step(name):
    def script():
        model, x, _ = keras_models.MODELS[name]()
        return steps(model, x, training=True), model(x), steps(model, x)

    check(script, runs=4, tolerance=1e-4)


def test_the_gradient_is_that_of_the_arithmetic():
    model = stack(layers.Dense(2, use_bias=False), layers.Activation("exponential"))
    kernel = model.get_weights()[0]
    gradient = rabbet.grad(lambda _, x: ops.sum(model(x)), (0, 1))
    with compiling() as runs:
        found = [gradient(model.weights, X) for _ in range(3)]
    y = np.exp(X @ kernel)
    assert_close(found, [([X.T @ y], y @ kernel.T)] * 3)
    assert len(runs) == 2


@pytest.mark.cuda
def test_it_compiles_on_a_gpu(gpu):
    model = stack(layers.Dense(2, use_bias=False))
    with compiling() as runs:
        found = [rabbet.grad(lambda _: ops.sum(model(X)))(model.weights) for _ in range(3)]
    assert_close(found, [[X.T @ np.ones((3, 2), "float32")]] * 3, 2e-3)
    assert len(runs) == 2


def test_attention_keeps_no_scores():
    x = keras.Input((70, 8))
    model = keras.Model(x, layers.MultiHeadAttention(2, 16)(x, x, use_causal_mask=True))
    with harness.counting_launches() as launches:
        check(lambda: steps(model, normal(2, 70, 8)), runs=2)
    assert launches["attention"] == launches["attention_grad"] == 1


def test_keras_hubs_models_and_mixed_precision():
    def script():
        sizes = {"num_layers": 1, "num_heads": 2, "hidden_dim": 8, "intermediate_dim": 8}
        model = keras_hub.models.GPT2Backbone(9, **sizes, dtype="mixed_float16")
        return steps(model, {"token_ids": IDS, "padding_mask": IDS > 0}, training=True)

    check(script, runs=2, tolerance=2e-2)


def test_the_blocks_of_the_users_model_compile_and_its_code_runs(capsys):
    def script():
        shared = stack(layers.Dense(4, activity_regularizer="l2"), layers.BatchNormalization())
        model = Own(shared, layers.Dense(4, "tanh"), shared)
        model(X)
        model.between = lambda: print("between")
        return steps(model, X, training=True)

    check(script, runs=8, tolerance=1e-4)
    assert capsys.readouterr().out.count("between") == 2 * 3 * 3


def heads(count):
    x = keras.Input((4,))
    hidden = layers.Dense(3)(x)
    # The last one's derivative is infinite.
    outputs = [layers.Dense(1)(hidden) for _ in range(count)] + [ops.sqrt(hidden - hidden)]
    return keras.Model(x, outputs)


def test_an_unused_output_gives_no_gradient_whichever_it_is(monkeypatch):
    monkeypatch.setattr(taped, "_MAX_PATTERNS", 3)

    def script():
        model = heads(4)
        seen = [step(model, X, lambda y, i=i: total(y[i])) for i in (0, 0, 0, 1, 0, 2, 3, 1)]
        assert all(np.isfinite(x).all() for gradients, _ in seen for x in gradients)
        return seen

    check(script, runs=7)


def test_each_gradient_may_be_of_other_weights(monkeypatch):
    monkeypatch.setattr(taped, "_MAX_PATTERNS", 3)

    def script():
        weights = (model := mlp()).trainable_weights
        gradient = rabbet.grad(lambda _: total(model(X, training=True)))
        return [gradient(weights[i:]) for i in (0, 0, 1, 2, 3, 0)]

    check(script, runs=4, tolerance=1e-4)


def test_the_gradient_is_at_the_values_that_the_call_saw():
    def script():
        model, seen = stack(layers.Dense(3, "tanh"), layers.Dense(2)), []

        def loss(_):
            first = model(x := X.copy())
            x[:] = 0
            model.weights[2].assign(model.weights[2] * 2)
            return total(first) + total(model(X) ** 2)

        for _ in range(3):
            seen.append(rabbet.grad(loss)(model.weights))
        return seen

    check(script, runs=5, tolerance=1e-4)


def test_a_variable_that_the_call_assigns_gets_the_gradient_of_all_its_reads():
    def script():
        model = stack(layers.BatchNormalization(momentum=0.5))
        gradient = rabbet.grad(lambda _: total([model(X), model(X, training=True), model(X)]))
        return [gradient(model.weights) for _ in range(3)]

    check(script, runs=7, tolerance=1e-4)


def test_second_and_forward_derivatives():
    def script():
        model = stack(layers.Dense(3, "tanh"), layers.Dense(1))
        slope = rabbet.grad(lambda x: ops.sum(model(x)))
        penalty = rabbet.grad(lambda _: total(model(X)) + ops.sum(slope(X) ** 2))
        x = rabbet.tensor(X)
        forward = [push_forward(lambda given: [model(*given)], [x], [x]) for _ in range(3)]
        return forward, [penalty(model.weights) for _ in range(3)]

    check(script, runs=5)


def test_remat_and_custom_gradients_see_every_op():
    def script():
        model = stack(layers.Dense(4, "tanh"))

        @ops.custom_gradient
        def doubled(x):
            return model(x), lambda upstream, variables: (upstream, [2 * w for w in variables])

        gradient = rabbet.grad(lambda _: total([keras.remat(model)(X), doubled(X)]))
        return [gradient(model.weights) for _ in range(3)]

    check(script, runs=0)


def test_a_stopped_gradient_stays_stopped():
    def script():
        hidden = layers.Dense(2)(x := keras.Input((4,)))
        return steps(keras.Model(x, layers.Dense(2)(ops.stop_gradient(hidden) * hidden)), X)

    check(script, runs=2)


def test_a_tensor_that_a_layer_holds_gets_its_gradient():
    def loss(scale):
        layer = layers.Rescaling(scale)
        return total([layer(X) for _ in range(3)])

    check(lambda: rabbet.grad(loss)(2.0), runs=0)


def test_a_bad_id_raises_and_changes_nothing():
    model = stack(
        layers.Embedding(4, 2, name="table"), layers.Dropout(0.5), shape=(3,), dtype="int32"
    )
    with compiling() as runs:
        *_, before = steps(model, IDS, training=True)[-1][1]
        with pytest.raises(rabbet.BoundsError, match=r"table.*7"):
            step(model, IDS + 4 * (IDS == 3).astype("int32"), training=True)
    assert_close([np.array(x) for x in model.variables], before, 0)
    assert len(runs) == 2


def test_a_gradient_lost_in_numpy_is_still_noticed():
    first, second, other = mlp(), stack(layers.Dense(1), shape=(2,)), stack(layers.Dense(1))
    weights = first.trainable_weights
    with compiling() as runs, warnings.catch_warnings(action="error"):
        for _ in range(3):
            with pytest.raises(ValueError, match="6 of the 6 weights"):
                rabbet.grad(lambda _: total(second(np.array(first(X)))))(weights)
            assert_close(rabbet.grad(lambda _: total(other(X)))(weights[-1]), np.zeros(2, "f"))
    assert len(runs) == 6


def test_threads_share_a_model():
    model = stack(layers.Dense(4, "tanh"), layers.Dense(2))
    inputs = [normal(1 + i % 2, 4, seed=i) for i in range(40)]

    def gradient(x):
        return rabbet.grad(lambda _: total(model(x)))(model.weights)

    expected = [*map(gradient, inputs)]
    with compiling() as runs, ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(gradient, inputs)), expected)
        runs.clear()
        assert_close(list(pool.map(gradient, inputs)), expected)
    assert len(runs) == 40


def test_residuals_end_with_the_step(monkeypatch):
    kept, forward = [], taped._Halves.forward

    def noting(halves, inputs):
        outputs, residuals = forward(halves, inputs)
        kept.extend(weakref.ref(x) for x in residuals if x.shape == (3, 8))
        return outputs, residuals

    monkeypatch.setattr(taped._Halves, "forward", noting)
    model = mlp()
    gc.disable()
    try:
        with compiling():
            results = steps(model, X, training=True)
        assert results and kept and not any(x() is not None for x in kept)
    finally:
        gc.enable()
