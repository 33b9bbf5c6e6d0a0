"""One row times quantized or 16-bit weights, against the eager ops on the CPU."""

import dataclasses
import itertools
import re

import numpy as np
import pytest

import rabbet
from emulation import nvrtc
from emulation.install import EmulatedGpu
from fuzzing import narrow as random_products
from fuzzing.common import Dice
from helpers import assert_close, normal
from quantized_layers import KINDS, MODES, can_be, quantized_layer
from rabbet.compiler.pipeline import compile_graph
from rabbet.core.primitive import Primitive
from rabbet.runtime import devices, proving
from rabbet.runtime.probes import largest_error, prepare
from rabbet.runtime.trials import narrow_weights as trial
from rabbet_kernels.cuda import launch, narrow
from rabbet_kernels.cuda.narrow import Variant
from rabbet_kernels.ir.narrow import COLUMNS, DEPTH, Coding

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("gpu")]


def launches_in(graph):
    steps = compile_graph(graph, 0, 0, devices.gpu(0)).all_steps()
    return [step for step in steps if step.trial and step.trial.fast_path == narrow.FAST_PATH]


def launches_of(function, *arrays):
    return launches_in(rabbet.jit(function).graph(*arrays))


def variant_launch(variant):
    (step,) = launches_in(proving._traced(trial.probe(variant))[0])
    return step


def products_of(forms, depth, columns):
    with rabbet.device("cpu"):
        products = [quantized_layer(*form, depth, columns)[1] for form in forms]
    return lambda x: [product(x) for product in products]


def assert_as_on_the_cpu(function, *arrays, tolerance=1e-5):
    with rabbet.device("cpu"):
        expected = function(*map(rabbet.tensor, arrays))
    assert_close(rabbet.jit(function)(*arrays), expected, tolerance)


def test_each_form_of_keras_is_read_as_stored_and_its_trial_runs_that_kernel():
    forms = [(*form, "float32") for form in itertools.product(KINDS, MODES) if can_be(*form)]
    halves = itertools.product(
        ("dense", "tied"), ("int4", "int4/32"), ("bfloat16", "mixed_float16")
    )
    forms += [*halves, ("tied", None, "bfloat16"), ("dense", None, "mixed_float16")]
    steps = launches_of(products_of(forms, 96, 64), normal(1, 1, 96))
    assert len(steps) == len(forms)
    for variant, kernel in {step.trial.case: step.kernel for step in steps}.items():
        assert variant.has_vectors and variant_launch(variant).kernel == kernel


def test_quantized_layers_give_the_results_of_keras():
    forms = [("dense", "int8"), ("tied", "int4/32"), ("untied", "int4"), ("ndh", "gptq/2/16")]
    function = products_of([(*form, "float32") for form in forms], 96, 64)
    assert_as_on_the_cpu(function, normal(1, 3, 96))


def of_groups(dtype, per_byte, packed, grouped, codes, line, has_vectors, divided=None):
    coding = Coding(dtype, per_byte, packed, grouped, divided is not None)
    return Variant(coding, dtype, codes, line, has_vectors, divided, dtype)


# With the layers above, each direction of packing, groups and divisors comes in both kernels.
VARIANTS = (
    of_groups("float32", 2, COLUMNS, DEPTH, "uint8", COLUMNS, False, DEPTH),
    of_groups("float32", 4, DEPTH, COLUMNS, "int8", DEPTH, False, DEPTH),
    of_groups("float32", 2, COLUMNS, DEPTH, "int8", DEPTH, False, COLUMNS),
    of_groups("bfloat16", 2, DEPTH, COLUMNS, "int8", COLUMNS, False, COLUMNS),
    of_groups("float16", 1, COLUMNS, DEPTH, "uint8", DEPTH, False, COLUMNS),
    Variant(Coding("float32"), "float32", "bfloat16", DEPTH),
    Variant(Coding("float16"), "float16", "float32", COLUMNS),
)


def test_each_layout_gives_the_results_of_the_eager_ops():
    probes = [trial.probe(variant) for variant in (*VARIANTS, *trial.CASES)]
    with rabbet.device("cpu"):
        functions, inputs = zip(*map(prepare, probes))
        expected = [function(*arrays) for function, arrays in zip(functions, inputs)]
    compiled = rabbet.jit(lambda inputs: [f(*arrays) for f, arrays in zip(functions, inputs)])
    cases = [step.trial.case for step in launches_in(compiled.graph(inputs))]
    assert cases == [*VARIANTS, *trial.CASES]
    for variant, actual, wanted in zip(cases, compiled(inputs), expected):
        if wanted.itemsize == 2:  # The weights are the very same, so few sums round otherwise.
            assert np.mean(actual.numpy() != wanted.numpy()) < 0.02, variant
        assert largest_error([actual], [wanted]) < {4: 1e-5, 2: 1e-2}[wanted.itemsize], variant


