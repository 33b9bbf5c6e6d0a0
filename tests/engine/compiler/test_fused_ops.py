"""A rewrite finds a pattern, and a fused op needs nothing but its shape rule and its definition."""

import numpy as np
import onnxruntime
import pytest

import rabbet
from helpers import assert_close, check_gradients, normal
from onnx_files import to_onnx
from rabbet import nn
from rabbet.compiler.pipeline import compile_graph, rewrite_graph
from rabbet.compiler.rewriting import rewrite
from rabbet.core.primitive import PRIMITIVES, Primitive
from rabbet.core.spec import Spec
from rabbet.export.onnx.sampling import Input
from rabbet.nn.pooling import max_pool_primitive
from rabbet.nn.windows import resolve_window
from rabbet.runtime import devices
from rabbet.transforms.batching import vectorized_map
from rabbet_kernels import reference
from rabbet_kernels.cpu.device import CpuDevice
from rabbet_kernels.ir.plan import Call, Loop, walk

Q, K, V = normal(5, 4), normal(4, 6), normal(6, 4)


def by_hand(q, k, v):
    weights = rabbet.exp(q @ k)
    return weights / weights.sum(-1, keepdims=True) @ v


def oracle(q, k, v):
    weights = np.exp(q @ k)
    return weights / weights.sum(-1, keepdims=True) @ v


@pytest.fixture
def fused():
    """Makes primitives that last for one test."""
    before = set(PRIMITIVES)

    def declare(name, definition):
        def shape(q, k, v):
            return Spec((q.shape[0], v.shape[1]), q.dtype)

        return Primitive(name, shape, decompose=definition)

    yield declare
    for name in set(PRIMITIVES) - before:
        del PRIMITIVES[name]


@pytest.fixture
def attend(fused):
    return fused("attend", by_hand)


@pytest.fixture
def fuse(attend):
    matmul, divide, exp, total = map(PRIMITIVES.get, ("matmul", "divide", "exp", "reduce_sum"))

    def rule(rewriter, node):
        if not (quotient := rewriter.sole_producer(node.inputs[0], divide)):
            return None
        weights, sums = rewriter.producer(quotient.inputs[0], exp), quotient.inputs[1]
        summed = rewriter.sole_producer(sums, total)
        if not (weights and summed and summed.inputs == weights.outputs):
            return None
        scores = rewriter.sole_producer(weights.inputs[0], matmul)
        return scores and [attend(*rewriter.inputs(scores), rewriter.tensor(node.inputs[1]))]

    return lambda graph: rewrite(graph, {matmul: rule})


def ops_in(graph):
    return {primitive.name for primitive in graph.primitives}


def test_a_rewrite_matches_at_any_depth_and_after_its_own_replacements(fuse):
    def function(q, k, v):
        def body(q, i):
            return rabbet.cond(i > 0, lambda: by_hand(q, k, v), lambda: q), ()

        return rabbet.scan(body, by_hand(by_hand(q, k, v), k, v), rabbet.arange(2))[0]

    graph = fuse(rabbet.jit(function).graph(Q, K, V))
    assert "attend" in ops_in(graph) and ops_in(graph).isdisjoint({"matmul", "exp", "divide"})
    expected = oracle(oracle(oracle(Q, K, V), K, V), K, V)
    assert_close(graph.replay(list(map(rabbet.tensor, (Q, K, V)))), [expected])


def test_a_graph_with_no_match_is_left_as_it_is(fuse):
    def with_scores(q, k, v):
        return by_hand(q, k, v), q @ k

    for function in (with_scores, lambda q, k, v: q + 1):
        graph = rabbet.jit(function).graph(Q, K, V)
        assert fuse(graph) is graph


