import numpy as np
import pytest

import rabbet
from helpers import normal
from rabbet import nn

MISMATCHES = {
    "add": (lambda x: x + x.T, ["(2, 3)", "(3, 2)"]),
    "matmul": (lambda x: x @ x, ["(2, 3)", "3 columns", "2 rows"]),
    "reshape": (lambda x: x.reshape(-1, 4), ["(2, 3)", "(-1, 4)"]),
    "transpose": (lambda x: x.transpose([0]), ["(2, 3)"]),
    "concatenate": (lambda x: rabbet.concatenate([x, x.T]), ["(2, 3)", "(3, 2)"]),
    "broadcast_to": (lambda x: rabbet.broadcast_to(x, (2, 4)), ["(2, 3)", "(2, 4)"]),
    "sum": (lambda x: x.sum(2), ["axis 2", "(2, 3)"]),
    "max": (lambda x: x[:0].max(0), ["(0, 3)"]),
    "split": (lambda x: rabbet.split(x, 2, 1), ["(2, 3)", "2 equal"]),
    "einsum": (lambda x: rabbet.einsum("ij,jk->ik", x, x), ["(2, 3)", "3 and 2"]),
    "conv": (lambda x: nn.conv(x[None], rabbet.ones((1, 2, 4))), ["(1, 2, 3)", "(1, 2, 4)"]),
    "lstm": (lambda x: nn.lstm(x[None], x, x), ["(1, 2, 3)"]),
    "layer_norm": (lambda x: nn.layer_norm(x, x[:, 0]), ["(2,)", "(2, 3)"]),
    "assign": (lambda x: rabbet.Variable([1.0]).assign(x), ["(1,)", "(2, 3)"]),
}


@pytest.mark.parametrize("op", MISMATCHES)
def test_a_mismatch_names_the_op_and_shapes_eagerly_and_traced(op):
    function, facts = MISMATCHES[op]
    messages = set()
    for run in (function, rabbet.jit(function)):
        with pytest.raises(rabbet.ShapeError) as caught:
            run(rabbet.tensor(normal(2, 3)))
        messages.add(str(caught.value))
    (message,) = messages
    assert isinstance(caught.value, ValueError)
    assert message.startswith(op)
    assert all(fact in message for fact in facts), message


@pytest.mark.parametrize("bad", [7, -1, 2**40, np.nan])
def test_a_bad_id_raises_and_assigns_nothing(bad, executor):
    table, calls = rabbet.Variable(normal(7, 2)), rabbet.Variable(0)

    @rabbet.jit
    def step(ids):
        calls.assign_add(1)
        table.assign(table * 2)
        nn.embedding(table, ids)  # Nothing reads this, and it comes after the assignments.

    with pytest.raises(rabbet.BoundsError, match=f"id {bad} is out of range for size 7"):
        step(np.array([3, bad]))
    assert int(calls) == 0
    np.testing.assert_array_equal(table, normal(7, 2))
    step(np.array([3, 6]))
    assert int(calls) == 1


def test_an_absurd_shape_is_refused():
    with pytest.raises(rabbet.ShapeError, match="no tensor can have shape"):
        rabbet.zeros((2**40, 2**40))


def test_running_out_of_memory_leaves_the_executor_usable(executor):
    def gram(x):
        return (x @ x.T).sum()

    with pytest.raises(MemoryError):
        rabbet.jit(lambda x: gram(rabbet.broadcast_to(x, (2**23, 1))))(np.float32(1))
    assert float(rabbet.jit(gram)(np.ones((3, 1)))) == 9
