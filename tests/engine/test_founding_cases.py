"""The five faults that Rabbet exists to rule out, on the engine alone."""

import numpy as np
import pytest

import oracles
import rabbet
from helpers import assert_close, normal
from rabbet import nn


@pytest.fixture(params=["eager", "compiled"])
def run(request, executor):
    return rabbet.jit if request.param == "compiled" else lambda function: function


def test_same_pooling_keeps_its_size_for_the_product_after_it(run):
    def model(x, kernel):
        return nn.average_pool(x, 2, strides=1, padding="same").reshape(2, -1) @ kernel

    x, kernel = normal(2, 7, 7, 3), normal(147, 4)
    pooled = oracles.pool(np.mean, x, (2, 2), (1, 1), "same")
    assert_close(run(model)(x, kernel), pooled.reshape(2, -1) @ kernel)


def test_a_weight_that_only_one_bucket_uses(run):
    kernel = rabbet.Variable(np.full((2, 2), 2.0))

    @run
    def step(x):
        loss = rabbet.grad(lambda k: ((x @ k if x.shape[1] == 1 else x) ** 2).mean())
        kernel.assign_sub(0.1 * loss(kernel))

    for length, expected in ((10, 2), (1, 1.6), (3, 1.6), (1, 1.28)):
        step(rabbet.ones((2, length, 2)))
        assert_close(kernel, np.full((2, 2), expected, float))


@pytest.mark.parametrize("flat", ["round", "floor", "ceil", "sign"])
def test_a_gradient_through_a_branch_with_a_flat_op(flat, run):
    def loss(w, x):
        return (
            rabbet.cond(x[0] > 0, lambda: w * x, lambda: getattr(rabbet, flat)(w * x)) * w
        ).sum()

    gradient, w = run(rabbet.grad(loss)), np.float32([1.1, 2.3])
    assert_close(gradient(w, np.float32([1, 3])), 2 * w * [1, 3])
    assert_close(gradient(w, np.float32([-1, 3])), getattr(np, flat)(w * [-1, 3]))


@pytest.mark.parametrize("bad", [97, 4321, -3])
def test_an_id_out_of_range_is_named_and_changes_nothing(bad, run):
    table = rabbet.Variable(normal(97, 5))

    @run
    def step(ids):
        table.assign_sub(rabbet.grad(lambda t: nn.embedding(t, ids).sum())(table))

    with pytest.raises(rabbet.BoundsError, match=f"id {bad} .* 97"):
        step(np.array([1, bad, 1]))
    np.testing.assert_array_equal(table, normal(97, 5))
    step(np.array([1, 2, 1]))
    assert_close(normal(97, 5) - table, np.outer(np.bincount([1, 2, 1], minlength=97), np.ones(5)))


def test_a_mask_built_by_slice_reshape_and_concatenate(run):
    @run
    def mask(x, lengths):
        ones = rabbet.ones_like(x)[:, :1].reshape(len(x), -1)
        longer = rabbet.concatenate([ones, rabbet.ones_like(lengths)[:, None]], 1)
        return nn.sequence_mask(longer, lengths + 1).reshape(len(x), 1, -1)

    for steps, lengths in [(2, [2]), (4, [4]), (4, [1, 3])]:
        lengths = np.float32(lengths)
        expected = np.arange(steps + 1) <= lengths[:, None, None]
        assert_close(mask(np.ones((len(lengths), 2, steps)), lengths), expected, any_dtype=True)
