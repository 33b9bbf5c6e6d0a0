"""Takes apart a gradient that is traced in a branch or a loop's iteration.

A lookup's gradient leaves there as positions and rows, so none of the table's size is made inside.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rabbet.core.graph import Node
from rabbet.core.spec import Value
from rabbet.core.tensors import Tensor
from rabbet.core.trace import current_trace
from rabbet.ops.creation import zeros_like
from rabbet.ops.indexing import scatter
from rabbet.ops.movement import reshape_primitive
from rabbet.ops.shapes import reshape
from rabbet.transforms.accumulation import Rows, add_rows, is_sum, is_zeros


class Parts(NamedTuple):
    """A gradient as a sum. With neither part, it is zero."""

    whole: Tensor | None
    rows: Sequence[Rows]

    @property
    def tensors(self) -> list[Tensor]:
        found = [x for rows in self.rows for x in (rows.values, rows.positions)]
        return found if self.whole is None else [self.whole, *found]

    def refilled(self, tensors: Iterator[Tensor]) -> "Parts":
        """The same sum, of the next ones of `tensors`."""
        whole = None if self.whole is None else next(tensors)
        rows = [r._replace(values=next(tensors), positions=next(tensors)) for r in self.rows]
        return Parts(whole, rows)

    def added_to(self, total: Tensor) -> Tensor:
        return add_rows(total if self.whole is None else total + self.whole, self.rows)

    def total(self, like: Tensor) -> Tensor:
        return add_rows(zeros_like(like) if self.whole is None else self.whole, self.rows)


def _is_lookup(node: Node) -> bool:
    if node.primitive is not scatter or not node.params["add"]:
        return False
    return math.prod(node.inputs[2].shape) < math.prod(node.inputs[0].shape)


def take_apart(grads: Sequence[Tensor]) -> list[Parts]:
    """The parts of gradients that the current trace has computed."""
    trace = current_trace()
    assert trace is not None
    as_tensor = trace.tensor_for

    def parts_of(grad: Tensor) -> Parts:
        pending, seen = [trace.value_of(grad)], set[Value]()
        terms, rows = list[Value](), list[Rows]()
        while pending:
            value = pending.pop()
            node = None if value in seen else trace.producer(value)  # Each sum is opened only once.
            seen.add(value)
            if node is None:
                terms.append(value)
            elif _is_lookup(node):
                table, positions, values = node.inputs
                axis = node.params["axis"]
                rows.append(Rows(table.shape, as_tensor(values), as_tensor(positions), axis))
                pending.append(table)
            elif node.primitive is reshape_primitive or is_sum(node):
                pending += node.inputs
            elif not is_zeros(node):
                terms.append(value)
        if not terms:
            return Parts(None, rows)
        if not rows:
            return Parts(grad, rows)
        whole = [reshape(as_tensor(value), grad.shape) for value in terms]
        return Parts(functools.reduce(operator.add, whole), rows)

    return list(map(parts_of, grads))
