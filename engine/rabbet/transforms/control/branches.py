"""`cond` and `switch`. Only the chosen branch runs, forward and backward."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from rabbet.core.context import context
from rabbet.core.graph import Graph
from rabbet.core.primitive import Control, Gradients
from rabbet.core.spec import Spec
from rabbet.core.tensors import Tensor
from rabbet.core.trace import tracing
from rabbet.ops.creation import tensor, zeros_like
from rabbet.transforms.autodiff import pull_back_through, spread
from rabbet.transforms.control.agreement import as_number, common_dtype, is_number
from rabbet.transforms.control.parts import Parts, take_apart
from rabbet.transforms.control.staging import (
    Body,
    Nesting,
    Tensors,
    as_one_op,
    as_scalar,
    trace_body,
)

_RESULTS = "the results of the branches"


def _clamp(index: Tensor, count: int) -> int:
    return min(max(int(index), 0), count - 1)


def _switch_shape(*_: Tensor, graphs: Sequence[Graph]) -> list[Spec]:
    return [Spec(value.shape, value.dtype) for value in graphs[0].outputs]


def _run_switch(index: Tensor, *operands: Tensor, graphs: Sequence[Graph]) -> list[Tensor]:
    return graphs[_clamp(index, len(graphs))].replay(operands)


def _trace_pullback(
    graph: Graph, wanted: Sequence[bool], grads: Tensors, operands: Tensors
) -> tuple[Body, list[Parts]]:
    found: list[Parts] = []

    def backward(*_: Tensors) -> tuple[Tensors, Tensors]:
        found.extend(take_apart(pull_back_through(graph.replay, wanted, grads, operands)))
        return [], [x for parts in found for x in parts.tensors]

    return trace_body(backward, [], []), found


def _switch_pullback(
    wanted: Sequence[bool], grads: Tensors, outputs: Tensors, inputs: Tensors, *, graphs: Any
) -> Gradients:
    index, *operands = inputs
    if not index.is_traced:
        taken = graphs[_clamp(index, len(graphs))].replay
        return spread(wanted, pull_back_through(taken, wanted[1:], grads, operands))

    # An operand's gradient has the rows of every branch, which are zero for those not taken.
    bodies, found = zip(*(_trace_pullback(graph, wanted[1:], grads, operands) for graph in graphs))
    columns = list(zip(*found))
    sums = [
        Parts(
            next((parts.whole for parts in column if parts.whole is not None), None),
            [rows for parts in column for rows in parts.rows],
        )
        for column in columns
    ]

    def backward(taken: int) -> Tensors:
        given, results = iter(bodies[taken].graph.replay(bodies[taken].fixed)), []
        for model, column in zip(sums, columns):
            whole, own = column[taken].refilled(given)
            if model.whole is not None:
                results.append(zeros_like(model.whole) if whole is None else whole)
            for branch, parts in enumerate(column):
                tensors = Parts(None, own if branch == taken else parts.rows).tensors
                results += tensors if branch == taken else map(zeros_like, tensors)
        return results

    results = iter(switch(index, [functools.partial(backward, i) for i in range(len(graphs))]))
    sources = zip(sums, itertools.compress(inputs, wanted))
    return spread(wanted, [parts.refilled(results).total(x) for parts, x in sources])


switch_primitive = Control(
    "switch", _switch_shape, pullback=_switch_pullback, run=as_one_op(_run_switch), selectors=1
)


def _choose(op: str, index: Tensor, branches: Sequence[Callable[..., Any]], operands: Any) -> Any:
    if not index.is_traced:
        nesting = Nesting(branches[_clamp(index, len(branches))](*operands))
        return nesting.build(nesting.tensors)

    with tracing() as first:
        nest = branches[0](*operands)
        nesting = Nesting(nest)
        traces, leaves = [first], [nesting.match(nest, op, _RESULTS)]
    for branch in branches[1:]:
        with tracing() as trace:
            leaves.append(nesting.match(branch(*operands), op, _RESULTS))
        traces.append(trace)
    dtypes = [common_dtype(column, op, _RESULTS) for column in zip(*leaves)]
    results = []
    for trace, own in zip(traces, leaves):
        with context.using(trace=trace, tapes=()):
            results.append(list(map(tensor, own, dtypes)))

    # Every branch gets the same inputs and outputs. It passes on a variable that it left alone.
    assigned = list({cell: None for trace in traces for cell in trace.written})
    outputs = [[*own, *map(trace.read, assigned)] for trace, own in zip(traces, results)]
    captured = list({x: None for trace, own in zip(traces, outputs) for x in trace.capture(own)})
    cells = list({cell: None for trace in traces for cell in trace.initial})
    graphs = tuple(
        trace.graph([*captured, *map(trace.first_read, cells)], own)
        for trace, own in zip(traces, outputs)
    )
    chosen = switch_primitive.bind(
        [index, *captured, *(cell.read() for cell in cells)], {"graphs": graphs}
    )
    for cell, value in zip(assigned, chosen[len(nesting.tensors) :]):
        cell.write(value)
    columns = zip(chosen, zip(*leaves))
    return nesting.build(
        [as_number(y) if all(map(is_number, given)) else y for y, given in columns]
    )


def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """`branches[index](*operands)`, with the index clamped into range.

    Under tracing, all branches must return the same nesting and shapes. A Python number takes the
    dtype of the other branches, and tensors of one kind take the widest.
    """
    if not branches:
        raise ValueError("switch: there must be at least one branch.")
    return _choose("switch", as_scalar("switch", index, "int32"), branches, operands)


def cond(
    predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`if_true(*operands)` or `if_false(*operands)`. See `switch`."""
    index = (~as_scalar("cond", predicate, "bool")).astype("int32")
    return _choose("cond", index, [if_true, if_false], operands)
