"""Products make only the tokens or pixels that something reads."""

import math

import numpy as np
import pytest

import rabbet
from drafts import derived_shapes
from helpers import assert_close, normal
from rabbet import nn
from rabbet.compiler.passes.read_rows import compute_read_rows


def rows_of_products(function, *arrays):
    """Eager ops are never rewritten, and so give the expected values."""
    compiled = rabbet.jit(function)
    assert_close(compiled(*arrays), function(*map(rabbet.tensor, arrays)), 1e-5)
    nodes = compute_read_rows(compiled.graph(*arrays)).nodes
    products = [node for node in nodes if node.primitive.name in ("matmul", "conv")]
    return [math.prod(node.outputs[0].shape[:-1]) for node in products]


def encoder(x, w, positions):
    x = x @ w
    x = nn.layer_norm(x + nn.softmax(x @ rabbet.swapaxes(x, 1, 2)) @ x + positions)
    return nn.layer_norm(x + nn.gelu(x @ w) @ w)


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (np.s_[:, 0], 3),
        (np.s_[:, -1], 3),
        (np.s_[:, 1::4], 9),
        (np.s_[1, :2], 2),
        (np.s_[:, 1:], 30),  # Too many to repay strided reads.
        (np.s_[:, ::-2], 30),
        (np.s_[..., 0], 30),
    ],
)
def test_the_last_layer_makes_the_tokens_that_are_read(executor, index, rows):
    arrays = normal(3, 10, 8), normal(8, 8) / 3, normal(10, 8)
    assert rows_of_products(lambda *x: encoder(*x)[index], *arrays) == [30, 30, 30, rows, rows]


@pytest.mark.parametrize("other", [lambda y: y[:, 1], lambda y: y.sum(1), lambda y: y])
def test_a_reader_of_other_rows_gets_them(executor, other):
    def function(x, w):
        y = nn.relu(x @ w)
        return (y @ w)[:, 0], other(y)

    assert rows_of_products(function, normal(3, 10, 8), normal(8, 8)) == [30, 3]


@pytest.mark.parametrize(("size", "read"), [(8, 16), (9, 25)])
def test_a_stride_moves_up_to_the_last_wide_window(executor, size, read):
    def blocks(x, wide, single):
        x = nn.conv(x, single)
        x = nn.relu(x + nn.conv(nn.relu(nn.conv(x, wide, padding="same")), single))
        return nn.conv(x, single, strides=2) * nn.conv(x, -single, strides=2)

    arrays = normal(1, size, size, 5), normal(3, 3, 5, 5) / 6, normal(1, 1, 5, 5) / 2
    assert rows_of_products(blocks, *arrays) == [size * size, read, read, read, read]


@pytest.mark.parametrize("step", [-1, 0, 5])
def test_one_step_of_a_causal_convolution(executor, step):
    def function(x, kernel):
        return nn.conv(x, kernel, dilation=4, padding=[(8, 0)])[:, step]

    assert rows_of_products(function, normal(2, 20, 3), normal(3, 3, 7)) == [2]


def test_outputs_that_see_only_padding_are_left_alone(executor):
    def function(x, kernel):
        return nn.conv(x, kernel, padding=[(3, 0)])[:, 0]

    assert rows_of_products(function, normal(2, 5, 3), normal(2, 3, 7)) == [14]


def test_a_new_length_needs_no_trace(monkeypatch):
    monkeypatch.setenv("RABBET_EXECUTOR", "c")
    w, kernel = normal(4, 4), normal(3, 4, 4)

    def last_token(x):
        return (nn.conv(x, kernel, padding=[(2, 0)]) @ w)[:, -1]

    compiled = rabbet.jit(last_token)
    with derived_shapes(is_checked=False) as derived:
        for length in (20, 21, 22, 23, 50):
            x = normal(3, length, 4)
            assert_close(compiled(x), np.einsum("btc,tcf->bf", x[:, -3:], kernel) @ w, 1e-5)
    assert derived == [(3, 50, 4)]
