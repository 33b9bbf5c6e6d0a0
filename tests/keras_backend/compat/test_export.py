"""Exported models in ONNX Runtime, against `predict` or the NumPy executor."""

import re

import keras
import numpy as np
import onnx
import optree
import pytest
from keras import layers, ops

import keras_models
import rabbet
from helpers import assert_close, run_python
from keras_models import floats, ints
from onnx_files import runner, to_onnx
from op_cases import CASES
from rabbet.core.primitive import PRIMITIVES, Alias
from rabbet.export.onnx.sampling import Input
from rabbet.export.onnx.translation import RULES
from small_workloads import WORKLOADS

pytestmark = pytest.mark.usefixtures("seeded_on_numpy")


@pytest.fixture
def exported(tmp_path):
    def export(model, **options):
        model.export(tmp_path / "model.onnx", format="onnx", verbose=False, **options)
        return onnx.load(tmp_path / "model.onnx")

    return export


def assert_agrees(proto, model, *batches, tolerance=1e-5):
    run = runner(proto)
    for x in batches:
        assert_close(run(x), optree.tree_leaves(model.predict_on_batch(x)), tolerance)


def of(shape, *stack, dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *stack])


UNEXPORTABLE = {
    *("all_gather", "all_reduce", "broadcast", "random_bits", "conjugate", "imag", "fft"),
    *("callback", "hash_decimals"),
    *("average_pool_grad", "conv_kernel_grad", "max_pool_grad"),
    *("cholesky", "eig", "eigh", "lu", "qr", "slogdet", "solve", "svd"),
}


def test_every_primitive_has_a_rule_or_is_known_to_lack_one():
    needed = {name for name, p in PRIMITIVES.items() if not (isinstance(p, Alias) or p.decompose)}
    assert needed ^ set(RULES) == UNEXPORTABLE


@pytest.mark.parametrize("name", CASES)
def test_each_op_matches_numpy_or_is_refused_by_name(name):
    function, oracle, inputs, _ = CASES[name]
    inputs = [np.asarray(rabbet.tensor(x)) for x in inputs]
    graph = rabbet.jit(function).graph(*inputs)
    count = len(graph.outputs)
    arguments = (
        lambda *xs: optree.tree_leaves(function(*xs)),
        [Input(f"x{i}", x.shape, x.dtype.name) for i, x in enumerate(inputs)],
        lambda: ["y"] * count,
    )
    refused = UNEXPORTABLE | {"bitcast", "sparse_conv_kernel_grad"}  # The last decomposes to one.
    is_wide = any(t in repr(graph) for t in ("complex", "uint64"))
    ops = {node.primitive.name for node in graph.nodes}
    if is_wide or ops & refused:
        with pytest.raises(ValueError, match=r"^\w+ cannot be exported to ONNX"):
            to_onnx(*arguments)
        return
    with np.errstate(all="ignore"):
        assert_close(runner(to_onnx(*arguments))(inputs), optree.tree_leaves(oracle(*inputs)))


@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_benchmark_models_at_any_batch_size(workload, exported):
    model, batches = workload()
    model.set_weights([w + 0.1 * abs(floats(*w.shape)) for w in model.get_weights()])
    assert_agrees(exported(model), model, *(x[:n] for x, _ in batches for n in (1, 4)))


@pytest.mark.parametrize("name", ["images", "sequences", "transformer"])
@pytest.mark.parametrize("opset", [16, None])
def test_every_kind_of_layer(name, opset, exported):
    model, x, _ = keras_models.MODELS[name]()
    proto = exported(model, opset_version=opset)
    assert proto.opset_import[0].version == (opset or 19)
    assert_agrees(proto, model, x, x[:1])
    read = set(re.findall(r'input: "(.*)"', str(proto.graph)))
    assert {stored.name for stored in proto.graph.initializer} <= read