def test_views_batches_and_long_sums_of_integers_are_exact(monkeypatch):
    device = devices.gpu(0)
    monkeypatch.setattr(device, "kernels", dict(device.kernels))
    device.kernels |= narrow.kernels(None, dataclasses.replace(device.card, multiprocessors=1))
    monkeypatch.setattr(narrow, "LONG_SUM", 8)
    monkeypatch.setattr(narrow, "_MIN_WEIGHTS", 1)
    rng = np.random.default_rng(0)
    a, codes = (rng.integers(-128, 128, shape, "int8") for shape in [(2, 601), (601, 48)])

    def function(a, codes):
        pairs = [
            (a, codes[:, 1:33]),  # Its rows are aligned with each other, but not with a vector.
            (a[:, ::-1], codes[::-1, ::-5]),
            (a[:1, :48], codes.T),
            (a[:, :2], codes[:2]),
            (a, codes[:, :2]),
        ]
        products = [x.astype("int32") @ w.astype("int32") for x, w in pairs]
        stacked = codes[:192].reshape(2, 2, 2, 24, 48).transpose(2, 1, 0, 3, 4)
        rows = a[:, :96].reshape(2, 2, 2, 1, 24)
        return [*products, rows.astype("int32") @ stacked.astype("int32")]

    assert len(launches_of(function, a, codes)) == 6
    assert_close(rabbet.jit(function)(a, codes), function(a, codes), 0)


def test_many_rows_and_plain_halves_are_left_to_cublas():
    assert not launches_of(products_of([("dense", "int4", "float32")], 96, 64), normal(1, 9, 96))
    plain = products_of([("dense", None, "float16")], 96, 64)
    assert not launches_of(plain, normal(1, 1, 96))


@pytest.mark.parametrize("depth", [40, 1024, 1025, 3100])
def test_many_rows_of_int8_go_to_tensor_cores_and_stay_exact(depth):
    rng = np.random.default_rng(depth)
    a, codes = (rng.integers(-128, 128, s, "int8") for s in [(2, 11, depth), (2, depth, 52)])
    a[:, 0], codes[..., 0], codes[..., 1] = -128, -128, 127
    a[:, 1], codes[:, -1, :2] = 127, 3  # Odd sums past 2^24, which a float32 cannot hold.

    def function(a, codes, transposed):
        pairs = [(a, codes[0]), (a, codes), (a[0, ::-1], codes[1, ::-1, 1::2])]
        return [x.astype("int32") @ w.astype("int32") for x, w in [*pairs, (a, transposed.T)]]

    arrays = a, codes, codes[1].T.copy()
    steps = compile_graph(rabbet.jit(function).graph(*arrays), 0, 0, devices.gpu(0)).all_steps()
    assert not any(step.label.startswith("integer_matmul") for step in steps)
    assert_close(rabbet.jit(function)(*arrays), function(*arrays), 0)


@pytest.mark.emulated
def test_tensor_cores_that_drop_a_last_bit_fail_their_trial(monkeypatch):
    gpu = EmulatedGpu(runs_trials=True)
    gpu.install(monkeypatch)
    multiply = gpu.cublas._multiply

    def truncating(stream, transposed, scales, a, b, c, d):
        multiply(stream, transposed, scales, a, b, c, d)
        sums = gpu.cublas._array(d).view("uint32")
        stream.enqueue("truncation", lambda: np.bitwise_and(sums, 0xFFFFFFFE, out=sums))

    monkeypatch.setattr(gpu.cublas, "_multiply", truncating)
    a = np.full((9, 1001), 127, "int8")
    with pytest.warns(UserWarning, match="byte_products differs from the plain one"):
        product = rabbet.jit(lambda a, b: a.astype("int32") @ b.astype("int32"))(a, a.T.copy())
    np.testing.assert_array_equal(product, np.full((9, 9), 1001 * 127 * 127))


def test_int8_layers_on_many_rows_give_the_results_of_keras():
    function = products_of([(kind, "int8", "float32") for kind in KINDS], 96, 64)
    assert_as_on_the_cpu(function, normal(2, 7, 96))


@pytest.mark.parametrize("seed", [0, 1, 2, 28, 46])  # The last two have many rows of int8.
def test_a_random_product_gives_the_results_of_the_eager_ops(seed, monkeypatch):
    monkeypatch.setattr(Primitive, "evaluate", Primitive.run_on_numpy)
    random_products.check(Dice(seed))


@pytest.mark.emulated
def test_the_kernels_for_int4_leave_registers_for_two_blocks():
    lines = DEPTH, COLUMNS
    variants = [of_groups("float32", 2, line, DEPTH, "int8", line, True) for line in lines]
    source = launch.module_source(variant_launch(variant).kernel for variant in variants)
    report = nvrtc.report_for("sm_75", source, launch.NVRTC_OPTIONS)
    assert re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill", report) == [("0", "0")] * 2
    assert max(map(int, re.findall(r"Used (\d+) registers", report))) <= 128
