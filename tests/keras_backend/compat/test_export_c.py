"""Models that are exported as C, built and run, against `predict` on the NumPy executor."""

import re
import shutil
import subprocess

import keras
import numpy as np
import optree
import pytest
from keras import layers, ops

from c_programs import Program, System, compile_c
from helpers import assert_close, run_python
from keras_models import floats, ints
from rabbet.export.c import weights
from rabbet.export.c.kernels import Kernels
from rabbet.export.c.variants import TARGETS
from rabbet_kernels.cpu import catalogue, interpreter
from rabbet_kernels.cpu.launch import Kernel
from rabbet_kernels.cpu.library import library_source

COMPILERS = [cc for cc in ("gcc", "clang") if shutil.which(cc)]
QUICKLY = System("cc -O0")


pytestmark = pytest.mark.usefixtures("seeded_on_numpy")


@pytest.fixture
def exported(tmp_path):
    def export(model, name="model.c", **options):
        model.export(tmp_path / name, format="c", verbose=False, **options)
        return tmp_path / name

    return export


def of(shape, *stack, dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *stack])


def assert_agrees(program, model, x, tolerance=1e-5):
    expected = optree.tree_leaves(model.predict_on_batch(x))
    assert_close(program(*optree.tree_leaves(x)), expected, tolerance)


def with_biases(model):
    model.set_weights([w + (w.ndim == 1) * abs(floats(*w.shape)) / 9 for w in model.get_weights()])
    return model


def stored_bytes(source):
    return 4 * source.read_bytes().count(b"\\x")


@pytest.mark.compiler
@pytest.mark.parametrize("width", [16, 32, 64])
def test_each_width_of_vectors_reads_the_packed_weights(width, exported):
    inputs = keras.Input((10, 9, 16))
    x = (winograd := layers.Conv2D(171, 3, padding="same", activation="relu"))(inputs)
    x = layers.ReLU(6)(layers.BatchNormalization()(layers.Conv2D(107, 1)(x)))
    x = layers.Conv2D(70, 2)(layers.DepthwiseConv2D(3, padding="same")(x))
    x = layers.Conv1D(99, 4)(layers.Reshape((-1, 70))(x))
    x = layers.Dense(150, "tanh")(layers.GlobalAveragePooling1D()(x))  # One row.
    model = with_biases(keras.Model(inputs, layers.Dense(3)(x)))
    winograd.kernel.assign(winograd.kernel * (np.arange(171) != 100))  # Its panel sums directly.
    source = exported(model)
    launched = set(re.findall(r"LAUNCH\(k\d+_(\w+)", source.read_text()))
    assert launched == {"winograd_convolve", "winograd_sequences", "chain", "contract"}
    program = Program(source, System(f"cc -O0 -Wno-psabi -DRABBET_VECTOR_BYTES={width}"))
    assert_agrees(program, model, floats(1, 10, 9, 16))


@pytest.mark.compiler
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "float16"])
def test_convolutions_in_16_bits(policy, exported):
    kinds = (layers.Conv2D, 21, 3), (layers.DepthwiseConv2D, 3), (layers.Dense, 40)
    model = with_biases(of((24, 23, 16), *(kind(*sizes, dtype=policy) for kind, *sizes in kinds)))
    source = exported(model)
    assert "winograd_convolve" in source.read_text()
    assert_agrees(Program(source, QUICKLY), model, floats(1, 24, 23, 16), tolerance=1e-2)


@pytest.mark.compiler
def test_attention_and_rnns_under_address_sanitizer(exported):
    ids = keras.Input((35,), dtype="int32", batch_size=2)
    x = layers.Embedding(11, 12, mask_zero=True)(ids)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 5)(x, x, use_causal_mask=True))
    model = keras.Model(ids, layers.Bidirectional(layers.GRU(7, return_sequences=True))(x))
    program = Program(exported(model), System("cc -O0 -fsanitize=address"))
    assert_agrees(program, model, ints(11, 2, 35))


class Collatz(layers.Layer):
    """Counts the steps from each first input down to 1, in a loop with a branch."""

    def call(self, x):
        def step(n, count):
            return ops.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

        return ops.while_loop(lambda n, _: n > 1, step, (x[0, 0], 0))[1] + 0 * x


@pytest.mark.compiler
def test_branches_and_open_ended_loops(exported):
    program = Program(exported(of((1,), Collatz(), dtype="int32")), QUICKLY)
    assert [program(np.int32([[n]]))[0].item() for n in (1, 6, 27)] == [0, 8, 111]