def test_free_image_sizes(exported):
    stack = [layers.Conv2D(4, 3, 2, "same"), layers.MaxPooling2D(3, 2, "same")]
    stack += [layers.Conv2DTranspose(4, 3, 2, "same"), layers.AveragePooling2D(2, 2, "same")]
    stack += [layers.UpSampling2D(2), layers.ZeroPadding2D(2), layers.Cropping2D(1)]
    stack += [layers.GroupNormalization(2), layers.MaxPooling2D(), layers.Conv2D(2, 2, 3)]
    stack += [layers.Lambda(lambda x: ops.pad(x, [(0, 0), (1, 2), (2, 0), (0, 0)], "reflect"))]
    model = of((None, None, 3), *stack, layers.UpSampling2D(2, interpolation="bilinear"))
    assert_agrees(exported(model), model, *(floats(2, n, 45 - n, 3) for n in (13, 14, 15, 16)))


def test_sizes_that_must_be_round(exported):
    inputs = keras.Input((None, None, 1))
    x = layers.UpSampling2D(8)(layers.Conv2D(1, 9, 8, "same")(inputs))
    x = layers.Resizing(5, 7)(layers.Concatenate()([inputs, x]))
    model = keras.Model(inputs, layers.GlobalAveragePooling2D()(x))
    assert_agrees(exported(model), model, floats(1, 8, 24, 1), floats(3, 40, 16, 1))


class Positions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=(11, shape[-1]))

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        length = ops.shape(x)[1]
        wave = ops.sin(ops.arange(length, dtype="float32") / ops.log(length + 1.0))[:, None]
        return x + self.table[:length] + wave * length**-0.5 + x[:, -2:].sum(1, keepdims=True)


def test_free_lengths_that_are_tied_and_that_are_not(exported):
    ids, mask = keras.Input((None,), dtype="int32", name="ids"), keras.Input((None,), name="mask")
    query = keras.Input((None, 4), name="query")
    memory = Positions()(layers.Embedding(9, 4)(ids)) * mask[..., None]
    x = layers.MultiHeadAttention(2, 3)(query, query, use_causal_mask=True)
    x = layers.MultiHeadAttention(2, 3)(x, memory)
    joined = layers.GlobalAveragePooling1D()(layers.Concatenate(1)([x, memory]))
    model = keras.Model({"ids": ids, "mask": mask, "query": query}, {"joined": joined, "steps": x})
    proto = exported(model)
    shapes = {
        x.name: [d.dim_param or d.dim_value for d in x.type.tensor_type.shape.dim]
        for x in (*proto.graph.input, *proto.graph.output)
    }
    assert shapes == {
        "ids": ["batch", "ids_length"],
        "mask": ["batch", "ids_length"],
        "query": ["batch", "query_length", 4],
        "steps": ["batch", "query_length", 4],
        "joined": ["batch", 4],
    }
    batches = [
        {"ids": ints(9, n, a), "mask": floats(n, a), "query": floats(n, b, 4)}
        for n, a, b in ((1, 1, 30), (3, 11, 1), (2, 5, 5))
    ]
    assert_agrees(proto, model, *batches)


class Looping(keras.Model):
    def call(self, x, steps):
        branches = [ops.sin, lambda x: x * 2, lambda x: x + ops.ones_like(x)]
        x = ops.switch(ops.cast(steps[0, 0], "int32"), branches, x)
        _, x = ops.while_loop(lambda i, x: i < steps[0, 0], lambda i, x: (i + 1, x / 2), (0.0, x))
        return ops.fori_loop(0, 3, lambda i, x: x + i, x), ops.segment_sum(
            x.T, ops.array([0, 1, 0]), 2
        ).T


def test_a_subclassed_model_with_control_flow(exported):
    model, x = Looping(), floats(4, 3)
    model(x, x[:, :1])
    run = runner(exported(model, input_signature=[x, x[:, :1]]))
    for steps in range(-1, 4):
        inputs = x[: steps + 2], np.full((len(x[: steps + 2]), 1), steps, "float32")
        assert_close(run(inputs), model(*inputs))


