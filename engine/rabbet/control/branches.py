"""`cond` and `switch`. Only the chosen branch runs, forward and backward."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rabbet.autodiff import pull_back_through, spread
from rabbet.control.staging import Layout, Tensors, as_one_op, as_scalar
from rabbet.graph import Graph
from rabbet.primitive import Control, Gradients
from rabbet.tensors import Spec, Tensor
from rabbet.trace import tracing


def _clamp(index: Tensor, count: int) -> int:
    return min(max(int(index), 0), count - 1)


def _switch_shape(*_: Tensor, graphs: Sequence[Graph]) -> list[Spec]:
    return [Spec(value.shape, value.dtype) for value in graphs[0].outputs]


def _run_switch(index: Tensor, *operands: Tensor, graphs: Sequence[Graph]) -> list[Tensor]:
    return graphs[_clamp(index, len(graphs))].replay(operands)


def _switch_pullback(
    wanted: Sequence[bool], grads: Tensors, outputs: Tensors, inputs: Tensors, *, graphs: Any
) -> Gradients:
    backward = [
        functools.partial(pull_back_through, graph.replay, wanted[1:], grads, inputs[1:])
        for graph in graphs
    ]
    return spread(wanted, switch(inputs[0], backward))


_switch = Control("switch", _switch_shape, pullback=_switch_pullback, run=as_one_op(_run_switch))


def _choose(op: str, index: Tensor, branches: Sequence[Callable[..., Any]], operands: Any) -> Any:
    if not index.is_traced:
        layout = Layout(branches[_clamp(index, len(branches))](*operands))
        return layout.build(layout.tensors)

    with tracing() as first:
        layout = Layout(branches[0](*operands))
    traces, results = [first], [layout.tensors]
    for branch in branches[1:]:
        with tracing() as trace:
            results.append(layout.match(branch(*operands), op, "the results of the branches"))
        traces.append(trace)

    # Every branch gets the same inputs and outputs. It passes on a variable that it left alone.
    assigned = list({cell: None for trace in traces for cell in trace.written})
    outputs = [[*own, *map(trace.read, assigned)] for trace, own in zip(traces, results)]
    captured = list({x: None for trace, own in zip(traces, outputs) for x in trace.capture(own)})
    cells = list({cell: None for trace in traces for cell in trace.initial})
    graphs = tuple(
        trace.graph([*captured, *map(trace.first_read, cells)], own)
        for trace, own in zip(traces, outputs)
    )
    chosen = _switch.bind([index, *captured, *(cell.read() for cell in cells)], {"graphs": graphs})
    for cell, value in zip(assigned, chosen[len(layout.tensors) :]):
        cell.write(value)
    return layout.build(chosen[: len(layout.tensors)])


def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """`branches[index](*operands)`, with the index clamped into range.

    Under tracing, all branches must return the same nesting, shapes and dtypes.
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
