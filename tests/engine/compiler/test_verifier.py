"""Each test plants a fault in one stage of the real pipeline, or in what it hands on."""

import dataclasses

import numpy as np
import pytest

import rabbet
from helpers import normal, run_python
from rabbet.compiler import arena, hoisting, pipeline, placement
from rabbet.compiler.verifier.errors import VerificationError
from rabbet.core.graph import Graph
from rabbet.core.spec import Value
from rabbet.runtime import devices
from rabbet_kernels.cpu.launch import Launch
from rabbet_kernels.ir.memory import Cursor, View
from rabbet_kernels.ir.plan import Branch, Loop, Repeat, walk

X, W = normal(8, 40), normal(40, 40)


def compiled(function, *args, updates=0):
    graph = rabbet.jit(function).graph(*args)
    return pipeline.compile_graph(graph, updates, updates, devices.cpu())


def assert_rejected(stage, problem, function, *args, updates=0):
    with pytest.raises(VerificationError, match=problem) as caught:
        compiled(function, *args, updates=updates)
    assert f"'{stage}'" in caught.value.__notes__[0]


@pytest.fixture
def spoil(monkeypatch):
    """Has a function edit the plan that a stage has made."""

    def install(stage, edit):
        run = getattr(pipeline, stage)
        monkeypatch.setattr(pipeline, stage, lambda *args: (p := run(*args), edit(p))[0])

    return install


def first(kind, plan):
    return next(step for step in walk(plan.steps) if isinstance(step, kind))


def recurrence(x, w):
    return rabbet.scan(lambda c, i: (rabbet.tanh(c @ w) @ w + i, c.sum(0)), x, rabbet.arange(3))


def chain(x, w):
    y = x @ w
    return rabbet.tanh(y) @ w @ w @ w + y


def branches(x, w):
    return rabbet.cond(x[0, 0] > 0, lambda: x @ w, lambda: x * 2) @ w


def test_the_verifier_is_on_in_the_processes_that_tests_start_and_off_for_users():
    script = """
        import rabbet
        from rabbet.compiler import pipeline
        pipeline.verify_graph = lambda graph: print("verified")
        rabbet.jit(rabbet.exp, executor="c")(rabbet.ones(40))
    """
    assert "verified" in run_python(script).stdout
    assert not run_python(script, RABBET_VERIFY=None).stdout


def test_a_hoisted_read_of_an_unwritten_buffer(monkeypatch):
    """A kernel's transform leaves the loop, but the copy that it reads stays behind."""
    split_invariant = hoisting.split_invariant

    def function(x, w):
        def step(c, _):
            return rabbet.nn.conv(c, rabbet.swapaxes(w, 2, 3), padding="same"), ()

        return rabbet.scan(step, x, rabbet.arange(3))[0]

    def split(steps, *rules):
        once = split_invariant(steps, *rules)[0][1:]
        return once, [step for step in steps if step not in once]

    arguments = [normal(n, n, 32, 32) for n in (16, 3)]
    compiled(function, *arguments)
    monkeypatch.setattr(hoisting, "split_invariant", split)
    assert_rejected("hoist", r"reads temp\d+: float32.*nothing has written", function, *arguments)


def test_a_fill_that_is_hoisted_without_its_sum(monkeypatch):
    def split(steps, *_):
        once = [s for s in steps if all(view.buffer.constant is not None for view in s.reads)]
        return once, [step for step in steps if step not in once]

    monkeypatch.setattr(hoisting, "split_invariant", split)
    assert_rejected("hoist", "does not declare its use", recurrence, X, W)


def test_a_cursor_that_is_hoisted_out_of_its_loop(monkeypatch):
    def function(xs, w):
        return rabbet.scan(lambda c, x: (c + rabbet.exp(x) @ w, ()), xs[0], xs)[0]

    monkeypatch.setattr(
        hoisting, "changed_by_loop", lambda s: (s.blocks and {s.writes[0].buffer}) or None
    )
    assert_rejected("hoist", "outside the loop that moves it", function, X, W)


