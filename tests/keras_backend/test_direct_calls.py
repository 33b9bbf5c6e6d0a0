"""`model(x)` compiles by itself, and nobody can tell. Each script also runs op by op."""

import copy
import functools
import gc
import logging
import pickle
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import keras_hub
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops

import keras_models
import rabbet
from call_paths import (
    IDS,
    Own,
    Penalty,
    X,
    check,
    compiling,
    mlp,
    observe,
    patch,
    spying,
    stack,
    subclass,
    thrice,
)
from helpers import BARE, assert_close, in_a_thread, normal, run_python
from keras_rabbet.src.base import call_programs, direct_calls
from rabbet.guards import cache
from rabbet.runtime import devices

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* mask")


@pytest.fixture
def programs(monkeypatch):
    """A weak reference to each program that is made."""
    made, init = [], call_programs.CallProgram.__init__

    def noting(program, *args):
        init(program, *args)
        made.append(weakref.ref(program))

    monkeypatch.setattr(call_programs.CallProgram, "__init__", noting)
    return made


@pytest.mark.parametrize("name", ["images", "sequences", "transformer"])
def test_a_model_is_one_program_from_its_second_call(name):
    def script():
        model, x, _ = keras_models.MODELS[name]()
        return thrice(model, x), thrice(model, x, training=True)

    check(script, runs=4, tolerance=1e-4)


def test_a_user_gets_it_with_no_setting():
    script = """
    import keras, numpy as np, rabbet.core.primitive as core
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model(np.ones((1, 2))), model(np.ones((1, 2)))
    core.Primitive.bind = None
    print(np.array(model(np.full((1, 2), 3, "float32"))))
    """
    prelude = BARE + "from rabbet.runtime import devices; devices.prebuilt_cpu = devices.cpu\n"
    done = run_python(prelude + script.replace("\n    ", "\n"), RABBET_COMPILE_CALLS=None)
    assert done.stdout == "[[6.]]\n"


@pytest.mark.cuda
def test_a_call_compiles_on_a_gpu(gpu):
    model = stack(layers.Rescaling(2.0, 1.0))
    with compiling() as runs:
        assert_close([model(X) for _ in range(2)], [2 * X + 1] * 2)
        with devices.running_ahead():  # As in a generator that feeds `fit`.
            assert_close(model(X), 2 * X + 1)
    assert len(runs) == 1


def functional(dtype="float32"):
    x = keras.Input((4,), dtype=dtype)
    return keras.Model(x, [layers.Dense(2, dtype=dtype)(x), ops.sin(x) * np.arange(4.0), x])


FORMS = {
    "float64": lambda: X.astype("float64") / 3,
    "int64": lambda: (X * 3).astype("int64"),
    "strided": lambda: normal(3, 8)[:, ::2],
    "read-only": lambda: np.broadcast_to(X[0], (3, 4)),
    "no rows": lambda: X[:0],
    "a tensor": lambda: rabbet.tensor(X.T).T,
}


@pytest.mark.parametrize("form", FORMS)
def test_input_may_come_in_any_form(form):
    check(lambda: [thrice(make(), FORMS[form]()) for make in (mlp, functional)], runs=4)


def test_what_no_program_takes_leaves_the_layers_to_compile():
    check(lambda: thrice(functional(), pd.DataFrame(X)), runs=2)


def test_a_variable_as_an_argument_is_read_on_each_call():
    def script():
        add, x, seen = layers.Add(), keras.Variable(X), []
        for _ in range(3):
            seen.append(add([x, ops.ones(X.shape)]))
            x.assign(x * 2)
        return seen

    check(script, runs=2)


def test_an_input_of_64_bits_keeps_them(float64):
    check(lambda: thrice(functional("float64"), X.astype("float64") / 3), 2, tolerance=1e-13)


def test_nests_keep_their_structure_and_results_their_values():
    def script():
        a, b = keras.Input((4,), name="a"), keras.Input((4,), name="b")
        total = layers.Add()([a, b])
        model = keras.Model({"a": a, "b": b}, {"z": total, "pair": (a, [total, a * b])})
        x, t = X.copy(), rabbet.tensor(-X)
        results = [model({"b": -x, "a": x}) for _ in range(3)]
        results += [model({"a": t, "b": t}) for _ in range(3)]
        x[:] = 0
        assert all(y["z"] is y["pair"][1][0] for y in results) and results[-1]["pair"][0] is t
        assert len({repr(keras.tree.map_structure(type, y)) for y in results}) == 1
        return results

    check(script, runs=4)


