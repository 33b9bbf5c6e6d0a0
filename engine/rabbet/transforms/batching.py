"""Maps a function over the first axis of its inputs, by giving each of its ops one more axis.

An op with no `batching` rule is decomposed, or else runs in a loop, so a new primitive needs none.
"""

import functools
import itertools
from collections.abc import Callable

from rabbet.core.graph import Graph, Node
from rabbet.core.primitive import Alias, Batch, Elementwise, Gradients
from rabbet.core.spec import Value
from rabbet.core.tensors import Tensor
from rabbet.ops.movement import aligned, all_mapped
from rabbet.ops.shapes import broadcast_to
from rabbet.transforms.autodiff import custom_primitive, spread
from rabbet.transforms.control.scan import scan_flat
from rabbet.transforms.control.staging import Tensors, trace_body


def _apply_mapped(node: Node, batch: Batch) -> Tensors:
    """The node's outputs, all mapped."""
    primitive = batch.primitive
    if primitive.batching and (outputs := primitive.batching(batch)) is not None:
        return outputs
    if isinstance(primitive, Elementwise):
        return batch.bind(aligned(batch, len(node.outputs[0].shape)))
    if primitive is custom_primitive:
        rule = functools.partial(_mapped_rule, batch.params["rule"], batch.size)
        return batch.bind(all_mapped(batch), rule=rule)
    if primitive.is_stacked or isinstance(primitive, Alias):
        return batch.bind(all_mapped(batch))

    def on_items(items: Tensors) -> Tensors:
        own = spread(batch.mapped, items)
        inputs = [x if item is None else item for x, item in zip(batch.inputs, own)]
        if primitive.decompose:
            return primitive.decomposed(inputs, batch.params)
        return batch.bind(inputs)

    sequences = list(itertools.compress(batch.inputs, batch.mapped))
    if primitive.decompose:
        return vectorized_map(on_items, sequences, batch.size)
    return scan_flat(lambda c, items: (c, on_items(items)), [], sequences, batch.size, False)[1]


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
        which = [value in mapped for value in node.inputs]
        return _apply_mapped(node, Batch(node.primitive, inputs, node.params, which, size))

    outputs = graph.replay([*items, *fixed], apply)
    return [
        x if value in mapped else broadcast_to(x, (size, *x.shape))
        for value, x in zip(graph.outputs, outputs)
    ]


def vectorized_map(
    function: Callable[[Tensors], Tensors], sequences: Tensors, size: int
) -> Tensors:
    """`function` is traced once. If it assigns variables, as a random draw does, the items go
    one by one, so that each sees what the last one left."""
    specs = [x.spec._replace(shape=x.shape[1:]) for x in sequences]
    body = trace_body(lambda carry, items: (carry, function(items)), [], specs)
    if not body.cells:
        return _replay(body.graph, sequences, body.fixed, size)

    def iterate(carry: Tensors, items: Tensors) -> tuple[Tensors, Tensors]:
        results = body.graph.replay([*carry, *items, *body.fixed])
        return results[: len(carry)], results[len(carry) :]

    carry, outputs = scan_flat(iterate, body.carry, sequences, size, reverse=False)
    return body.finish([*carry, *outputs])[1]
