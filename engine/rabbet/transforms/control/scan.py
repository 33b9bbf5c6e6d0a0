"""`scan`: a loop over the first axis of some tensors, with a carry."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rabbet.core.context import context
from rabbet.core.errors import shape_error
from rabbet.core.graph import Graph, Node
from rabbet.core.primitive import Control, Gradients
from rabbet.core.spec import Spec, Value
from rabbet.core.symbols import derive
from rabbet.core.tensors import Tensor
from rabbet.ops.creation import tensor, zeros
from rabbet.ops.shapes import stack, unstack
from rabbet.transforms.autodiff import pull_back_through, spread, with_gradient
from rabbet.transforms.control.agreement import as_number, as_tensor, common_dtype
from rabbet.transforms.control.scan_gradient import Scan, linearize
from rabbet.transforms.control.staging import Body, Iterate, Nesting, Tensors, as_one_op, trace_body
from rabbet.transforms.tape import is_tracked


def _item_specs(sequences: Tensors) -> list[Spec]:
    return [Spec(x.shape[1:], x.dtype) for x in sequences]


def _stacked(outputs: Tensors) -> Tensor:
    dtype = common_dtype(outputs, "scan", "the outputs")
    return stack([tensor(y, dtype) for y in outputs])


def _loop_eagerly(
    iterate: Iterate, carry: Tensors, sequences: Tensors, length: int, reverse: bool
) -> tuple[Tensors, Tensors]:
    if length == 0:
        body = trace_body(iterate, carry, _item_specs(sequences))
        empty = [zeros((0, *y.shape), y.dtype) for y in body.graph.outputs[len(body.carry) :]]
        return body.carry[: len(carry)], empty
    items, outputs = [unstack(x) for x in sequences], []
    order = slice(None, None, -1 if reverse else 1)
    for i in range(length)[order]:
        carry, produced = iterate(carry, [sequence[i] for sequence in items])
        outputs.append(produced)
    return carry, [_stacked(column) for column in zip(*outputs[order])]


def _scan_shape(*inputs: Tensor, **params: Any) -> list[Spec]:
    loop = Scan(**params)
    stacked = [Spec((loop.length, *y.shape), y.dtype) for y in loop.graph.outputs[loop.carried :]]
    return [x.spec for x in inputs[: loop.carried]] + stacked


def _run_scan(*inputs: Tensor, **params: Any) -> list[Tensor]:
    loop = Scan(**params)
    carry, sequences, fixed = loop.split(inputs)

    def iterate(state: Tensors, items: Tensors) -> tuple[Tensors, Tensors]:
        results = loop.graph.replay([*state, *items, *fixed])
        return results[: loop.carried], results[loop.carried :]

    final, outputs = _loop_eagerly(iterate, carry, sequences, loop.length, loop.reverse)
    return [*final, *outputs]


def _scan_pullback(
    wanted: Sequence[bool], grads: Tensors, outputs: Tensors, inputs: Tensors, **params: Any
) -> Gradients:
    if context.trace is None:  # Only a traced iteration stands for all the others.
        grads = pull_back_through(lambda given: _run_scan(*given, **params), wanted, grads, inputs)
        return spread(wanted, grads)
    _, pullback = linearize(Scan(**params), inputs, wanted, scan_flat)
    return spread(wanted, pullback(grads))


scan_primitive = Control("scan", _scan_shape, pullback=_scan_pullback, run=as_one_op(_run_scan))


def _hoist_fixed_work(body: Body) -> Body:
    """Move what is the same in every iteration out of the loop."""
    graph = body.graph
    split = len(graph.inputs) - len(body.fixed)
    varying = set(graph.inputs[:split])
    inside: list[Node] = []
    outside: list[Node] = []
    for node in graph.nodes:
        if node.has_effect or node.subgraphs or not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            inside.append(node)
        else:
            outside.append(node)
    used = dict.fromkeys([*(x for node in inside for x in node.inputs), *graph.outputs])
    fixed = tuple(x for x in used if x not in varying and x.constant is None)
    return body._replace(
        graph=Graph((*graph.inputs[:split], *fixed), tuple(inside), graph.outputs),
        fixed=Graph(graph.inputs[split:], tuple(outside), fixed).replay(body.fixed),
    )


def _spread_rule(
    pullback: Callable[[Tensors], Tensors], wanted: Sequence[bool], *grads: Tensor
) -> Gradients:
    return spread(wanted, pullback(grads))


def _apply(loop: Scan, inputs: Tensors, keep_residuals: bool) -> Tensors:
    wanted = [is_tracked(x) for x in inputs]
    if not (keep_residuals and any(wanted)):
        return scan_primitive.bind(inputs, loop._asdict())
    results, pullback = linearize(loop, inputs, wanted, scan_flat)
    return with_gradient(results, inputs, functools.partial(_spread_rule, pullback, wanted))


def apply_keeping_residuals(node: Node, inputs: Tensors) -> Tensors:
    """For replaying a graph under a trace and its last tape: no gradient will run a scan again."""
    if node.primitive is scan_primitive:
        return _apply(Scan(**node.params), inputs, keep_residuals=True)
    return node.apply(inputs)


def scan_flat(
    iterate: Iterate,
    carry: Tensors,
    sequences: Tensors,
    length: int,
    reverse: bool,
    keep_residuals: bool = False,
) -> tuple[Tensors, Tensors]:
    """`scan` on flat lists. With `keep_residuals`, a gradient will not run the loop again."""
    if context.trace is None:
        return _loop_eagerly(iterate, carry, sequences, length, reverse)
    body = _hoist_fixed_work(
        trace_body(iterate, carry, _item_specs(sequences)).without_idle_carries()
    )
    graph, carried = body.graph, len(body.carry)

    # An output that is an item of a sequence, or another output, need not be stacked again.
    stacks: dict[Value, Tensor] = dict(zip(graph.inputs[carried:], sequences))
    fresh = [y for y in dict.fromkeys(graph.outputs[carried:]) if y not in stacks]
    trimmed = Graph(graph.inputs, graph.nodes, (*graph.outputs[:carried], *fresh))
    loop = Scan((trimmed,), carried, len(sequences), length, reverse)
    inputs = [*body.carry, *sequences, *body.fixed]
    carry, outputs = body.finish(_apply(loop, inputs, keep_residuals))
    stacks.update(zip(fresh, outputs))
    return carry, [stacks[y] for y in graph.outputs[carried:]]


def _length(sequences: Tensors, length: int | None) -> int:
    lengths = [x.shape[0] if x.shape else -1 for x in sequences]
    lengths += [] if length is None else [derive(int, length)]
    if not lengths:
        raise shape_error("scan", "there is no `xs` to scan over and no `length`.")
    if lengths.count(lengths[0]) < len(lengths) or lengths[0] < 0:
        shapes = [x.shape for x in sequences]
        raise shape_error("scan", f"shapes {shapes} and length {length} must give one length.")
    return lengths[0]


def scan(
    function: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = function(carry, x)` for each `x` along the first axis of `xs`.

    Returns the last carry and the stacked `y`s, in the order of `xs` even with `reverse`. All
    three may be nests. The carry must keep its shapes. A Python number in it takes the dtype
    that `function` gives it, and a tensor's may only widen.
    """
    state, sequences = Nesting(init), Nesting(xs)
    produced: list[Nesting] = []

    def iterate(carry: Tensors, items: Tensors) -> tuple[Tensors, Tensors]:
        new, y = function(state.build(carry), sequences.build(items))
        if not produced:
            produced.append(Nesting(y))
        new = state.next_carry(carry, new, "scan")
        ys = list(map(as_tensor, produced[0].match(y, "scan", "the outputs")))
        if any(a.dtype != b.dtype for a, b in zip(carry, new)):
            ys = list(map(as_number, ys))  # Their dtypes may change with the carry's.
        return new, ys

    iterations = _length(sequences.tensors, length)
    # In a graph that is replayed, it is not yet known which gradients will be asked for.
    keep_residuals = not context.is_replayed
    carry, ys = scan_flat(
        iterate, state.tensors, sequences.tensors, iterations, reverse, keep_residuals
    )
    return state.build(carry), produced[0].build(ys)