@pytest.mark.compiler
def test_dicts_of_every_kind_of_type(exported):
    dtypes = {"a": "uint8", "b": "bool", "c": "float16", "d": "bfloat16", "e": "int16"}
    inputs = {name: keras.Input((3,), dtype=dtype, name=name) for name, dtype in dtypes.items()}
    a, b, c, d, e = inputs.values()
    outputs = {"int": ops.where(b, a, 7), "x/y": c * c, "x_y": d + d, "z": e > 1, "same": a}
    model = keras.Model(inputs, outputs)
    program = Program(exported(model), QUICKLY)
    declared = re.search(r"model_run\((.*)\);", program.header)[1].split(", ")
    assert declared[:3] == [
        "const uint8_t *input_a",
        "const bool *input_b",
        "const uint16_t *input_c",
    ]
    assert "#define MODEL_OUTPUT_INT_SHAPE {1, 3}" in program.header
    x = {name: np.array([[0, 1.5, 3]]).astype(dtype) for name, dtype in dtypes.items()}
    expected = optree.tree_leaves(model(x))
    assert_close(program(*x.values()), [np.asarray(y) for y in expected], 0)


@pytest.mark.compiler
def test_vectors_of_64_bit_integers_draw_no_warning(exported):
    model = of((3,), layers.IntegerLookup(vocabulary=[5, 9, 2]), dtype="int32")
    assert Program(exported(model))(np.int32([[9, 1, 2]]))[0].tolist() == [[2, 0, 3]]


@pytest.mark.compiler
def test_a_bad_id_returns_the_code_that_the_header_gives_its_layer(exported):
    pairs = keras.Input((2,))
    users = layers.Embedding(5, 2, name="users")(pairs[:, 0])
    model = keras.Model(pairs, users * layers.Embedding(9, 2, name="items")(pairs[:, 1]))
    program = Program(exported(model), QUICKLY)
    codes = {name: int(code) for code, name in re.findall(r"(\d): .*(users|items)", program.header)}
    assert sorted(codes.values()) == [1, 2]
    for pair, layer in [((5, 0), "users"), ((-1, 0), "users"), ((4, 9), "items")]:
        assert program.run(np.float32([pair]))[0] == codes[layer]
    assert program.run(np.float32([[0, np.nan]]))[0] == codes["items"]
    assert_agrees(program, model, np.float32([[4, 8]]))


@pytest.mark.compiler
@pytest.mark.parametrize(("mode", "bytes_per_weight"), [("int8", 1), ("int4", 0.5)])
def test_quantized_weights_keep_their_size(mode, bytes_per_weight, exported):
    model = of((2,), layers.Embedding(500, 256), layers.Dense(384), dtype="int32")
    count = model.count_params()
    model.quantize(mode)
    source = exported(model)
    assert 1 <= stored_bytes(source) / (count * bytes_per_weight) < 1.15
    assert_agrees(Program(source, QUICKLY), model, ints(500, 1, 2))


def test_packed_weights_are_stored_once_and_each_export_is_the_same(exported):
    model = of((7, 320), layers.Dense(64), layers.Dense(208), layers.Dense(100))
    source = exported(model)
    assert 1 <= stored_bytes(source) / (4 * model.count_params()) < 1.1
    first = source.read_bytes()
    assert exported(model).read_bytes() == first
    assert b"KERNEL(k0_contract" in first and b"winograd_convolve" not in first


@pytest.mark.compiler
@pytest.mark.parametrize("cc", COMPILERS)
def test_two_models_with_awkward_names_link_into_a_cpp_program(cc, exported, tmp_path):
    text = "*\\\n*??) ??= é \u202e #error \\"
    for name, factor in (("2 a-b??!.c", 2.0), ("größe.c", 3.0)):
        inputs = keras.Input((1,), dtype="int32", name=text)
        table = layers.Embedding(1, 1, keras.initializers.Constant(factor), name="*")
        model = keras.Model(inputs, {"*/ /* ??/": table(inputs)}, name=text + "*")
        source = exported(model, name)
        compile_c(cc, "-O2", "-std=c11", "-c", source, "-o", tmp_path / f"{factor}.o")
        shutil.copy(source.with_suffix(".h"), tmp_path / f"{factor}.h")
    (tmp_path / "main.cpp").write_text("""
        #include "2.0.h"
        #include "3.0.h"
        static char workspace[MODEL_2_A_B____WORKSPACE_BYTES];
        int main() {
            const int32_t id = 0;
            float a, b;
            model_2_a_b____run(&id, &a, workspace), gru00f6u00dfe_run(&id, &b, workspace);
            return int(10 * a + b) + (sizeof workspace != gru00f6u00dfe_workspace_bytes());
        }""")
    compile_c(cc, "-std=c++11", "main.cpp", "2.0.o", "3.0.o", "-lm", "-o", "main", cwd=tmp_path)
    assert subprocess.run([tmp_path / "main"]).returncode == 23