def test_masks_go_in_and_come_out():
    def script():
        embed = stack(layers.Embedding(4, 4, mask_zero=True), shape=(3,), dtype="int32")
        x = keras.Input((3, 4))
        read = keras.Model(x, [layers.Dense(2)(x), layers.GlobalAveragePooling1D()(x)])
        seen = [observe(read, embed(ids)) for ids in (IDS, IDS, IDS[::-1])]
        assert seen[2][1][0].tolist() == (IDS[::-1] > 0).tolist()
        return seen, thrice(read, normal(2, 3, 4)), thrice(read, normal(2, 3, 4), mask=IDS != 1)

    check(script, runs=8)


def test_attention_still_strips_the_masks_of_its_inputs():
    def script():
        embed, attend = layers.Embedding(4, 4, mask_zero=True), layers.MultiHeadAttention(2, 2)
        return [observe(attend, x := embed(IDS), x, use_causal_mask=True) for _ in range(3)]

    check(script, runs=4)


def test_losses_are_those_of_the_last_call():
    def script():
        shared = layers.Dense(4, activity_regularizer="l2", kernel_regularizer="l1")
        block = stack(shared, layers.ActivityRegularization(l1=0.5))
        model = Own(block, block)
        seen = [observe(each, X * i) for each in (block, model) for i in range(1, 4)]
        assert [len(losses) for _, _, losses, _ in seen] == [3] * 3 + [5] * 3
        return seen

    check(script, runs=8)


def test_a_stateful_rnn_goes_on_and_is_reset():
    def script():
        model = stack(layers.LSTM(3, stateful=True, dropout=0.5), shape=(5, 4), batch_size=2)
        before = thrice(model, normal(2, 5, 4), training=True)
        model.layers[0].reset_state()
        return before, thrice(model, normal(2, 5, 4), training=True)

    check(script, runs=5)


def test_a_cell_keeps_its_dropout_mask_between_calls():
    def script():
        cell = layers.GRUCell(3, dropout=0.5)
        return thrice(cell, X, [normal(3, 3)], training=True), thrice(cell, X, [normal(3, 3)])

    check(script, runs=2)


def test_training_that_a_block_sets_reaches_the_layers_after_it():
    def script():
        block = keras.Model(x := keras.Input((4,)), layers.Dropout(0.5)(x, training=True))
        return thrice(Own(block, layers.GaussianNoise(1.0)), X)

    check(script, runs=4)


def test_augmentation_draws_the_same_numbers():
    def script():
        steps = layers.RandomFlip(), layers.RandomRotation(0.2), layers.RandomCrop(5, 6)
        pipeline = layers.Pipeline([*steps, layers.Resizing(4, 4)])
        return thrice(pipeline, normal(2, 8, 8, 3)), thrice(pipeline, normal(8, 8, 3))

    check(script, runs=4, tolerance=1e-4)


def test_a_layer_that_hands_back_its_argument_still_does():
    flip, images = layers.RandomFlip(), normal(2, 4, 4, 3)
    with compiling():
        for _ in range(3):
            assert flip(batch := {"images": images}) is batch
            assert flip(batch := {"images": ops.array(images)}) is batch


def test_a_layer_that_only_makes_a_view_needs_no_program():
    check(lambda: [thrice(layer, X) for layer in (layers.Reshape((2, 2)), layers.Dropout(0.5))], 0)


def test_a_large_pointwise_layer_is_left_to_fuse_with_its_neighbours(monkeypatch):
    monkeypatch.setattr(call_programs, "_WORTH_FUSING", X.size)
    check(lambda: thrice(Own(layers.Rescaling(2.0), layers.ReLU(), layers.Softmax()), X), runs=2)
    check(lambda: thrice(stack(layers.Rescaling(2.0), layers.ReLU()), X), runs=2)


def test_text_is_read_on_each_call_and_the_layers_after_it_compile():
    def script():
        words = layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=2)
        model = stack(words, layers.Embedding(4, 2), shape=(), dtype="string")
        return [model(np.array([text])) for text in ("a b", "b", "b a")]

    check(script, runs=2)


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("bad", [7, -1, np.nan, 2.0**32])
def test_a_bad_id_gives_the_same_error_and_state(bad, own):
    def script():
        first = layers.Lambda(lambda x: x, name="first") if own else layers.Identity()
        table = layers.Embedding(4, 2, name="table")
        x = keras.Input((3,), dtype="int32")
        model = keras.Model(x, layers.Dropout(0.5)(table(first(x))))
        seen = [observe(model, IDS.astype("float32"), training=True) for _ in range(4)]
        with pytest.raises(rabbet.BoundsError, match="table") as caught:
            model(np.where(IDS == 3, bad, IDS).astype("float32"), training=True)
        errors.append(str(caught.value))
        return seen, observe(model, IDS.astype("float32"), training=True)

    errors = []
    check(script, runs=6 if own else 4)
    assert errors[0] == errors[1]