def test_a_part_of_a_buffer_that_is_left_unwritten(spoil):
    spoil("schedule", lambda plan: plan.steps.pop(0))
    assert_rejected("schedule", "nothing has written", lambda x: rabbet.concatenate([x, x]), X)


def test_a_result_that_is_never_delivered(spoil):
    spoil("schedule", lambda plan: plan.steps.pop())
    assert_rejected("schedule", "caller reads result0", chain, X, W)


def test_a_branch_that_leaves_its_output_unwritten(spoil):
    spoil("schedule", lambda plan: first(Branch, plan).cases[1].pop())
    assert_rejected("schedule", r"branch\(.*nothing has written", branches, X, W)


def shifted(view):
    return view._replace(offset=view.offset + 1)


def past_its_end(repeat):
    repeat.cursors[0].sequence = shifted(repeat.cursors[0].sequence)


def setting(**makers):
    def edit(step):
        for name, make in makers.items():
            setattr(step, name, make(getattr(step, name)))

    return edit


def of_first(change):
    return lambda views: (change(views[0]), *views[1:])


@pytest.mark.parametrize(
    ("function", "kind", "edit", "problem"),
    [
        (chain, Loop, setting(reads=of_first(shifted)), "reaches outside the buffer"),
        (chain, Loop, setting(shape=lambda shape: shape[::-1]), "does not have the shape"),
        (chain, Loop, setting(body=lambda body: body[:-1]), "register before it is set"),
        (chain, Loop, setting(writes=of_first(lambda _: View.of_constant(X))), "read-only"),
        (recurrence, Repeat, setting(iterations=lambda n: n + 1), "does not fit its sequence"),
        (recurrence, Repeat, past_its_end, "does not fit its sequence"),
        (recurrence, Repeat, setting(writes=lambda v: v[:1]), "does not declare its sequence"),
        (recurrence, Repeat, setting(reads=lambda v: v[:-1]), "does not declare its use"),
        (
            recurrence,
            Repeat,
            setting(cursors=lambda cursors: tuple(Cursor(c.sequence) for c in cursors)),
            "outside the loop that moves it",
        ),
        (
            branches,
            Branch,
            setting(reads=of_first(lambda view: view._replace(dtype="float32"))),
            "no int32 scalar",
        ),
    ],
)
def test_a_malformed_step(function, kind, edit, problem, spoil):
    compiled(function, X, W)
    spoil("schedule", lambda plan: edit(first(kind, plan)))
    assert_rejected("schedule", problem, function, X, W)


def test_a_yield_that_does_not_fit(spoil):
    spoil("schedule", lambda p: setting(reads=of_first(lambda v: v.transpose((1, 0))))(p.steps[-1]))
    assert_rejected("schedule", "do not fit its targets", chain, X, W)


def test_an_arena_that_is_too_small(spoil):
    spoil("lay_out", lambda plan: setattr(plan.arena, "nbytes", plan.arena.nbytes - 4))
    assert_rejected("lay out", "placed outside its base", chain, X, W)


def test_live_data_that_the_arena_gives_away(monkeypatch):
    monkeypatch.setattr(arena, "_donor", lambda step, new, dying: None)
    visit = arena._Lifetimes._visit

    def shortened(lifetimes, steps):
        visit(lifetimes, steps)
        lifetimes.last[steps[0].writes[0].buffer] = 1

    monkeypatch.setattr(arena._Lifetimes, "_visit", shortened)
    assert_rejected("lay out", "has been overwritten", chain, X, W)


def test_a_product_that_overwrites_its_operand(monkeypatch):
    monkeypatch.setattr(arena, "can_overwrite", lambda *_: True)
    assert_rejected("lay out", "while it needs it", chain, X, W)


def test_data_that_only_the_next_iteration_misses(monkeypatch):
    def function(x, w):
        bias = rabbet.exp(x)
        return rabbet.scan(lambda c, _: ((c + bias) @ w @ w, ()), x, length=3)[0]

    compiled(function, X, W)
    monkeypatch.setattr(arena, "Repeat", Branch)  # So that lifetimes end inside the body.
    assert_rejected("lay out", "has been overwritten", function, X, W)


