"""What branches and loops share: checking nests of results, and tracing a loop's body."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import optree

from rabbet.core.context import context
from rabbet.core.errors import shape_error
from rabbet.core.graph import Graph
from rabbet.core.primitive import identity
from rabbet.core.spec import Spec
from rabbet.core.state import Cell
from rabbet.core.tensors import Tensor
from rabbet.core.trace import tracing
from rabbet.ops.creation import tensor
from rabbet.transforms.control.agreement import as_number, as_tensor, common_dtype, is_number

Tensors = Sequence[Tensor]
# (carry, this iteration's items) -> (the next carry, this iteration's outputs)
Iterate = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]


def _as_tuples(nest: Any) -> Any:
    if isinstance(nest, list | tuple):
        return tuple(map(_as_tuples, nest))
    return {key: _as_tuples(item) for key, item in nest.items()} if isinstance(nest, dict) else nest


class Nesting:
    """The nesting and shapes that every branch, or every iteration of a loop, must produce."""

    def __init__(self, nest: Any) -> None:
        leaves, self._structure = optree.tree_flatten(nest)
        self._outline = optree.tree_structure(_as_tuples(nest))  # A list may stand for a tuple.
        self.tensors = [as_tensor(leaf) for leaf in leaves]

    def build(self, tensors: Tensors) -> Any:
        return self._structure.unflatten(tensors)

    def match(self, nest: Any, op: str, what: str) -> list[Any]:
        """The tensors and Python numbers of `nest`, which has to nest the same."""
        outline = optree.tree_structure(_as_tuples(nest))
        if outline != self._outline:
            raise shape_error(op, f"{what} must nest alike, but {self._outline} became {outline}.")
        leaves = [x if is_number(x) else tensor(x) for x in optree.tree_leaves(nest)]
        for leaf, model in zip(leaves, self.tensors):
            if getattr(leaf, "shape", ()) != model.shape:
                problem = f"{what} must agree, but {model.spec} became {tensor(leaf).spec}."
                raise shape_error(op, problem)
        return leaves

    def next_carry(self, carry: Tensors, nest: Any, op: str) -> list[Tensor]:
        """What an iteration made of `carry`, in the dtypes that the two agree on."""
        tensors = []
        for first, old, new in zip(self.tensors, carry, self.match(nest, op, "the carries")):
            dtype = old.dtype
            if not isinstance(new, Tensor) or new.dtype != dtype:
                # Whether a number fits a dtype shows in its value, which a placeholder lacks.
                known = first if old.is_number and first.dtype == dtype else old
                dtype = common_dtype([known, new], op, "the carries")
            stays_number = old.is_number and (dtype == old.dtype or is_number(new))
            new = tensor(new, dtype)
            if new.is_number != stays_number:
                new = as_number(new) if stays_number else identity(new)
            tensors.append(new)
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
    """A traced iteration. The graph maps (carry, items, fixed) to (carry, outputs).

    The variables that the iteration assigns ride at the end of the carry.
    """

    graph: Graph
    carry: list[Tensor]
    fixed: list[Tensor]
    cells: list[Cell]
    idle: Sequence[tuple[int, Tensor]] = ()  # The carries that became fixed, and their places.

    def finish(self, results: Tensors) -> tuple[Tensors, Tensors]:
        """Assign the variables, and return the rest of the loop's results: (carry, outputs)."""
        own = len(self.carry) - len(self.cells)
        for cell, value in zip(self.cells, results[own:]):
            cell.write(value)
        carry = [as_number(y) if x.is_number else y for x, y in zip(self.carry, results[:own])]
        for place, x in self.idle:
            carry.insert(place, x)
        return carry, results[len(self.carry) :]

    def without_idle_carries(self) -> "Body":
        """A carry that the body only hands on is fixed, so no gradient keeps each of its values."""
        inputs, nodes, outputs = self.graph.inputs, self.graph.nodes, self.graph.outputs
        idle = {i: x for i, x in enumerate(self.carry) if outputs[i] is inputs[i]}

        def others(items: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(item for i, item in enumerate(items) if i not in idle)

        graph = Graph((*others(inputs), *(inputs[i] for i in idle)), nodes, others(outputs))
        fixed = [*self.fixed, *idle.values()]
        return Body(graph, list(others(self.carry)), fixed, self.cells, list(idle.items()))


def trace_body(iterate: Iterate, carry: Tensors, item_specs: Sequence[Spec]) -> Body:
    """If the iteration changes a dtype of its carry, it is traced again, starting from that one."""
    with tracing() as trace:
        state = [trace.placeholder(x.spec) for x in carry]
        for placeholder, x in zip(state, carry):
            placeholder.is_number = x.is_number
        items = [trace.placeholder(spec) for spec in item_specs]
        next_state, outputs = iterate(state, items)
    if any(x.dtype != y.dtype for x, y in zip(carry, next_state)):
        carry = [x if x.dtype == y.dtype else tensor(x, y.dtype) for x, y in zip(carry, next_state)]
        carry = [as_number(x) if y.is_number else x for x, y in zip(carry, next_state)]
        return trace_body(iterate, carry, item_specs)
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