def test_the_passes_reach_into_loops(executor):
    def function(images, bias):
        return rabbet.scan(lambda b, x: (b + 1, nn.max_pool(nn.relu(x + b), 2)), bias, images)[1]

    images, bias = normal(3, 2, 4, 6, 5), normal(5)
    graph = rewrite_graph(rabbet.jit(function).graph(images, bias), 0, devices.cpu())
    body = [node.primitive.name for node in graph.nodes[-1].subgraphs[0].nodes]
    assert body.index("max_pool") < body.index("rectify")
    expected = np.maximum(images + bias + np.arange(3).reshape(3, 1, 1, 1, 1), 0)
    expected = expected.reshape(3, 2, 2, 2, 3, 2, 5).max((3, 5))
    assert_close(rabbet.jit(function)(images, bias), expected)


def test_every_executor_runs_a_definition(attend, fused, executor):
    twice = fused("attend_twice", lambda q, k, v: attend(attend(q, k, v), k, v))
    expected = oracle(oracle(Q, K, V), K, V)
    assert ops_in(rabbet.jit(twice).graph(Q, K, V)) == {"attend_twice"}
    assert_close(rabbet.jit(twice)(Q, K, V), expected)
    assert_close(twice(*map(rabbet.tensor, (Q, K, V))), expected)
    constants = list(map(rabbet.tensor, (Q[:1], K, V)))
    assert_close(rabbet.jit(lambda: twice(*constants))(), expected[:1])


def test_a_device_uses_its_own_kernel_where_that_serves(attend):
    device = CpuDevice()
    device.kernels["attend"] = (["float32"], lambda call: [Loop.fill(call.writes[0], 0)])

    def ops(q, dtype):
        graph = rabbet.jit(attend).graph(*(rabbet.tensor(x, dtype) for x in (q, K, V)))
        return ops_in(rewrite_graph(graph, 0, device))

    assert ops(Q, "float32") == ops(Q, "bfloat16") == {"attend"}
    assert "attend" not in ops(Q, "float64") | ops(Q[:0], "float32")


def test_a_definition_gives_the_gradient(attend, executor):
    check_gradients(attend, [Q, K, V], executor)


def test_a_definition_gives_the_gradient_of_a_loop(attend):
    def function(q, k, v):
        return rabbet.scan(lambda q, _: (attend(q, k, v), ()), q, length=2)[0]

    check_gradients(function, [Q, K, V], "numpy", second_order=False)


def test_a_definition_is_mapped_with_no_loop(attend):
    def function(qs, k, v):
        return vectorized_map(lambda items: [attend(items[0], k, v)], [qs], 3)[0]

    qs = normal(3, 5, 4)
    assert "scan" not in ops_in(rabbet.jit(function).graph(qs, K, V))
    assert_close(rabbet.jit(function)(qs, K, V), oracle(qs, K, V))


def test_a_definition_is_exported_with_a_free_size(attend):
    inputs = [Input("q", (None, 4), "float32"), Input("k", K.shape, "float32")]
    proto = to_onnx(lambda q, k: [attend(q, k, rabbet.tensor(V))], inputs, lambda: ["y"])
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    assert_close(session.run(None, {"q": Q, "k": K}), [oracle(Q, K, V)])


@pytest.mark.parametrize(
    ("shape", "size", "strides", "padding"),
    [
        ((2, 9, 3), 3, 2, "same"),
        ((2, 7, 8, 3), (2, 3), (2, 1), "same"),
        ((1, 5, 4, 5, 2), 2, 2, "valid"),
    ],
)
def test_the_cpu_picks_at_maxima_without_numpy(shape, size, strides, padding):
    pick, values = PRIMITIVES["max_pool_pick"], normal(*shape, seed=1)
    window = resolve_window("max_pool", shape[1:-1], size, strides, 1, padding, False)
    x = np.minimum(normal(*shape).round(), 0)  # Ties, and maxima that equal the padding.
    x.flat[5::11] = np.nan

    def function(values, x):
        return pick(values, x, max_pool_primitive(x, window=window), window=window)

    y = reference.KERNELS["max_pool"](x, window=window)
    expected = reference.KERNELS["max_pool_pick"](values, x, y, window=window)
    compiled = rabbet.jit(function, executor="c")
    np.testing.assert_array_equal(compiled(values, x), expected)
    plan = compile_graph(compiled.graph(values, x), 0, 0, devices.cpu())
    assert not any(isinstance(step, Call) for step in walk(plan.steps))
