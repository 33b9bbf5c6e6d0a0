import numpy as np
import pytest

import rabbet
from helpers import assert_close, normal
from rabbet import nn
from rabbet.compiler.passes.pool_first import pool_first
from rabbet.compiler.passes.pooled_gradients import unpool_last
from rabbet.compiler.pipeline import compile_graph, explain
from rabbet.compiler.scheduling import schedule
from rabbet_kernels.cpu.device import CpuDevice
from rabbet_kernels.ir.plan import Loop, walk


def plan_of(function, *args, updates=0):
    return compile_graph(rabbet.jit(function).graph(*args), updates, updates, CpuDevice())


def test_an_optimizer_update_is_one_pass_in_place():
    weight, mean, variance = (rabbet.Variable(normal(30, 7, seed=i)) for i in range(3))

    def adam(grad):
        mean.assign_add((grad - mean) * 0.1)
        variance.assign_add((grad * grad - variance) * 0.01)
        weight.assign_sub(mean / (rabbet.sqrt(variance) + 1e-7))

    plan = plan_of(adam, normal(30, 7), updates=3)
    assert (len(plan.steps), plan.arena.nbytes) == (1, 0)


def test_state_is_written_only_after_the_last_check():
    v = rabbet.Variable(normal(50))

    def function(ids):
        v.assign(v * 2)
        return (v @ v) * v[v[ids].astype("int32")]

    plan = plan_of(function, np.arange(3), updates=1)
    steps, state = list(walk(plan.steps)), plan.state[0].buffer
    writes = [any(view.locate()[0] is state for view in step.writes) for step in steps]
    checks = [i for i, step in enumerate(steps) if step.may_fail]
    assert len(checks) == 2 and writes.index(True) > checks[-1]


def test_the_arena_reuses_memory():
    def function(x, w):
        for _ in range(20):
            x = rabbet.tanh(x @ w)
        return x

    x = normal(64, 32)
    assert plan_of(function, x, normal(32, 32)).arena.nbytes == 2 * x.nbytes


def test_a_gradient_is_applied_before_the_next_is_made():
    starts = [normal(64, 64, seed=i) / 8 for i in range(6)]
    weights, rate, x = [*map(rabbet.Variable, starts)], rabbet.Variable(0.25), normal(2, 64)

    def loss(weights, x):
        for weight in weights:
            x = rabbet.tanh(x @ weight)
        return x.sum()

    def step(x):
        for weight, grad in zip(weights, rabbet.grad(loss)(weights, x)):
            weight.assign_sub(grad * rabbet.sqrt(rate))

    graph = rabbet.jit(step).graph(x)
    assert compile_graph(graph, 7, 6, CpuDevice()).arena.nbytes < 3 * starts[0].nbytes
    rabbet.jit(step)(x)
    expected = [w - 0.5 * g.numpy() for w, g in zip(starts, rabbet.grad(loss)(starts, x))]
    assert_close([weight.value for weight in weights], expected)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_keeps_its_result_and_its_slope(approximate):
    def loss(x, w):
        for _ in range(8):
            x = nn.gelu(x @ w, approximate)
        return x.sum()

    x = normal(2000, 16)
    assert plan_of(rabbet.grad(loss, 1), x, normal(16, 16)).arena.nbytes < 18 * x.nbytes


@pytest.mark.parametrize("norm", [nn.layer_norm, nn.rms_norm])
def test_the_gradient_of_a_norm_takes_two_passes(norm):
    def loss(x, scale, upstream):
        return (norm(x, scale) * upstream).sum()

    statistics = 2 if norm is nn.layer_norm else 1
    args = normal(50, 24), normal(24), normal(50, 24)
    assert len(large_reads(rabbet.grad(loss, (0, 1)), *args)) == statistics + 2


def large_reads(function, *args):
    """How many arrays of the first argument's shape each loop over that shape reads."""
    steps = schedule(rabbet.jit(function).graph(*args), 0, 0, CpuDevice()).steps
    loops = [step for step in steps if isinstance(step, Loop) and step.shape == args[0].shape]
    return [sum(not view.is_broadcast for view in loop.reads) for loop in loops]


def test_a_mask_is_computed_again_from_what_its_loop_reads_anyway(executor):
    def loss(x, scale, w):
        return rabbet.tanh(nn.relu(x * scale + 1) @ w).sum()

    x, scale, w = args = normal(37, 19), normal(19), normal(19, 5) / 9
    assert large_reads(rabbet.grad(loss, 1), *args) == [1, 2]
    y = np.maximum(x * scale + 1, 0)
    expected = (x * (y > 0) * ((1 - np.tanh(y @ w) ** 2) @ w.T)).sum(0)
    assert_close(rabbet.jit(rabbet.grad(loss, 1))(*args), expected)