@pytest.mark.parametrize("mode", ["int8", "int4", "float8", "mixed_float16", "mixed_bfloat16"])
def test_narrow_types(mode, exported):
    policy = mode if "mixed" in mode else None
    stack = [layers.Embedding(9, 8, dtype=policy), layers.Dense(6, "relu", dtype=policy)]
    model = of((3,), *stack, layers.Dense(2), dtype="int32")
    if not policy:
        model.quantize(mode, filters=lambda layer: mode != "float8" or layer is not stack[0])
    assert_agrees(exported(model), model, ints(9, 5, 3), tolerance=2e-2 if policy else 1e-5)


def test_a_bad_id_fails_in_the_runtime_and_names_its_layer(exported):
    run = runner(exported(of((2,), layers.Embedding(5, 3, name='wo"rds'), dtype="int32")))
    for bad in (5, -1, 2**31 - 1, -(2**31)):
        with pytest.raises(Exception, match='wo"rds/check_index'):
            run(np.array([[0, bad]], "int32"))


def test_a_signature_fixes_sizes_and_names(exported):
    model = of((None, 2), layers.Lambda(lambda x: sum(ops.unstack(x, axis=1)), output_shape=(2,)))
    with pytest.raises(ValueError, match=r"lambda.* with a free size.*input_signature"):
        exported(model)
    spec = keras.InputSpec("float32", (None, 3, 2), name="v0")
    proto = exported(model, input_signature=[spec])
    assert proto.graph.input[0].name == "v0"
    assert_agrees(proto, model, floats(5, 3, 2))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: layers.Lambda(ops.inv, name="odd"), r"solve in layer '.*odd' cannot"),
        (
            lambda: layers.Lambda(lambda x: x + keras.random.normal((2,), seed=1), name="odd"),
            r"random_bits in layer '.*odd' cannot",
        ),
        (lambda: layers.Lambda(lambda x: x[:100], name="odd"), "with a free size"),
        (lambda: layers.Lambda(lambda x: x * np.log(len(x)), name="odd"), "odd'.* free size"),
        (lambda: layers.SimpleRNN(2, stateful=True, name="odd"), "too few.*SimpleRNN"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_the_old_file(layer, message, exported, tmp_path):
    model = keras.Sequential([keras.Input((2, 2), batch_size=3), layer()])
    (tmp_path / "model.onnx").write_text("old")
    with pytest.raises(ValueError, match=message):
        exported(model)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU, layers.SimpleRNN])
def test_the_seed_of_a_recurrent_layers_dropout_is_no_state(kind, exported):
    recurrent = kind(4, dropout=0.25, recurrent_dropout=0.5, return_sequences=True)
    model = of((None, 3), layers.Bidirectional(recurrent), kind(2, dropout=0.1))
    assert_agrees(exported(model), model, floats(2, 5, 3), floats(1, 9, 3))


def test_state_is_refused(exported):
    model = keras.Sequential([keras.Input((2, 2), batch_size=3), layers.GRU(2, stateful=True)])
    with pytest.raises(ValueError, match=r"assign in layer '.*gru.*keeps no state"):
        exported(model, input_signature=[keras.InputSpec("float32", (3, 2, 2))])


def test_other_formats_and_a_missing_package_say_what_to_do(tmp_path):
    for options in ({}, {"format": "litert"}):
        with pytest.raises(NotImplementedError, match=r"only format='onnx'.*model\.save"):
            of((2,), layers.Dense(1)).export(tmp_path / "model", **options)
    with pytest.raises(ValueError, match="Unrecognized format='onxx'"):
        of((2,), layers.Dense(1)).export(tmp_path / "model", "onxx")
    script = """
        import sys, keras
        sys.modules["onnx"] = None
        keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]).export("m.onnx", "onnx")
    """
    assert "keras-rabbet[onnx]" in run_python(script, tmp_path, check=False).stderr
    assert not list(tmp_path.iterdir())
