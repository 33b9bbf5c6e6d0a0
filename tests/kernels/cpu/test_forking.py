"""Loops in which each thread keeps to its own rows."""

import numpy as np
import pytest

import oracles
import rabbet
from helpers import assert_close, normal
from rabbet import nn
from rabbet.compiler.pipeline import compile_graph
from rabbet.runtime import devices
from rabbet_kernels.cpu.device import CpuDevice
from rabbet_kernels.cpu.forking import fork_by_rows
from rabbet_kernels.ir.plan import Repeat


def run(monkeypatch, threads, function, *args):
    """The results, and the number of blocks that each loop is forked into."""
    device = CpuDevice(target=CpuDevice().target._replace(threads=threads))
    monkeypatch.setattr(devices, "cpu", lambda: device)
    compiled = rabbet.jit(function, executor="c")
    steps = compile_graph(compiled.graph(*args), 0, 0, device).steps
    forks = [fork_by_rows(device.target, step) for step in steps if isinstance(step, Repeat)]
    return compiled(*args), [fork.blocks if fork else 1 for fork in forks]


@pytest.mark.parametrize(("name", "gates"), [("lstm", 4), ("gru", 3)])
@pytest.mark.parametrize(("batch", "threads"), [(9, 2), (23, 3)])
def test_an_rnn_has_the_same_bits_on_any_number_of_threads(
    name, gates, batch, threads, monkeypatch
):
    width, mask = gates * 35, normal(batch, 30) > -1
    weights = normal(7, width), normal(35, width) / 6, normal(*[2] * (name == "gru"), width)
    x = normal(batch, 30, 7)
    x[1, 3, 0], x[-1, 20, 0] = np.nan, np.inf

    def forward(x, *weights):
        y = getattr(nn, name)(x, *weights, mask=mask)[0]
        return (y * y).sum(), y

    function = rabbet.grad(forward, 0, has_aux=True)
    forked, blocks = run(monkeypatch, threads, function, x, *weights)
    alone, ones = run(monkeypatch, 1, function, x, *weights)
    assert (blocks, ones) == ([threads] * 2, [1, 1])
    for a, b in zip(forked, alone):
        np.testing.assert_array_equal(a, b)
    with np.errstate(all="ignore"):
        expected = getattr(oracles, name)(x, *weights, mask=mask)[0]
    assert_close(forked[1], expected, 1e-4, any_dtype=True)


@pytest.mark.parametrize(
    ("mix", "blocks"),
    [
        (lambda c, w: c @ w, 2),
        (lambda c, w: (c - c.max(1, keepdims=True)) @ w, 2),
        (lambda c, w: (c - c.max(0, keepdims=True)) @ w, 1),
        (lambda c, w: c[::-1] @ w, 1),
        (lambda c, w: c.T @ w, 1),
        (lambda c, w: w @ c, 1),
        (lambda c, w: c @ w + c[0], 1),
    ],
)
def test_rows_that_meet_are_not_forked(mix, blocks, monkeypatch):
    def function(xs, w):
        return rabbet.scan(lambda c, x: (rabbet.tanh(mix(c, w) + x), ()), xs[0], xs)[0]

    xs, w = normal(20, 48, 48), normal(48, 48) / 20
    expected = xs[0]
    for x in xs:
        expected = np.tanh(mix(expected, w) + x)
    result, found = run(monkeypatch, 2, function, xs, w)
    assert found == [blocks]
    assert_close(result, expected)