def test_a_large_step_computes_normalized_activations_again(executor, monkeypatch):
    def loss(w, x):
        for _ in range(8):
            x = x @ w
            x = nn.relu(nn.batch_norm(x, *nn.moments(x, 0)))
        return (x * x).mean()

    w, x = normal(17, 17), normal(1001, 17)
    kept, expected = plan_of(rabbet.grad(loss), w, x), rabbet.jit(rabbet.grad(loss))(w, x)
    monkeypatch.setattr("rabbet.compiler.recomputation._LONG_WAIT", x.nbytes)
    assert plan_of(rabbet.grad(loss), w, x).arena.nbytes < 12 * x.nbytes < kept.arena.nbytes
    np.testing.assert_array_equal(rabbet.jit(rabbet.grad(loss))(w, x), expected)


def test_the_start_of_a_carry_is_not_taken_for_its_end(executor, monkeypatch):
    def function(x):
        end = rabbet.scan(lambda c, _: (c * 2, ()), x + 1, length=3)[0]
        return (end @ (x @ x)) @ x

    monkeypatch.setattr("rabbet.compiler.recomputation._LONG_WAIT", 1)
    x = normal(130, 130) / 9
    assert_close(rabbet.jit(function)(x), 8 * (x + 1) @ x @ x @ x, 1e-4)


def test_a_late_metric_reads_the_logits_along_with_the_loss(executor):
    def function(logits, labels):
        loss = nn.sparse_cross_entropy(logits, labels)
        return loss @ loss, logits.argmax(1)

    logits, labels = normal(37, 19), np.arange(37) % 19
    logits[3, 5] = np.nan
    assert large_reads(function, logits, labels) == [1, 1]
    assert_close(rabbet.jit(function)(logits, labels)[1], logits.argmax(1), any_dtype=True)


@pytest.mark.parametrize(("size", "strides", "padding"), [(2, 2, "valid"), (3, 2, "same")])
def test_masks_and_sums_go_ahead_of_a_pooling_gradient(size, strides, padding, executor):
    def loss(x, bias, upstream):
        y = nn.max_pool(nn.relu(x + bias, 2), size, strides=strides, padding=padding)
        return (y * upstream[:, : y.shape[1], : y.shape[2]]).sum()

    args = normal(3, 9, 11, 19), normal(19), normal(3, 5, 6, 19, seed=1)
    args[0][0, 2, 2, :3], args[0][1, :4, :4, 0] = (np.nan, np.inf, -np.inf), -np.inf
    gradient = rabbet.grad(loss, (0, 1))
    assert_close(rabbet.jit(gradient)(*args), gradient(*map(rabbet.tensor, args)))
    nodes = unpool_last(rabbet.jit(gradient).graph(*args)).nodes
    large = [node.primitive.name for node in nodes if node.inputs[0].shape == args[0].shape]
    assert not {"where", "reduce_sum", "less"} & {*large}


def test_an_lstm_step_is_a_product_and_a_loop_each_way():
    def loss(x, kernel, recurrent):
        return nn.lstm(x, kernel, recurrent)[0].sum()

    plan = plan_of(rabbet.grad(loss, (1, 2)), normal(3, 5, 7), normal(7, 64), normal(16, 64))
    assert [len(step.body) for step in plan.steps if step.blocks] == [2, 2]


def test_equal_outputs_of_a_scan_share_a_stack(executor):
    def function(xs):
        return rabbet.scan(lambda c, x: (c + x, (c * x, c - x, c * x)), xs[0], xs)[1]

    xs = normal(5, 3)
    carries = xs[0] + np.cumsum(xs, 0) - xs
    assert_close(rabbet.jit(function)(xs), (carries * xs, carries - xs, carries * xs))
    (scan,) = (node for node in rabbet.jit(function).graph(xs).nodes if node.subgraphs)
    assert len(scan.outputs) == 3  # The carry, and two stacks.


