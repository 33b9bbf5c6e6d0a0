"""Maps a function over the first axis of its inputs, by giving each of its ops one more axis.

An op with no rule here runs in a loop over that axis, so a new primitive needs none.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rabbet.core.graph import Graph, Node, Value
from rabbet.core.primitive import Alias, Elementwise, Gradients, Reduction
from rabbet.core.tensors import Tensor
from rabbet.ops.creation import cast
from rabbet.ops.indexing import gather, scatter
from rabbet.ops.reductions import positions_along
from rabbet.ops.shapes import broadcast_to, moveaxis, reshape
from rabbet.transforms.autodiff import custom_primitive, spread
from rabbet.transforms.control.scan import scan_flat
from rabbet.transforms.control.staging import Tensors, trace_body

_SHIFTED = ("transpose", "reshape", "slice", "unslice", "split", "concatenate", "cumsum")
_BY_IMAGE = (
    "conv",
    "conv_input_grad",
    "max_pool",
    "max_pool_grad",
    "average_pool",
    "average_pool_grad",
)


class _Batch:
    """One node's inputs, of which the `mapped` ones have a new first axis of `size`."""

    def __init__(self, node: Node, inputs: Tensors, mapped: Sequence[bool], size: int) -> None:
        self.node, self.inputs, self.mapped, self.size = node, inputs, mapped, size

    def apply(self) -> Tensors:
        """The node's outputs, all mapped."""
        primitive, name = self.node.primitive, self.node.primitive.name
        if isinstance(primitive, Elementwise):
            return self._bind(self._aligned())
        if name == "broadcast_to":
            return [broadcast_to(self._aligned()[0], self._shape())]
        if primitive is custom_primitive:
            rule = functools.partial(_mapped_rule, self.node.params["rule"], self.size)
            return self._bind(self._all_mapped(), rule=rule)
        if name == "matmul" and not all(self.mapped):
            return [self.inputs[0] @ self.inputs[1]]
        if primitive.is_stacked or isinstance(primitive, Alias):
            return self._bind(self._all_mapped())
        if isinstance(primitive, Reduction) or name in _SHIFTED:
            return self._bind(self._all_mapped(), **self._shifted_params())
        if name in _BY_IMAGE and ("pool" in name or not self.mapped[1]):
            return self._with_images_merged()
        if name in ("gather", "scatter"):
            return [self._indexed()]
        return self._looped()

    def _bind(self, inputs: Tensors, **params: Any) -> Tensors:
        return self.node.primitive.bind(inputs, {**self.node.params, **params})

    def _shape(self) -> tuple[int, ...]:
        return (self.size, *self.node.outputs[0].shape)

    def _all_mapped(self) -> list[Tensor]:
        pairs = zip(self.inputs, self.mapped)
        return [
            x if is_mapped else broadcast_to(x, (self.size, *x.shape)) for x, is_mapped in pairs
        ]

    def _aligned(self) -> list[Tensor]:
        rank = len(self._shape())
        return [
            reshape(x, (self.size, *[1] * (rank - x.ndim), *x.shape[1:])) if is_mapped else x
            for x, is_mapped in zip(self.inputs, self.mapped)
        ]

    def _shifted_params(self) -> dict[str, Any]:
        first = (0,) if self.node.primitive.name == "transpose" else ()
        shifts: dict[str, Callable[[Any], Any]] = {
            "axis": lambda axis: axis + 1,
            "axes": lambda axes: (*first, *(axis + 1 for axis in axes)),
            "shape": lambda shape: (self.size, *shape),
            "ranges": lambda ranges: (range(self.size), *ranges),
        }
        return {key: shifts[key](p) for key, p in self.node.params.items() if key in shifts}

    def _with_images_merged(self) -> Tensors:
        images = self._all_mapped()[: 1 if "conv" in self.node.primitive.name else None]
        merged = [reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])) for x in images]
        return [reshape(self._bind([*merged, *self.inputs[len(merged) :]])[0], self._shape())]

    def _indexed(self) -> Tensor:
        axis, is_gather = self.node.params["axis"], self.node.primitive is gather
        if is_gather and not self.mapped[0]:
            return moveaxis(gather(*self.inputs, axis=axis), axis, 0)
        # Lay the tables end to end along the indexed axis, and move each one's positions along.
        tables, positions, *updates = self._all_mapped()
        tables, length = moveaxis(tables, 0, axis), tables.shape[axis + 1]
        joined = reshape(
            tables, (*tables.shape[:axis], self.size * length, *tables.shape[axis + 2 :])
        )
        starts = cast(positions_along(positions.shape, 0), "int64") * length
        positions = starts + positions
        if is_gather:
            return moveaxis(gather(joined, positions, axis=axis), axis, 0)
        result = scatter(joined, positions, moveaxis(updates[0], 0, axis), **self.node.params)
        return moveaxis(reshape(result, tables.shape), axis, 0)

    def _looped(self) -> Tensors:
        def turn(carry: Tensors, items: Tensors) -> tuple[Tensors, Tensors]:
            own = spread(self.mapped, items)
            return carry, self._bind([x if y is None else y for x, y in zip(self.inputs, own)])

        sequences = [x for x, is_mapped in zip(self.inputs, self.mapped) if is_mapped]
        return scan_flat(turn, [], sequences, self.size, reverse=False)[1]


def _mapped_rule(rule: Callable[..., Gradients], size: int, *inputs: Tensor) -> Gradients:
    is_given: list[bool] = []

    def flat(items: Tensors) -> Tensors:
        grads = rule(*items)
        is_given[:] = [grad is not None for grad in grads]
        return [grad for grad in grads if grad is not None]

    grads = vectorized_map(flat, inputs, size)
    return spread(is_given, grads)


def _replay(graph: Graph, items: Tensors, fixed: Tensors, size: int) -> list[Tensor]:
    mapped: set[Value] = set(graph.inputs[: len(items)])

    def apply(node: Node, inputs: Tensors) -> Tensors:
        if mapped.isdisjoint(node.inputs):
            return node.apply(inputs)
        mapped.update(node.outputs)
        return _Batch(node, inputs, [value in mapped for value in node.inputs], size).apply()

    outputs = graph.replay([*items, *fixed], apply)
    return [
        x if value in mapped else broadcast_to(x, (size, *x.shape))
        for value, x in zip(graph.outputs, outputs)
    ]


def vectorized_map(
    function: Callable[[Tensors], Tensors], sequences: Tensors, size: int
) -> Tensors:
    """`function` is traced once. If it assigns variables, as a random draw does, the items take
    turns, so that each sees what the last one left."""
    specs = [x.spec._replace(shape=x.shape[1:]) for x in sequences]
    body = trace_body(lambda carry, items: (carry, function(items)), [], specs)
    if not body.cells:
        return _replay(body.graph, sequences, body.fixed, size)

    def turn(carry: Tensors, items: Tensors) -> tuple[Tensors, Tensors]:
        results = body.graph.replay([*carry, *items, *body.fixed])
        return results[: len(carry)], results[len(carry) :]

    carry, outputs = scan_flat(turn, body.carry, sequences, size, reverse=False)
    return body.finish([*carry, *outputs])[1]
