"""A traced function under an eager tape: one program for its results, and one for its gradient."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from rabbet.compiler.halves import cut_in_halves
from rabbet.compiler.pipeline import compile_rewritten, rewrite_graph
from rabbet.core.context import context
from rabbet.core.graph import Graph
from rabbet.core.primitive import Gradients, Internal, same_spec
from rabbet.core.simplify import simplify
from rabbet.core.spec import Spec
from rabbet.core.state import transaction
from rabbet.core.tensors import Tensor
from rabbet.core.trace import Traced, tracing
from rabbet.runtime.collector import collecting_seldom
from rabbet.runtime.proving import proven
from rabbet.transforms.autodiff import pull_back_through, spread
from rabbet.transforms.control.scan import apply_keeping_residuals
from rabbet.transforms.tape import is_tracked, recording
from rabbet_kernels.common.device import Device, Use
from rabbet_kernels.common.program import NO_VARIABLES, Storage
from rabbet_kernels.ir.plan import Plan

_MAX_PATTERNS = 8


class _Pattern(NamedTuple):
    """Where gradients flow. A zero in place of a missing one could turn an infinity into NaN."""

    wanted: tuple[bool, ...]  # For each input.
    unreached: frozenset[int]  # The positions of the outputs that get none.


class _Halves:
    """The two programs for one pattern."""

    def __init__(self, graph: Graph, pattern: _Pattern, device: Device) -> None:
        with context.outside_traces(), tracing(is_replayed=False) as trace:
            inputs = [trace.placeholder(Spec(x.shape, x.dtype)) for x in graph.inputs]
            with recording(itertools.compress(inputs, pattern.wanted)) as tape:
                outputs = graph.replay(inputs, apply_keeping_residuals)
            self.followed = [i for i, y in enumerate(outputs) if tape.follows(y)]
            self.seeded = [i for i in self.followed if i not in pattern.unreached]
            seeds = [trace.placeholder(outputs[i].spec) for i in self.seeded]
            found = tape.backward(zip([outputs[i] for i in self.seeded], seeds))
            self._has_gradient = [x in found for x in inputs]
            gradients = [found.total(x) for x in inputs if x in found]
        whole = simplify(trace.graph([*inputs, *seeds], [*outputs, *gradients]))

        def plan_both() -> list[Plan]:
            # Some rewrites, such as attention's, have to see both passes at once.
            halves = cut_in_halves(rewrite_graph(whole, 0, device), len(inputs), len(outputs))
            places = {x: i for i, x in enumerate((*halves[0].inputs, *halves[0].outputs))}
            self._residuals = [places[x] for x in halves[1].inputs if x in places]
            return [compile_rewritten(half, device) for half in halves]

        self._forward, self._backward = (
            device.load(plan, Use.PART) for plan in proven(plan_both, device)
        )
        self._device, self._results = device, len(outputs)

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Storage], list[Storage]]:
        """The outputs and the residuals."""
        given = [x.storage_on(self._device) for x in inputs]
        made = self._forward.run(NO_VARIABLES, given)
        known = [*given, *made]
        return made[: self._results], [known[i] for i in self._residuals]

    def backward(self, residuals: Sequence[Storage], seeds: Sequence[Tensor]) -> Gradients:
        given = [*residuals, *(x.storage_on(self._device) for x in seeds)]
        found = self._backward.run(NO_VARIABLES, given)
        return spread(self._has_gradient, [*map(Tensor.holding, found)])


class TapedFunction:
    """Its variables are read as tensors, so a later assignment does not change the gradient.

    `traced` comes from a replayed trace, and still has its aliases.
    """

    def __init__(self, traced: Traced, device: Device) -> None:
        self._traced, self._device = traced, device
        self._halves: dict[_Pattern, _Halves | None] = {}
        self._unreached = frozenset(range(traced.written))  # A guess, and then as it was last time.

    def __call__(self, arguments: Sequence[Tensor]) -> list[Tensor] | None:
        """The results, or None if there is no program. If it raises, it has changed nothing."""
        _, cells, written = self._traced
        inputs = [*(cell.read() for cell in cells), *arguments]
        pattern = _Pattern(tuple(map(is_tracked, inputs)), self._unreached)
        if (halves := self._compiled(pattern)) is None:
            return None
        made, residuals = halves.forward(inputs)
        outputs = [*map(Tensor.holding, made)]
        params = {"function": self, "halves": halves, "residuals": residuals}
        for tape in context.tapes:
            tape.record(_taped_call, inputs, params, [outputs[i] for i in halves.followed])
        with transaction():
            for cell, value in zip(cells[:written], outputs):
                cell.write(value)
        return outputs[written:]

    def _compiled(self, pattern: _Pattern) -> _Halves | None:
        if pattern not in self._halves and len(self._halves) < _MAX_PATTERNS:
            self._halves[pattern] = None  # For other threads meanwhile, and for good if it fails.
            with collecting_seldom():
                self._halves[pattern] = _Halves(self._traced.graph, pattern, self._device)
        return self._halves.get(pattern)

    def pull_back(
        self,
        wanted: Sequence[bool],
        grads: Gradients,
        inputs: Sequence[Tensor],
        ran: _Halves,
        residuals: Sequence[Storage],
    ) -> Gradients:
        seeds = {i: grad for i, grad in zip(ran.followed, grads) if grad is not None}
        if not context.tapes:
            if [*seeds] == ran.seeded:
                return ran.backward(residuals, [*seeds.values()])
            pattern = _Pattern(tuple(wanted), frozenset(ran.followed).difference(seeds))
            if halves := self._compiled(pattern):
                self._unreached = pattern.unreached
                return halves.backward(halves.forward(inputs)[1], [*seeds.values()])

        def replay(given: Sequence[Tensor]) -> list[Tensor]:
            outputs = self._traced.graph.replay(given)
            return [outputs[i] for i in seeds]

        return spread(wanted, pull_back_through(replay, wanted, [*seeds.values()], inputs))


def _pullback(
    wanted: Sequence[bool],
    grads: Gradients,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    *,
    function: TapedFunction,
    halves: _Halves,
    residuals: Sequence[Storage],
) -> Gradients:
    return function.pull_back(wanted, grads, inputs, halves, residuals)


# Only a tape ever sees it.
_taped_call = Internal("taped_call", same_spec, pullback=_pullback, takes_missing=True)
