"""Kernels are chosen, and their sources written, from a target alone."""

import dataclasses
import subprocess
from unittest import mock

import numpy as np
import pytest

import rabbet
from helpers import assert_close, normal
from rabbet import nn, selfcheck
from rabbet.compiler.pipeline import compile_graph
from rabbet.runtime import devices
from rabbet_kernels.cpu import indexing
from rabbet_kernels.cpu.device import CpuDevice
from rabbet_kernels.cpu.launch import Launch
from rabbet_kernels.cpu.library import library_source
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.cpu.toolchain import SOURCES, Toolchain
from rabbet_kernels.errors import DeviceError
from rabbet_kernels.ir.plan import walk

SSE2 = Target(vector_bytes=16, vector_registers=16, threads=1)
AVX512 = Target(vector_bytes=64, vector_registers=32, threads=8)


def launches(target, function, *args):
    graph = rabbet.jit(function).graph(*args)
    with mock.patch.object(subprocess, "run", side_effect=AssertionError("a compiler was run")):
        plan = compile_graph(graph, 0, 0, CpuDevice(target=target))
    return [step for step in walk(plan.steps) if isinstance(step, Launch)]


def hand_written(target, function, *shapes):
    found = launches(target, function, *(np.zeros(shape, "float32") for shape in shapes))
    return [launch for launch in found if not launch.kernel.source.is_combinable]


def matmul(a, b):
    return a @ b


@pytest.mark.parametrize("target", [SSE2, AVX512])
@pytest.mark.parametrize(
    ("function", "shapes", "kernel"),
    [
        (matmul, [(64, 300), (300, 500)], "contract"),
        (matmul, [(2, 300), (300, 500)], "sum_of_rows"),
        (lambda a, b: a @ b.T, [(2, 300), (500, 300)], "dot_products"),
        (matmul, [(500, 300), (300, 1)], "dot_products"),
        (matmul, [(5000, 300), (300, 3)], "few_columns"),
        (nn.conv, [(2, 32, 32, 32), (3, 3, 32, 32)], "winograd_convolve"),
        (nn.conv, [(2, 200, 64), (5, 64, 64)], "winograd_sequences"),
        (nn.conv, [(2, 32, 32, 8), (3, 3, 8, 32)], "contract"),
        (nn.conv, [(4, 32, 32, 32), (3, 3, 32, 2)], "few_columns"),
        (nn.depthwise_conv, [(2, 32, 32, 32), (3, 3, 32, 1)], "depthwise_3_1"),
        (nn.depthwise_conv, [(2, 32, 32, 32), (3, 4, 32, 1)], "depthwise"),
    ],
)
def test_the_shapes_choose_the_kernel(target, function, shapes, kernel):
    assert kernel in [launch.kernel.name for launch in hand_written(target, function, *shapes)]


def test_vectors_lie_along_the_depth_only_if_a_run_fills_one():
    shapes = (8, 64, 64, 3), (5, 3, 3, 2)  # A row of taps is 36 bytes.
    names = [hand_written(target, nn.conv, *shapes)[-1].kernel.name for target in (SSE2, AVX512)]
    assert names == ["few_columns", "contract"]


def test_threads_and_caches_change_the_tasks_but_not_the_source():
    targets = SSE2, SSE2._replace(threads=8), SSE2._replace(l2_bytes=128 << 10)
    alone, shared, cramped = (hand_written(t, matmul, (96, 128), (128, 256))[0] for t in targets)
    assert alone.tasks == 1 < min(shared.tasks, cramped.tasks)
    assert alone.kernel == shared.kernel == cramped.kernel


def test_a_source_does_not_depend_on_the_shapes():
    found = [hand_written(SSE2, matmul, (5000, 300), (300, n))[0].kernel for n in (2, 3, 4)]
    assert len(set(found)) == 1


@pytest.mark.parametrize("l1_bytes", [4 << 10, 1 << 20])
def test_products_are_right_for_caches_of_any_size(l1_bytes):
    target = devices.cpu().target._replace(l1_bytes=l1_bytes, l2_bytes=16 * l1_bytes)
    device, (a, b) = CpuDevice(target=target), (normal(100, 391), normal(391, 700))
    with mock.patch.object(devices, "cpu", lambda: device):
        results = rabbet.jit(lambda a, b: (a @ b, a[:2] @ b), executor="c")(a, b)
    expected = a.astype("float64") @ b
    assert_close(results, (expected, expected[:2]), 1e-5)