def test_a_stack_that_is_overwritten_between_its_items(spoil):
    def edit(plan):
        repeat = first(Repeat, plan)
        product = next(step for step in repeat.body if not step.is_pointwise)
        product.writes[0].buffer.base = repeat.cursors[0].sequence.buffer.base

    def function(x, w):
        return rabbet.scan(lambda c, _: (c @ w @ w, c + 1), x, length=3)[1] @ w

    spoil("lay_out", edit)
    assert_rejected("lay out", "over a loop's sequence", function, X, W)


def test_an_update_in_place_that_reads_other_elements(monkeypatch):
    v = rabbet.Variable(W)
    monkeypatch.setattr(placement, "can_overwrite", lambda *_: True)
    assert_rejected(
        "place", "while it needs it", lambda: v.assign(v + rabbet.transpose(v)), updates=1
    )


def test_an_update_in_place_before_the_old_value_is_read(spoil):
    v = rabbet.Variable(W)

    def function(x):
        new = rabbet.tanh(v)
        y = x @ new @ v
        v.assign(new)
        return y

    def edit(plan):
        plan.steps[0].writes[0].buffer.base = plan.state[0].buffer, 0

    spoil("place", edit)
    assert_rejected("place", "reads state0.*has been overwritten", function, X, updates=1)


def test_a_variable_that_is_written_before_a_check(monkeypatch):
    v = rabbet.Variable(normal(50))

    def function(ids):
        v.assign(v * 2)
        return v[v[ids].astype("int32")]

    def blind_place(plan, device):
        with monkeypatch.context() as patch:
            patch.setattr(Launch, "may_fail", False)
            return placement.place(plan, device)

    monkeypatch.setattr(pipeline, "place", blind_place)
    assert_rejected(
        "place", "before the last step that can fail", function, np.arange(3), updates=1
    )


def test_a_variable_that_a_library_writes_whatever_has_failed(spoil, monkeypatch):
    v = rabbet.Variable(W)

    def function(w):
        v.assign(w @ w)

    spoil("place", lambda plan: monkeypatch.setattr(Launch, "may_write_state", False))
    assert_rejected("place", "even after a failure", function, W, updates=1)


def with_node(graph, position, **fields):
    nodes = list(graph.nodes)
    nodes[position] = nodes[position]._replace(**fields)
    return dataclasses.replace(graph, nodes=tuple(nodes))


def with_body(graph, change):
    params = graph.nodes[-1].params
    return with_node(graph, -1, params={**params, "graphs": (change(params["graphs"][0]),)})


def backwards(graph):
    return Graph(graph.inputs, graph.nodes[::-1], graph.outputs)


@pytest.mark.parametrize(
    ("function", "rewrite", "problem"),
    [
        (chain, backwards, "before it is defined"),
        (chain, lambda g: Graph(g.inputs, g.nodes[:-1], g.outputs), "graph uses a value before"),
        (chain, lambda g: Graph(g.inputs, g.nodes * 2, g.outputs), "defined already"),
        (chain, lambda g: with_node(g, 0, inputs=g.inputs[::-1]), "matmul refuses"),
        (chain, lambda g: with_node(g, 0, outputs=(Value((8, 40), "int32"),)), "outputs of matmul"),
        (chain, lambda g: with_node(g, 1, inputs=(Value(X.shape, "float32", W),)), "a constant"),
        (recurrence, lambda g: with_body(g, backwards), "before it is defined"),
        (
            recurrence,
            lambda g: with_body(g, lambda b: Graph(b.inputs[::-1], b.nodes, b.outputs)),
            "inputs of a sub-graph",
        ),
        (
            recurrence,
            lambda g: with_body(g, lambda b: Graph(b.inputs, b.nodes, (b.outputs[1],) * 2)),
            "outputs of a sub-graph",
        ),
    ],
)
def test_a_malformed_graph(function, rewrite, problem, monkeypatch):
    monkeypatch.setattr(pipeline, "pool_first", rewrite)
    assert_rejected("rewrite", problem, function, X, W)