def test_kernels_do_not_depend_on_sizes():
    def loss(x, w):
        return rabbet.nn.log_softmax(rabbet.nn.layer_norm(x) @ w).mean()

    def kernels(length):
        plan = plan_of(rabbet.grad(loss, 1), normal(4, length, 16), normal(16, 10))
        return {step.kernel for step in walk(plan.steps)}

    assert kernels(9) == kernels(23) == kernels(50)


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize("bias_shape", [(16,), (3, 1, 1, 16), (13, 16)])
def test_pooling_goes_ahead_of_what_keeps_order(padding, bias_shape, executor):
    def function(x, kernel, bias):
        y = nn.relu(nn.conv(x, kernel, padding="same") + bias) - 1
        shared = nn.relu(x)
        pooled = [nn.max_pool(z, (3, 2), padding=padding) for z in (y, 1 - x, shared)]
        return pooled, shared

    args = normal(3, 14, 13, 16), normal(3, 3, 16, 16), normal(*bias_shape)
    args[0][0, 3, 3, 0] = np.nan
    assert_close(rabbet.jit(function)(*args), function(*map(rabbet.tensor, args)))
    nodes = pool_first(rabbet.jit(function).graph(*args)).nodes
    rows = {node.primitive.name: node.outputs[0].shape[1] for node in reversed(nodes)}
    is_moved, pooled = bias_shape != (13, 16), 4 if padding == "valid" else 5
    assert rows["add"] == (pooled if is_moved else 14)
    assert rows["conv"] == (12 if is_moved and padding == "valid" else 14)


@pytest.mark.parametrize("loop", ["while_loop", "scan"])
def test_a_stacked_cache_is_updated_in_place(loop, executor):
    def body(carry):
        i, cache = carry
        parts = [rabbet.update(cache[k], [i], cache[1 - k].sum(0) + k) for k in range(2)]
        return i + 1, rabbet.stack(parts)

    def function(cache):
        if loop == "scan":
            return rabbet.scan(lambda carry, _: (body(carry), carry[0]), (0, cache), length=5)
        return rabbet.while_loop(lambda carry: carry[0] < 5, body, (0, cache))

    cache = normal(2, 40, 7)
    assert_close(rabbet.jit(function)(cache), function(rabbet.tensor(cache)))
    (repeat,) = (step for step in plan_of(function, cache).steps if step.blocks)
    assert max(view.size for step in repeat.body for view in step.writes) <= cache[0].size


def test_channels_first_images_are_not_transposed_between_convolutions(executor):
    def function(x, kernel, bias):
        for _ in range(2):
            x = nn.relu(nn.conv(x, kernel, data_format="channels_first") + bias)
        return x.max((2, 3))

    args = normal(2, 5, 9, 8), normal(3, 3, 5, 5), normal(5, 1, 1)
    assert_close(rabbet.jit(function, executor=executor)(*args), function(*args))
    loops = [step for step in plan_of(function, *args).steps if step.is_pointwise]
    images = [view for step in loops for view in (*step.reads, *step.writes) if view.size > 200]
    assert images
    assert all(view.is_contiguous or view.is_broadcast for view in images)


def test_attention_scores_from_einsum_need_no_copy():
    def scores(key, query):
        return rabbet.einsum("aecd,abcd->acbe", key, query)

    key, query = normal(2, 5, 3, 4), normal(2, 6, 3, 4)
    assert_close(scores(key, query), np.einsum("aecd,abcd->acbe", key, query))
    assert [step.kernel.name for step in plan_of(scores, key, query).steps] == ["contract"]


def test_every_stage_prints_and_does_so_the_same_each_time():
    def function(xs, w):
        return rabbet.scan(lambda c, x: (nn.relu(c @ w + x), ()), xs[0], xs)[0]

    graph = rabbet.jit(function).graph(normal(3, 2, 8), normal(8, 8))
    texts = explain(graph, 0, 0, CpuDevice())
    assert texts == explain(graph, 0, 0, CpuDevice())
    assert list(texts) == [
        *("trace", "rewrite", "schedule", "inline", "recompute", "merge loops", "widen"),
        *("find epilogues", "slice", "select kernels", "hoist", "prepare", "overlap"),
        *("update early", "place", "bundle", "lay out", "drop idle copies"),
    ]
    assert texts["schedule"].splitlines()[4:11] == [
        "        cursor0 moves along input0: float32[3, 2, 8]",
        "        3 times:",
        "            temp1: float32[2, 8] = matmul(temp0: float32[2, 8], input1: float32[8, 8])",
        "            temp2: float32[2, 8] = loop(temp1: float32[2, 8], cursor0: float32[2, 8], "
        "float32(inf))",
        "                r3 = add(r0, r1)",
        "                r4 = rectify(r3, r2)",
        "                store r4",
    ]
    assert "temp0 lies at result0 + 0" in texts["place"] and "lies at" not in texts["hoist"]
    assert "yield" not in texts["drop idle copies"]
