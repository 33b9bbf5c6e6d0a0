"""A large batch goes through a model's layers a slice at a time. fuzzing/slices.py varies those."""

import numpy as np
import pytest

import rabbet
from helpers import assert_close, normal
from rabbet.compiler.pipeline import compile_graph
from rabbet.runtime import devices
from rabbet_kernels.cpu.device import CpuDevice
from rabbet_kernels.ir.slices import Slices

WEIGHTS = [normal(8, 48), *(normal(48, 48) / 7 for _ in range(3)), normal(48, 3) / 7]


def layers(x, weights, tanh=np.tanh, mix=lambda x: x):
    for i, weight in enumerate(weights):
        x = tanh((mix(x) if i == 2 else x) @ weight)
    return x


def run(monkeypatch, threads, x, **options):
    """The result, and the plan."""
    device = CpuDevice(target=CpuDevice().target._replace(threads=threads))
    monkeypatch.setattr(devices, "cpu", lambda: device)
    weights = [rabbet.Variable(weight) for weight in WEIGHTS]
    compiled = rabbet.jit(lambda x: layers(x, weights, rabbet.tanh, **options), executor="c")
    return compiled(x), compile_graph(compiled.graph(x), len(weights), 0, device)


def slices_of(plan):
    return [step.iterations for step in plan.steps if isinstance(step, Slices)]


def test_slices_save_memory_and_give_the_same_bits_on_any_number_of_threads(monkeypatch):
    x = normal(11, 700, 8)
    alone, plan = run(monkeypatch, 1, x)
    assert slices_of(plan) == [11] and plan.arena.nbytes < 11 * 700 * 48 * 4 / 4
    assert_close(alone, layers(x.astype("float64"), WEIGHTS), 1e-4, any_dtype=True)
    for threads in (2, 3, 16):
        np.testing.assert_array_equal(run(monkeypatch, threads, x)[0], alone)


@pytest.mark.parametrize("mix", [lambda x: x[::-1], lambda x: x - x.mean(0)])
def test_no_slice_spans_a_step_that_mixes_the_samples(mix, monkeypatch):
    monkeypatch.setattr("rabbet.compiler.slicing._KEPT_PER_PASSING", 0)
    x = normal(11, 700, 8)
    result, plan = run(monkeypatch, 2, x, mix=mix)
    assert slices_of(plan) == [11, 11]
    assert_close(result, layers(x.astype("float64"), WEIGHTS, mix=mix), 1e-4, any_dtype=True)


def test_a_batch_that_fits_the_cache_stays_whole(monkeypatch):
    assert slices_of(run(monkeypatch, 2, normal(16, 100, 8))[1]) == []


@pytest.mark.parametrize(("length", "slices"), [(300, [16]), (200, [])])
def test_a_lookup_and_large_weights_are_sliced_if_each_slice_has_many_rows(length, slices):
    table, kernel = normal(500, 128), normal(128, 512)
    variables = rabbet.Variable(table), rabbet.Variable(kernel)
    ids = np.random.default_rng(0).integers(0, 500, (16, length), "int32")
    compiled = rabbet.jit(
        lambda ids: (rabbet.take(variables[0], ids, axis=0) @ variables[1]).max(1), executor="c"
    )
    assert_close(compiled(ids), (table[ids].astype("float64") @ kernel).max(1), any_dtype=True)
    assert slices_of(compile_graph(compiled.graph(ids), 2, 0, CpuDevice())) == slices