@pytest.mark.compiler
def test_an_object_has_two_symbols_no_variables_and_needs_only_libc(exported, tmp_path):
    model = of((600,), layers.Dense(256, "sigmoid"), layers.Dense(9, ops.sin))
    compile_c("cc -O1", "-c", exported(model), "-o", tmp_path / "model.o")
    listed = subprocess.check_output(["nm", "-P", tmp_path / "model.o"], text=True)
    kinds = {name: kind for name, kind, *_ in map(str.split, listed.splitlines())}
    others = {name: kind for name, kind in kinds.items() if kind not in "trU"}
    assert others == {"model_run": "T", "model_workspace_bytes": "T"}
    needed = {name for name, kind in kinds.items() if kind == "U" and not name.startswith("_")}
    assert "sinf" in needed and needed <= {"sinf", "memcpy", "memmove", "memset"}


@pytest.mark.compiler
@pytest.mark.parametrize("cc", COMPILERS)
def test_all_kernels_fit_in_one_file(cc, tmp_path):
    kernels = Kernels()
    for library in set(catalogue.libraries()) - {interpreter.LIBRARY}:
        for dtype in [*library.dtypes][:2]:
            kernels.include(Kernel(library_source(library, TARGETS[0], dtype), ""))
    (tmp_path / "all.c").write_text("\n".join(kernels.lines()))
    compile_c(cc, "-fsyntax-only", tmp_path / "all.c")


def test_sizes_come_from_the_signature_and_an_unknown_batch_is_one(exported):
    def shape(model, **options):
        header = exported(model, **options).with_suffix(".h").read_text()
        return re.search(r"OUTPUT_SHAPE (.*)", header)[1]

    free = of((None, 2), layers.ReLU())
    assert shape(free, input_signature=[keras.InputSpec("float32", (None, 5, 2))]) == "{1, 5, 2}"
    assert shape(free, input_signature=[np.zeros((4, 3, 2))]) == "{4, 3, 2}"
    assert shape(keras.Sequential([keras.Input((2,), batch_size=6), layers.ReLU()])) == "{6, 2}"


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU, layers.SimpleRNN])
def test_the_seed_of_a_recurrent_layers_dropout_is_no_state(kind, exported):
    recurrent = kind(4, dropout=0.25, recurrent_dropout=0.5, return_sequences=True)
    model = of((5, 3), layers.Bidirectional(recurrent), kind(2, dropout=0.1))
    assert_agrees(Program(exported(model), QUICKLY), model, floats(1, 5, 3))


class Noisy(layers.Dropout):
    def call(self, x):
        return super().call(x, training=True)


@pytest.mark.parametrize(
    ("shape", "layer", "options", "message"),
    [
        ((2, 2), lambda: layers.Lambda(ops.inv, name="odd"), {}, "solve in layer '.*odd' cannot"),
        ((2, 2), lambda: layers.GRU(2, stateful=True, name="odd"), {}, "'.*odd.*keeps no state"),
        ((2, 2), lambda: Noisy(0.5, name="odd"), {}, "odd'.*random seed"),
        ((None, 2), layers.ReLU, {}, r"'given' has the shape \(3, None, 2\).*axis 1"),
        ((2,), lambda: layers.Lambda(lambda x: ops.cast(x, "float8_e5m2")), {}, "output.*float8"),
        ((2,), layers.ReLU, {"opset_version": 19}, "`opset_version` is for format='onnx'"),
        ((2,), layers.ReLU, {"name": "model.h"}, "must end in '.c'"),
        ((600,), lambda: layers.Dense(600), {}, "weights would take 1 MiB"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_the_old_file(
    shape, layer, options, message, exported, tmp_path, monkeypatch
):
    monkeypatch.setattr(weights, "_LIMIT", 1 << 20)
    model = keras.Sequential([keras.Input(shape, batch_size=3, name="given"), layer()])
    (tmp_path / "model.c").write_text("old")
    with pytest.raises(ValueError, match=message):
        exported(model, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_exporting_needs_neither_a_compiler_nor_onnx(tmp_path):
    script = """
        import sys, keras
        sys.modules["onnx"] = None
        stack = keras.layers.Conv2D(20, 3), keras.layers.Conv2DTranspose(64, 2, 2)
        keras.Sequential([keras.Input((12, 12, 16)), *stack]).export("m.c", "c")
    """
    done = run_python(script, tmp_path, CC="no-such-compiler", RABBET_EXECUTOR=None)
    assert (done.stdout, done.stderr) == ("Saved artifact at 'm.c'.\n", "")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.c", "m.h"]