# Each is given a Dense layer, an attention layer, a list of calls and `monkeypatch.setattr`.
HOOKS = {
    "an activation": lambda dense, _, calls, __: patch(dense, "activation", calls),
    "a partial": lambda dense, _, calls, __: setattr(
        dense, "activation", functools.partial(spying(calls, ops.tanh))
    ),
    "a regularizer": lambda dense, _, calls, __: setattr(
        dense, "activity_regularizer", Penalty(calls)
    ),
    "call, on the layer": lambda dense, _, calls, __: patch(dense, "call", calls),
    "a private method": lambda _, mha, calls, __: patch(mha, "_compute_attention", calls),
    "call, on the class": lambda _, mha, calls, by: patch(type(mha), "call", calls, by),
    "__call__, on the class": lambda _, mha, calls, by: patch(type(mha), "__call__", calls, by),
    "an overridden __call__": lambda dense, _, calls, __: subclass(dense, "__call__", calls),
    "an overridden method": lambda _, mha, calls, __: subclass(mha, "_compute_attention", calls),
    "a property": lambda dense, _, calls, by: by(
        type(dense), "kernel", property(spying(calls, type(dense).kernel.fget))
    ),
    "compute_mask": lambda dense, _, calls, __: subclass(dense, "compute_mask", calls),
}


@pytest.mark.parametrize("calls_before", [0, 2])
@pytest.mark.parametrize("hook", HOOKS)
def test_the_users_code_runs_once_for_each_call(hook, calls_before, monkeypatch):
    dense, attend, calls = layers.Dense(4), layers.MultiHeadAttention(1, 2), []
    model = keras.Model(x := keras.Input((3, 4)), attend(y := dense(x), y))
    with compiling() as runs:
        for _ in range(calls_before):
            model(normal(2, 3, 4))
        assert len(runs) == calls_before // 2
        HOOKS[hook](dense, attend, calls, monkeypatch.setattr)
        for count in range(1, 6):
            model(normal(2, 3, 4))
            assert len(calls) == count
    assert len(runs) > calls_before // 2  # The other layers compile.


def test_lambdas_operations_and_cells_print_on_each_call(capsys, caplog):
    class Noisy(keras.Operation):
        def call(self, x):
            return print("operation") or x

    class Cell(layers.SimpleRNNCell):
        def call(self, x, states):
            return print("cell") or super().call(x, states)

    x = keras.Input((2, 4))
    outputs = layers.Lambda(lambda x: print("lambda") or x)(x), Noisy()(x), layers.RNN(Cell(2))(x)
    models = [keras.Model(x, y) for y in outputs]
    capsys.readouterr()
    with compiling(), caplog.at_level(logging.DEBUG, "rabbet"):
        for model in models * 4:
            model(normal(1, 2, 4))
    assert capsys.readouterr().out.split() == ["lambda", "operation", "cell", "cell"] * 4
    assert f"'{models[0].name}' is not compiled. It may run code from {__name__}" in caplog.text


def test_a_lambda_from_a_file_prints_on_each_call(capsys):
    model = copy.deepcopy(stack(layers.Lambda(lambda x: print("lambda") or x * 2)))
    capsys.readouterr()
    with compiling():
        thrice(model, X)
    assert capsys.readouterr().out.split() == ["lambda"] * 3


def test_code_that_a_call_never_runs_does_not_stop_it():
    class Trained(keras.Model):
        def train_step(self, data):
            raise NotImplementedError

    def script():
        options = {"kernel_constraint": lambda w: w, "kernel_regularizer": lambda w: ops.sum(w)}
        x = keras.Input((4,))
        model = Trained(x, layers.Dense(2, **options)(layers.Dense(2)(x)))
        model.compile("sgd", lambda y, guess: y - guess)
        return thrice(model, X)

    check(script, runs=2)


def test_a_layer_of_keras_that_sets_an_attribute_stays_eager():
    with keras.RematScope("activations"):  # It swaps the layer's activation for each call.
        model = stack(layers.Dense(2, "tanh"))
    check(lambda: thrice(model, X), runs=0)
    assert model.layers[0].activation is keras.activations.tanh


def test_rematerialized_layers_compile():
    def script():
        with keras.RematScope("full"):
            return thrice(mlp(), X, training=True)

    check(script, runs=2)


def with_lora(model):
    model.layers[0].enable_lora(2)
    model.layers[0].lora_kernel_b.assign(normal(2, 8))


