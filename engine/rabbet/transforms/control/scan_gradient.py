"""The gradient of `scan`: the loop again, stacking what its gradient needs, then one in reverse."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from rabbet.core.dtypes import INEXACT
from rabbet.core.graph import Graph, Node
from rabbet.core.primitive import identity
from rabbet.core.spec import Value
from rabbet.core.tensors import Tensor
from rabbet.core.trace import Trace, tracing
from rabbet.ops.creation import zeros_like
from rabbet.ops.movement import transpose_primitive
from rabbet.ops.products import einsum, matmul_primitive
from rabbet.ops.shapes import moveaxis
from rabbet.transforms.control.parts import Parts, take_apart
from rabbet.transforms.control.staging import Iterate, Tensors
from rabbet.transforms.tape import recording

T = TypeVar("T")
ScanFunction = Callable[[Iterate, Tensors, Tensors, int, bool], tuple[Tensors, Tensors]]

# Rows are stacked while they take no more memory than their table would that many times.
_MOST_TABLES = 4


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


def _factors(nodes: Sequence[Node]) -> dict[Value, tuple[Value, Value]]:
    """The values that are `a.T @ b` for two matrices, each with its (a, b)."""
    transposed = {n.outputs[0]: n.inputs[0] for n in nodes if n.primitive is transpose_primitive}
    return {
        node.outputs[0]: (transposed[node.inputs[0]], node.inputs[1])
        for node in nodes
        if node.primitive is matmul_primitive
        and node.inputs[0] in transposed
        and len(node.outputs[0].shape) == 2
    }


class _WeightGradient(NamedTuple):
    """One iteration's gradient of a fixed tensor.

    It is usually a small product or a few rows. Those are stacked, to make one large product or one
    scatter after the loop. The rest is `summed` in the carry.
    """

    summed: Parts
    rows: Parts
    factors: Sequence[Value]

    def deferred(self, stacks: Iterator[Tensor]) -> Parts:
        """What is left to add after the loop, from the next ones of `stacks`."""
        stacked = self.rows.refilled(stacks).rows
        rows = [r._replace(values=moveaxis(r.values, 0, r.axis)) for r in stacked]
        product = einsum("tbi,tbo->io", next(stacks), next(stacks)) if self.factors else None
        return Parts(product, rows)


def _plan_gradients(trace: Trace, grads: Tensors, iterations: int) -> list[_WeightGradient]:
    factors, plans = _factors(trace.nodes), []
    for grad, (whole, rows) in zip(grads, take_apart(grads)):
        pair = () if whole is None else factors.get(trace.value_of(whole), ())
        fits = iterations * sum(r.values.size for r in rows) <= _MOST_TABLES * grad.size
        summed = Parts(None if pair else whole, () if fits else rows)
        plans.append(_WeightGradient(summed, Parts(None, rows if fits else ()), pair))
    return plans


class _Linearization:
    """Tracing `iterate_forward` also traces `backward`, the gradient of one iteration. What that
    reads from the iteration is a residual: a fixed tensor, or else stacked as one more output."""

    backward: Graph
    plans: list[_WeightGradient]
    residuals: list[Tensor | None]  # None marks a stacked one.
    stacked: Tensors

    def __init__(self, loop: Scan, inputs: Tensors, wanted: Sequence[bool], scan: ScanFunction):
        self.loop, self.scan = loop, scan
        self.carry, self.sequences, self.fixed = loop.split(inputs)
        self.wanted_carry, self.wanted_sequences, self.wanted_fixed = loop.split(wanted)

    def forward(self) -> list[Tensor]:
        loop = self.loop
        carry, ys = self.scan(
            self.iterate_forward, self.carry, self.sequences, loop.length, loop.reverse
        )
        outputs, self.stacked = _cut(ys, len(loop.graph.outputs) - loop.carried)
        return [*carry, *outputs]

    def iterate_forward(self, carry: Tensors, items: Tensors) -> tuple[Tensors, Tensors]:
        aliases = {identity(x): x for x in self.fixed}
        sources = [
            *_floats(carry),  # Any of them may pass a gradient from one iteration to the next.
            *itertools.compress(items, self.wanted_sequences),
            *itertools.compress(aliases, self.wanted_fixed),
        ]
        with recording(sources) as tape:
            results = self.loop.graph.replay([*carry, *items, *aliases])
        with tracing() as trace:
            upstream = [trace.placeholder(x.spec) for x in _floats(results)]
            grads = tape.gradients(zip(_floats(results), upstream), sources)
            per_iteration, weight_grads = _cut(grads, len(grads) - sum(self.wanted_fixed))
            self.plans = _plan_gradients(trace, weight_grads, self.loop.length)
        outputs = [trace.value_of(x) for plan in self.plans for x in plan.summed.tensors]
        outputs += map(trace.value_of, per_iteration)
        for plan in self.plans:
            outputs += [*map(trace.value_of, plan.rows.tensors), *plan.factors]
        residuals = trace.capture(grads)
        graph = trace.graph([*upstream, *residuals], [])
        self.backward = Graph(graph.inputs, graph.nodes, tuple(outputs))
        self.residuals = [aliases.get(x) for x in residuals]
        stacked = [x for x in residuals if x not in aliases]
        return results[: len(carry)], [*results[len(carry) :], *stacked]

    def pullback(self, grads: Tensors) -> Tensors:
        carry_grads, output_grads = map(_floats, _cut(grads, self.loop.carried))
        weights = list(itertools.compress(self.fixed, self.wanted_fixed))
        summed = {i: plan.summed for i, plan in enumerate(self.plans) if plan.summed.tensors}

        def iterate(state: Tensors, items: Tensors) -> tuple[Tensors, Tensors]:
            totals, flowing = _cut(state, len(summed))
            upstream, stacked = _cut(items, len(output_grads))
            residuals = [stacked.pop(0) if x is None else x for x in self.residuals]
            results = iter(self.backward.replay([*flowing, *upstream, *residuals]))
            totals = [p.refilled(results).added_to(x) for p, x in zip(summed.values(), totals)]
            flowing, rest = _cut(list(results), len(flowing))
            return [*totals, *flowing], rest

        start = [*(zeros_like(weights[i]) for i in summed), *carry_grads]
        items = [*output_grads, *self.stacked]
        state, ys = self.scan(iterate, start, items, self.loop.length, not self.loop.reverse)
        totals, flowing = _cut(state, len(summed))
        sequence_grads, deferred = _cut(ys, sum(self.wanted_sequences))
        is_wanted = [w for w, x in zip(self.wanted_carry, self.carry) if x.dtype in INEXACT]
        stacks = iter(deferred)
        weight_grads = []
        for i, plan in enumerate(self.plans):
            rest = plan.deferred(stacks)
            weight_grads.append(
                rest.added_to(totals.pop(0)) if i in summed else rest.total(weights[i])
            )
        return [*itertools.compress(flowing, is_wanted), *sequence_grads, *weight_grads]


def linearize(
    loop: Scan, inputs: Tensors, wanted: Sequence[bool], scan: ScanFunction
) -> tuple[Tensors, Callable[[Tensors], Tensors]]:
    """The loop's results, and a function from their gradients to those of the wanted inputs."""
    linearization = _Linearization(loop, inputs, wanted, scan)
    return linearization.forward(), linearization.pullback
