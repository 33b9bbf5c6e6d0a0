"""Finds the gradient of a matched attention among the nodes that a tape has made.

It needs no pattern. The gradient rules are applied once more, and the nodes that they give are
merged with their duplicates in the graph. So a gradient that differs in any way is not found.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rabbet.compiler.passes.attention.axes import Labelled, size_of
from rabbet.compiler.passes.attention.matching import Link, Match, Softmax
from rabbet.core.graph import Graph, Node, Value
from rabbet.core.simplify import merge_duplicates
from rabbet.core.tensors import Tensor
from rabbet.core.trace import Trace, tracing
from rabbet.nn.activations import softmax
from rabbet.transforms.autodiff import pull_back_through

SCORES = 3  # The position of their gradient among the kernel's results.


class Backward(NamedTuple):
    """A pass back through an attention, whose last product may be missing from the graph."""

    match: Match
    last: Link  # That product, and the position of the weights.
    upstream: Value


class Gradient(NamedTuple):
    """A value that equals one of the kernel's results, divided by `scale`."""

    labelled: Labelled
    result: int
    scale: float


def _pull_back(trace: Trace, link: Link | Softmax, grad: Tensor) -> Tensor:
    if isinstance(link, Softmax):
        scores = trace.tensor_for(link.scores)
        return pull_back_through(lambda x: [softmax(x[0], link.axes)], [True], [grad], [scores])[0]
    node, position = link
    inputs, outputs = ([trace.tensor_for(x) for x in part] for part in (node.inputs, node.outputs))
    wanted = [i == position for i in range(len(inputs))]
    found = node.primitive.pull_back(wanted, [grad], outputs, inputs, node.params)[position]
    assert found is not None
    return found


def _gradients(trace: Trace, backward: Backward) -> Iterator[Gradient]:
    def along(links: Sequence[Link | Softmax], grad: Tensor) -> list[Tensor]:
        grads = [grad]
        for link in links:
            grads.append(_pull_back(trace, link, grads[-1]))
        return grads[1:]

    def of_input(product: Node, position: int, grad: Tensor, result: int) -> Iterator[Gradient]:
        links, stages, scales = match.operands[result]
        for stage, scale, y in zip(stages, scales, along([Link(product, position), *links], grad)):
            if size_of(stage.digits) == size_of(stages[-1].digits):  # Shared heads are summed.
                yield Gradient(stage._replace(value=trace.value_of(y)), result, scale)

    match, last, upstream = backward.match, backward.last, trace.tensor_for(backward.upstream)
    grads = along([last, *match.links], upstream)
    yield from of_input(match.first_product, match.query_position, grads[-1], 0)
    yield from of_input(match.first_product, 1 - match.query_position, grads[-1], 1)
    yield from of_input(last.node, 1 - last.position, upstream, 2)
    distance, biased = match.biased
    yield Gradient(biased._replace(value=trace.value_of(grads[distance])), SCORES, 1)


def find_gradients(graph: Graph, passes: Sequence[Backward]) -> list[list[Gradient]]:
    """For each pass, the values of `graph` that it computes."""
    if not passes:
        return []
    with tracing(is_replayed=False) as trace:
        made = [list(_gradients(trace, backward)) for backward in passes]
    outputs = tuple(gradient.labelled.value for own in made for gradient in own)
    merged = merge_duplicates(Graph(graph.inputs, (*graph.nodes, *trace.nodes), outputs))
    known = dict(zip(outputs, merged.outputs))
    places = {y: i for i, node in enumerate(graph.nodes) for y in node.outputs}

    def found(backward: Backward, gradient: Gradient) -> Iterator[Gradient]:
        value = known[gradient.labelled.value]
        # A product that only looks like the values' gradient may come before the values.
        if places.get(value, -1) > max(places.get(x, -1) for x in backward.last.node.inputs):
            yield gradient._replace(labelled=gradient.labelled._replace(value=value))

    return [[y for x in own for y in found(b, x)] for b, own in zip(passes, made)]