EDITS = {
    "a weight": lambda model: model.weights[0].assign(model.weights[0] * 2),
    "a training step": lambda model: (
        model.compile("sgd", "mse") or model.train_on_batch(X, X[:, :2])
    ),
    "a rate": lambda model: setattr(model.layers[2], "rate", 0.25),
    "an activation": lambda model: setattr(model.layers[0], "activation", ops.relu),
    "trainable": lambda model: setattr(model, "trainable", False),
    "a dtype policy": lambda model: setattr(model.layers[3], "dtype_policy", "mixed_float16"),
    "int8": lambda model: model.quantize("int8", verbose=False),
    "one layer in int4": lambda model: model.layers[0].quantize("int4"),
    "LoRA": with_lora,
    "another layer": lambda model: model.add(layers.Softmax()),
    "a layer less": lambda model: model.pop(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_change_shows_in_the_next_call(edit):
    def script():
        before = thrice(model := mlp(), X, training=True)
        EDITS[edit](model)
        return before, thrice(model, X, training=True)

    runs = 5 if edit in ("a weight", "a training step") else 4
    check(script, runs, tolerance=2e-3 if edit == "a dtype policy" else 1e-4)


def test_a_pipeline_may_be_edited_in_place():
    pipeline = layers.Pipeline([layers.Rescaling(2.0), layers.Rescaling(4.0)])
    with compiling() as runs:
        thrice(pipeline, X)
        pipeline.layers.pop()
        assert_close([pipeline(X) for _ in range(3)], [2 * X] * 3)
    assert len(runs) == 4


def test_a_block_follows_the_precision_around_it():
    def script():
        block, mixed = layers.Dense(4, dtype="mixed_bfloat16"), Own(layers.Dense(4))
        mixed.dtype_policy = "mixed_float16"
        return thrice(block, X), thrice(mixed, X), thrice(mixed.blocks[0], X)

    check(script, runs=6, tolerance=1e-2)


def test_compiled_functions_and_stateless_calls_see_every_op():
    def script():
        warm = thrice(model := mlp(), X)
        weights, state = model.trainable_weights, model.non_trainable_variables
        gradient = rabbet.jit(rabbet.grad(lambda _, x: ops.sum(model(x) ** 2), (0, 1)))
        results = [gradient(weights, X) for _ in range(2)]
        for scale in range(3):
            results.append(model.stateless_call([w * scale for w in weights], state, X))
            with keras.StatelessScope([(weights[0], weights[0] * scale)]):
                results.append(model(X))
        return warm, results

    check(script, runs=2)


def test_calibration_sees_every_batch():
    def script():
        block = stack(layers.Dense(8), shape=(None, 8))
        model = stack(table := layers.Embedding(9, 8), block, shape=(4,), dtype="int32")
        for _ in range(2):
            block(normal(1, 4, 8))
        config = keras.quantizers.GPTQConfig(
            list(np.random.default_rng(0).integers(0, 9, (4, 1, 4), "int32")),
            lambda ids: ids,
            num_samples=4,
            sequence_length=4,
            group_size=-1,
            quantization_layer_structure={
                "pre_block_layers": [table],
                "sequential_blocks": [block],
            },
        )
        model.quantize(config=config, verbose=False)
        return model.get_weights()

    check(script, runs=1)


SWITCHES = {
    "the variable": lambda _, patch: patch.setenv("RABBET_COMPILE_CALLS", "0"),
    "the numpy executor": lambda _, patch: patch.setenv("RABBET_EXECUTOR", "numpy"),
    "run_eagerly": lambda model, _: model.compile(run_eagerly=True),
    "no prebuilt kernels": lambda _, patch: patch.setattr(devices, "prebuilt_cpu", lambda: None),
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_it_can_be_turned_off(switch):
    for model in (mlp(), Own(mlp())):
        with compiling() as runs, pytest.MonkeyPatch.context() as patch:
            thrice(model, X)
            SWITCHES[switch](model, patch)
            thrice(model, X)
        assert len(runs) == 2


def test_the_other_tests_have_an_eager_oracle(programs):
    thrice(mlp(), X)
    assert not programs


def test_threads_share_a_model():
    model = stack(layers.Dense(4, activity_regularizer="l1"), layers.Dense(2))
    inputs = [normal(1 + i % 2, 4, seed=i) for i in range(40)]
    expected = [model(x) for x in inputs]
    with compiling() as runs, ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(model, inputs)), expected)
        runs.clear()
        assert_close(list(pool.map(model, inputs)), expected)
    assert len(runs) == 40


def test_the_blocks_of_a_call_see_all_of_another_threads_change_or_none():
    model = Own(*(layers.Dense(4, use_bias=False) for _ in range(2)))
    model(X)
    model.set_weights([np.eye(4)] * 2)
    with compiling() as runs:
        thrice(model, X)
        runs.clear()
        model.between = lambda: in_a_thread(lambda: model.set_weights([2 * np.eye(4)] * 2))
        assert_close(model(X), X)
        assert len(runs) == 1
        model.between = lambda: None
        assert_close(model(X), 4 * X)


def test_copies_and_files_have_their_own_weights(tmp_path):
    with compiling():
        expected = thrice(model := mlp(), X)[0][0]
        model.save(tmp_path / "model.keras")
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        copies.append(keras.saving.load_model(tmp_path / "model.keras"))
        model.weights[-1].assign([5, 5])
        for other in copies:
            assert_close([other(X) for _ in range(3)], [expected] * 3)


def test_models_and_replaced_weights_are_freed(programs):
    with compiling():
        thrice(model := mlp(), X)
        kernel = weakref.ref(model.weights[0]._cell)
        model.quantize("int8", verbose=False)
        gc.collect()
        assert kernel() is None
        thrice(model, X)
    model = weakref.ref(model)
    gc.collect()
    assert model() is None and [program() for program in programs] == [None, None]


@pytest.mark.parametrize(("uses", "compiled"), [(1, 0), (2, 5), (3, 6)])
def test_shapes_that_do_not_last_are_soon_left_alone(uses, compiled, programs):
    model = stack(layers.Dense(2), layers.Dense(2))
    with compiling() as runs:
        for rows in np.repeat(range(1, 40), uses):
            model(normal(rows, 4))
        assert len(programs) == compiled
        runs.clear()
        for _ in range(8):
            model(normal(40, 4))
    assert len(runs) >= 5


def test_a_block_seldom_looks_for_a_program_until_its_shape_settles(monkeypatch):
    model, lookups = Own(layers.Dense(2)), []
    patch(cache.TraceCache, "find", lookups, monkeypatch.setattr)
    with compiling() as runs:
        for rows in range(128):
            model(normal(rows, 4))
        assert len(lookups) == 32 + 3 * 4
        for _ in range(40):
            model(normal(200, 4))
    assert len(runs) == 39


def test_a_value_that_changes_on_each_call_is_seldom_traced_and_gives_no_warning(programs):
    model = stack(layers.Rescaling(1.0))
    with compiling(), warnings.catch_warnings(action="error"):
        for model.layers[0].scale in range(150):
            assert_close(model(X), X * model.layers[0].scale)
    assert 10 < len(programs) < 20


def test_what_a_layer_keeps_is_bounded(programs, monkeypatch):
    monkeypatch.setattr(cache, "MAX_TRACES", 2)
    monkeypatch.setattr(direct_calls, "MAX_TRACES", 2)
    layer = layers.Rescaling(2.0)
    with compiling():
        for rows in (*np.repeat(range(1, 5), 2), *range(5, 30)):
            layer(normal(rows, 4))
    gc.collect()
    assert [program() is None for program in programs] == [True, True, False, False]
    assert len(layer._direct_calls._uses) <= 5


def test_the_blocks_of_a_huge_model_do_not_all_pack_their_weights(programs, monkeypatch):
    monkeypatch.setattr(direct_calls, "_MAX_PACKED_BYTES", 3 * 256 * 256 * 4 // 2)
    check(lambda: thrice(Own(*(layers.Dense(256) for _ in range(4))), normal(64, 256)), runs=4)
    assert len(programs) == 2


def test_keras_hubs_models_compile():
    def script():
        sizes = {"num_layers": 1, "num_heads": 2, "hidden_dim": 8, "intermediate_dim": 8}
        bert = keras_hub.models.BertBackbone(9, **sizes)
        task = keras_hub.models.GPT2CausalLM(keras_hub.models.GPT2Backbone(9, **sizes), None)
        given = {"token_ids": IDS, "padding_mask": IDS > 0}
        return thrice(bert, {**given, "segment_ids": IDS * 0}, training=True), thrice(task, given)

    check(script, runs=4, tolerance=1e-4)


def test_keras_hubs_preprocessing_draws_anew_on_each_call():
    with compiling() as runs:
        masker = keras_hub.layers.MaskedLMMaskGenerator(50, 0.5, 0, mask_selection_length=8)
        results = [np.array(masker(np.arange(1, 17)[None])["token_ids"]) for _ in range(4)]
    assert len({y.tobytes() for y in results}) == 4 and not runs
