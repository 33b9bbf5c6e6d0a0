import numpy as np
import optree
import pytest

import rabbet
from helpers import assert_close, check_gradients, exact, weighted_sum
from op_cases import CASES
from rabbet.core.primitive import PRIMITIVES, Primitive
from rabbet.transforms.batching import vectorized_map


@pytest.mark.parametrize("name", CASES)
def test_value_matches_numpy(name, executor):
    function, oracle, inputs, _ = CASES[name]
    with np.errstate(all="ignore"):
        expected = oracle(*inputs)
    eager, compiled = function(*map(rabbet.tensor, inputs)), rabbet.jit(function)(*inputs)
    for actual in (eager, compiled):
        for got, want in zip(optree.tree_leaves(actual), optree.tree_leaves(expected), strict=True):
            if "int" in got.dtype or got.dtype == "bool":
                np.testing.assert_array_equal(got, want)
            assert_close(got, want)
    assert optree.tree_map(lambda x: x.spec, eager) == optree.tree_map(lambda x: x.spec, compiled)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.order])
def test_gradient_matches_finite_differences(name, executor):
    function, _, inputs, order = CASES[name]
    check_gradients(function, inputs, executor, second_order=order > 1)


@pytest.mark.parametrize("name", CASES)
def test_mapping_over_any_input_equals_a_loop(name):
    function, _, inputs, order = CASES[name]
    if order:  # Mapped gradients reach the primitives that only gradients use.
        function = rabbet.value_and_grad(weighted_sum(function), range(len(inputs)))
    for chosen in {(i,) for i in range(len(inputs))} | {tuple(range(len(inputs)))}:

        def call(items, chosen=chosen):
            given = dict(zip(chosen, items))
            tensors = [given.get(i, rabbet.tensor(x)) for i, x in enumerate(inputs)]
            return optree.tree_leaves(function(*tensors))

        stacks = [rabbet.stack([inputs[i], np.flip(inputs[i], -1)]) for i in chosen]
        looped = zip(*(call([x[k] for x in stacks]) for k in range(2)))
        assert_close(vectorized_map(call, stacks, 2), list(map(rabbet.stack, looped)))


def test_every_primitive_has_a_case(monkeypatch):
    applied, bind = set(), Primitive.bind

    def spy(primitive, inputs, params):
        applied.add(primitive.name)
        return bind(primitive, inputs, params)

    monkeypatch.setattr(Primitive, "bind", spy)
    for function, _, inputs, order in CASES.values():
        for _ in range(order):
            squared = (lambda f: lambda *args: f(*args) ** 2)(weighted_sum(function))
            function = rabbet.grad(squared, range(len(inputs)))
        rabbet.jit(function).graph(*inputs)
    assert applied == set(PRIMITIVES)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_relu_under_a_negative_ceiling_gives_the_ceiling(dtype, executor):
    x = np.array([-3, -0.5, 0, 2, np.nan], dtype)
    function = rabbet.jit(lambda x: rabbet.nn.relu(x, ceiling=-1))
    np.testing.assert_array_equal(function(exact(x)), np.minimum(np.maximum(x, 0), -1))