def test_no_sum_depends_on_the_caches_or_the_threads():
    a, b = normal(50, 1700), normal(1700, 333)

    def products(cache_bytes, threads):
        sizes = {"l1_bytes": cache_bytes // 16, "l2_bytes": cache_bytes, "threads": threads}
        device = CpuDevice(target=devices.cpu().target._replace(**sizes))
        with mock.patch.object(devices, "cpu", lambda: device):
            return rabbet.jit(lambda a, b: (a @ b, a[:2] @ b, b.T @ b), executor="c")(a, b)

    for small, large in zip(products(64 << 10, 1), products(4 << 20, 3)):
        np.testing.assert_array_equal(small, large)


@pytest.mark.parametrize("columns", [24, 40, 64, 65, 272])
def test_a_row_has_the_same_bits_alone_as_among_others(columns):
    a, weight = normal(6, 300), rabbet.Variable(normal(300, columns))
    product = rabbet.jit(lambda a: a @ weight, executor="c")
    np.testing.assert_array_equal(product(a[:1]), product(a)[:1])


@pytest.mark.parametrize("columns", [4, 8, 16, 32, 96])
def test_a_matrix_is_read_in_place_from_its_last_row_up(columns):
    a, b = normal(7, 40), normal(40, columns)
    actual = rabbet.jit(lambda a, b: a @ b[::-1], executor="c")(a, b)
    assert_close(actual, a.astype("float64") @ b[::-1])


@pytest.mark.parametrize("filters", [5, 48, 150])
def test_a_grouped_convolution_packs_its_kernel_ahead(filters):
    x, kernel = normal(2, 7, 6, 10), normal(2, 3, 5, 2 * filters)
    weight = rabbet.Variable(kernel)
    patches = np.lib.stride_tricks.sliding_window_view(x.astype("float64"), (2, 3), (1, 2))
    expected = np.einsum(
        "nhwgcij,ijcgf->nhwgf", patches.reshape(2, 6, 4, 2, 5, 2, 3), kernel.reshape(2, 3, 5, 2, -1)
    )
    actual = rabbet.jit(lambda x: nn.conv(x, weight), executor="c")(x)
    assert_close(actual, expected.reshape(2, 6, 4, -1))


@pytest.mark.compiler
def test_a_kernel_refuses_the_arguments_of_another():
    args = indexing.CheckIndexArgs(count=1, size=1, lowest=0)
    with pytest.raises(TypeError, match="random_bits takes RandomBitsArgs"):
        indexing.RANDOM.launch(SSE2, "random_bits", "uint32", (), (), args)

    kernels = {**indexing.INDEXING.kernels, "cumsum": indexing.LookupArgs}
    mistaken = dataclasses.replace(indexing.INDEXING, kernels=kernels)
    with pytest.raises(DeviceError, match=r"conflicting types for .cumsum_task"):
        Toolchain().run(["-fsyntax-only"], library_source(mistaken, SSE2, "float32").text)


@pytest.mark.parametrize(
    "name",
    [
        "matrix products, bfloat16",
        "matrix products, float16",
        "2 x 3 convolution of many channels, bfloat16",
    ],
)
def test_only_bfloat16_is_multiplied_in_pairs(name):
    function, inputs = selfcheck.prepare(selfcheck.PROBES[name])
    found = launches(AVX512._replace(quick_halves=("bfloat16",)), function, *inputs)
    assert ("contract_pairs" in {launch.kernel.name for launch in found}) == ("bfloat16" in name)


@pytest.mark.compiler
def test_the_sources_for_one_element_type_compile_as_one_file():
    sources = {library_source(indexing.RANDOM, SSE2, "float32"): None}
    for probe in selfcheck.PROBES.values():
        function, inputs = selfcheck.prepare(probe)
        found = (k.source for launch in launches(SSE2, function, *inputs) for k in launch.kernels)
        sources.update(dict.fromkeys(found))
    text = "\n".join(source.text for source in sources)
    unused = {path.name for path in SOURCES.glob("*.c") if f'"{path.name}"' not in text}
    assert unused == {"interpreter.c", "runtime.c", "contraction_of_pairs.c"}  # No export has them.
    text = "\n".join(s.text for s in sources if s.text.startswith("#define T float\n"))
    toolchain = Toolchain()
    toolchain.command.remove("-w")  # Redefining a macro is only a warning.
    toolchain.command.append("-Wno-unused-command-line-argument")  # Clang's, for GCC's `--param`.
    toolchain.run(["-fsyntax-only", "-Werror", "-Wno-psabi"], text)
