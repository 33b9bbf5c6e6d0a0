"""The gradient of `scan`: the loop again, stacking what its gradient needs, then one in reverse."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from rabbet.control.staging import Tensors, Turn
from rabbet.dtypes import INEXACT
from rabbet.graph import Graph, Value
from rabbet.ops.creation import zeros_like
from rabbet.ops.products import einsum, matmul_primitive
from rabbet.ops.shapes import transpose_primitive
from rabbet.primitive import identity
from rabbet.tape import recording
from rabbet.tensors import Tensor
from rabbet.trace import tracing

T = TypeVar("T")
ScanFunction = Callable[[Turn, Tensors, Tensors, int, bool], tuple[Tensors, Tensors]]


class Scan(NamedTuple):
    """The params of a scan node. Its inputs are the carry, the sequences and the fixed tensors."""

    graphs: tuple[Graph]
    carried: int
    scanned: int
    length: int
    reverse: bool

    @property
    def graph(self) -> Graph:
        return self.graphs[0]

    def split(self, inputs: Sequence[T]) -> list[list[T]]:
        return _cut(inputs, self.carried, self.scanned)


def _cut(items: Sequence[T], *counts: int) -> list[list[T]]:
    """Runs of those lengths, then the rest."""
    bounds = [0, *itertools.accumulate(counts), len(items)]
    return [list(items[start:end]) for start, end in itertools.pairwise(bounds)]


def _floats(tensors: Tensors) -> list[Tensor]:
    return [x for x in tensors if x.dtype in INEXACT]


def _factors(graph: Graph) -> dict[Value, tuple[Value, Value]]:
    """The values of `graph` that are `a.T @ b` for two matrices, each with its (a, b)."""
    transposed = {
        n.outputs[0]: n.inputs[0] for n in graph.nodes if n.primitive is transpose_primitive
    }
    return {
        node.outputs[0]: (transposed[node.inputs[0]], node.inputs[1])
        for node in graph.nodes
        if node.primitive is matmul_primitive
        and node.inputs[0] in transposed
        and len(node.outputs[0].shape) == 2
    }


class _Linearization:
    """Tracing `forward_turn` also traces `backward`, the gradient of one turn. Whatever that
    reads from the turn is a residual: a fixed tensor, or else stacked as one more output."""

    backward: Graph
    residuals: list[Tensor | None]  # None marks a stacked one.
    stacked: Tensors

    def __init__(self, loop: Scan, inputs: Tensors, wanted: Sequence[bool], scan: ScanFunction):
        self.loop, self.scan = loop, scan
        self.carry, self.sequences, self.fixed = loop.split(inputs)
        self.wanted_carry, self.wanted_sequences, self.wanted_fixed = loop.split(wanted)

    def forward(self) -> list[Tensor]:
        loop = self.loop
        carry, ys = self.scan(
            self.forward_turn, self.carry, self.sequences, loop.length, loop.reverse
        )
        outputs, self.stacked = _cut(ys, len(loop.graph.outputs) - loop.carried)
        return [*carry, *outputs]

    def forward_turn(self, carry: Tensors, items: Tensors) -> tuple[Tensors, Tensors]:
        aliases = {identity(x): x for x in self.fixed}
        sources = [
            *_floats(carry),  # Any of them may pass a gradient from one turn to the next.
            *itertools.compress(items, self.wanted_sequences),
            *itertools.compress(aliases, self.wanted_fixed),
        ]
        with recording(sources) as tape:
            results = self.loop.graph.replay([*carry, *items, *aliases])
        with tracing() as trace:
            upstream = [trace.placeholder(x.spec) for x in _floats(results)]
            grads = tape.gradients(zip(_floats(results), upstream), sources)
        residuals = trace.capture(grads)
        self.backward = trace.graph([*upstream, *residuals], grads)
        self.residuals = [aliases.get(x) for x in residuals]
        stacked = [x for x in residuals if x not in aliases]
        return results[: len(carry)], [*results[len(carry) :], *stacked]

    def pullback(self, grads: Tensors) -> Tensors:
        carry_grads, output_grads = map(_floats, _cut(grads, self.loop.carried))
        weights = list(itertools.compress(self.fixed, self.wanted_fixed))
        per_turn, weight_grads = _cut(
            self.backward.outputs, len(self.backward.outputs) - len(weights)
        )

        # A weight's gradient is usually a sum of small products, one a turn. Stacking their
        # factors makes it one large product after the loop. The others add up in the carry.
        factors = _factors(self.backward)
        summed = [(w, g) for w, g in zip(weights, weight_grads) if g not in factors]
        deferred = [x for g in weight_grads for x in factors.get(g, ())]
        outputs = (*(g for _, g in summed), *per_turn, *deferred)
        graph = Graph(self.backward.inputs, self.backward.nodes, outputs)

        def turn(state: Tensors, items: Tensors) -> tuple[Tensors, Tensors]:
            totals, flowing = _cut(state, len(summed))
            upstream, stacked = _cut(items, len(output_grads))
            residuals = [stacked.pop(0) if x is None else x for x in self.residuals]
            results = graph.replay([*flowing, *upstream, *residuals])
            terms, flowing, rest = _cut(results, len(totals), len(flowing))
            return [*(total + term for total, term in zip(totals, terms)), *flowing], rest

        start = [*(zeros_like(w) for w, _ in summed), *carry_grads]
        items = [*output_grads, *self.stacked]
        state, ys = self.scan(turn, start, items, self.loop.length, not self.loop.reverse)
        totals, flowing = _cut(state, len(summed))
        sequence_grads, pairs = _cut(ys, sum(self.wanted_sequences))
        is_wanted = [w for w, x in zip(self.wanted_carry, self.carry) if x.dtype in INEXACT]
        return [
            *itertools.compress(flowing, is_wanted),
            *sequence_grads,
            *(
                einsum("tbi,tbo->io", pairs.pop(0), pairs.pop(0)) if g in factors else totals.pop(0)
                for g in weight_grads
            ),
        ]


def linearize(
    loop: Scan, inputs: Tensors, wanted: Sequence[bool], scan: ScanFunction
) -> tuple[Tensors, Callable[[Tensors], Tensors]]:
    """The loop's results, and a function from their gradients to those of the wanted inputs."""
    linearization = _Linearization(loop, inputs, wanted, scan)
    return linearization.forward(), linearization.pullback
