"""What branches and loops share: checking nests of results, and tracing a loop's body."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import optree

from rabbet.context import context
from rabbet.errors import shape_error
from rabbet.graph import Graph
from rabbet.ops.creation import promote, tensor, zeros
from rabbet.state import Cell
from rabbet.tensors import Spec, Tensor
from rabbet.trace import tracing

Tensors = Sequence[Tensor]
# (carry, this turn's items) -> (the next carry, this turn's outputs)
Turn = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]


def _as_tuples(nest: Any) -> Any:
    if isinstance(nest, list | tuple):
        return tuple(map(_as_tuples, nest))
    return {key: _as_tuples(item) for key, item in nest.items()} if isinstance(nest, dict) else nest


class Layout:
    """The nesting, shapes and dtypes that every branch, or every turn of a loop, must produce."""

    def __init__(self, nest: Any) -> None:
        leaves, self._structure = optree.tree_flatten(nest)
        self._outline = optree.tree_structure(_as_tuples(nest))  # A list may stand for a tuple.
        self.tensors = [tensor(leaf) for leaf in leaves]

    def build(self, tensors: Tensors) -> Any:
        return self._structure.unflatten(tensors)

    def match(self, nest: Any, op: str, what: str) -> list[Tensor]:
        """The tensors of `nest`, which has to be laid out the same."""
        outline = optree.tree_structure(_as_tuples(nest))
        if outline != self._outline:
            raise shape_error(op, f"{what} must nest alike, but {self._outline} became {outline}.")
        tensors = []
        for leaf, model in zip(optree.tree_leaves(nest), self.tensors):
            is_weak = type(leaf) in (bool, int, float)
            x = promote(leaf, zeros((), model.dtype))[0] if is_weak else tensor(leaf)
            if x.spec != model.spec:
                raise shape_error(op, f"{what} must agree, but {model.spec} became {x.spec}.")
            tensors.append(x)
        return tensors


def as_one_op(run: Callable[..., Tensors]) -> Callable[..., list[Tensor]]:
    """The eager run of a branch or loop node. Tapes record the node, so they must see neither the
    ops inside it nor, among its results, a tensor that they already know."""

    def hidden(*inputs: Tensor, **params: Any) -> list[Tensor]:
        with context.using(tapes=()):
            return [Tensor.holding(y.storage) for y in run(*inputs, **params)]

    return hidden


def as_scalar(op: str, value: Any, dtype: str) -> Tensor:
    x = tensor(value)
    if x.size != 1:
        raise shape_error(op, f"it is steered by one value, but was given shape {x.shape}.")
    return x.reshape(()).astype(dtype)


class Body(NamedTuple):
    """A traced turn. The graph maps (carry, items, fixed) to (carry, outputs).

    The variables that the turn assigns ride at the end of the carry.
    """

    graph: Graph
    carry: list[Tensor]
    fixed: list[Tensor]
    cells: list[Cell]

    def finish(self, results: Tensors) -> tuple[Tensors, Tensors]:
        """Assign the variables, and return the rest of the loop's results: (carry, outputs)."""
        own = len(self.carry) - len(self.cells)
        for cell, value in zip(self.cells, results[own:]):
            cell.write(value)
        return results[:own], results[len(self.carry) :]


def trace_body(turn: Turn, carry: Tensors, item_specs: Sequence[Spec]) -> Body:
    with tracing() as trace:
        state = [trace.placeholder(x.spec) for x in carry]
        items = [trace.placeholder(spec) for spec in item_specs]
        next_state, outputs = turn(state, items)
    assigned = list(trace.written)
    only_read = [cell for cell in trace.initial if cell not in trace.written]
    results = [*next_state, *trace.written.values(), *outputs]
    captured = trace.capture(results)
    inputs = [*state, *map(trace.first_read, assigned), *items]
    graph = trace.graph([*inputs, *captured, *map(trace.first_read, only_read)], results)
    return Body(
        graph,
        carry=[*carry, *map(Cell.read, assigned)],
        fixed=[*captured, *map(Cell.read, only_read)],
        cells=assigned,
    )
