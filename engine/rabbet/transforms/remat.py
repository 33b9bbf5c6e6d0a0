"""`remat`: drop a function's intermediate values, and compute them again for its gradient.

The function itself runs once, as usual, so its assignments and random draws happen once. Only the
primitives that it applied are replayed.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import optree

from rabbet.core.context import context
from rabbet.core.dtypes import INEXACT
from rabbet.core.graph import Graph, Node
from rabbet.core.primitive import Gradients, Movement, Params, Primitive, same_spec
from rabbet.core.simplify import remove_dead_nodes
from rabbet.core.spec import Value
from rabbet.core.tensors import Tensor
from rabbet.core.trace import current_trace
from rabbet.transforms.autodiff import custom_primitive, pull_back_through, spread
from rabbet.transforms.tape import Tape, is_tracked

# Its unique `mark` keeps the compiler from merging the second run with the first.
_fence = Movement(
    "fence", same_spec, [lambda g, y, x, mark: g], view=lambda x, mark: x, is_stacked=True
)


class _Recorder(Tape):
    """Writes down every primitive, and holds on to no tensor that the function itself made."""

    is_replayed = True

    def __init__(self) -> None:
        super().__init__(())
        self._outer = context.tapes
        self.nodes: list[Node] = []
        self.inputs: dict[Tensor, Value] = {}
        self.values: dict[int, Value] = {}
        self.made: dict[int, weakref.ref[Tensor]] = {}

    def _has_made(self, x: Tensor) -> bool:
        return id(x) in self.made and self.made[id(x)]() is x

    def follows(self, x: Tensor) -> bool:
        return self._has_made(x) or any(tape.follows(x) for tape in self._outer)

    def note_exit(self, x: Tensor, is_number: bool) -> None:
        for tape in self._outer:  # They have seen nothing that was made here, only the inputs.
            for source in self.inputs if self._has_made(x) else [x]:
                tape.note_exit(source, is_number)

    def note_return(self, x: Tensor) -> None:
        for tape in self._outer:
            tape.note_return(x)

    def value_of(self, x: Tensor) -> Value:
        if self._has_made(x):
            return self.values[id(x)]
        return self.inputs.setdefault(x, Value(*x.spec))

    def record(
        self,
        primitive: Primitive,
        inputs: Sequence[Tensor],
        params: Params,
        outputs: Sequence[Tensor],
    ) -> None:
        given, made = tuple(map(self.value_of, inputs)), tuple(Value(*y.spec) for y in outputs)
        self.nodes.append(Node(primitive, given, params, made, context.layer))
        for y, value in zip(outputs, made):
            self.made[id(y)], self.values[id(y)] = weakref.ref(y), value

    def gradient_of(self, results: Sequence[Tensor]) -> tuple[list[Tensor], Params]:
        """The inputs and params of a custom gradient that recomputes `results`."""
        inputs, outputs = list(self.inputs), tuple(map(self.value_of, results))
        graph = Graph(tuple(self.inputs.values()), tuple(self.nodes), outputs)
        trace = context.trace if context.is_replayed else None
        wanted = [
            x.dtype in INEXACT and (is_tracked(x) or (trace is not None and trace.varies(x)))
            for x in inputs
        ]
        rule = functools.partial(_recompute, graph, wanted)
        return [*results, *inputs, *inputs], {"counts": (len(results), len(inputs)), "rule": rule}


def _recompute(graph: Graph, wanted: Sequence[bool], *tensors: Tensor) -> Gradients:
    grads, inputs = tensors[: len(graph.outputs)], tensors[len(graph.outputs) :]
    if context.trace is not None:
        inputs = tuple(_fence(x, mark=object()) if x.is_traced else x for x in inputs)
    replay = remove_dead_nodes(graph).replay
    return spread(wanted, pull_back_through(replay, wanted, grads, inputs))


def remat(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not context.tapes and not context.is_replayed:
            return function(*args, **kwargs)
        recorder = _Recorder()
        # An enclosing `remat` has to see every primitive, or it could not replay them.
        outer = tuple(tape for tape in context.tapes if tape.is_replayed)
        with context.using(tapes=(*outer, recorder)):
            result = function(*args, **kwargs)

        trace = current_trace()
        made = (reference() for reference in recorder.made.values())
        alive = {x: None for x in made if x is not None and x.dtype in INEXACT}
        alive = {x: None for x in alive if trace is None or x.is_traced}
        returned = {x: None for x in optree.tree_leaves(result) if isinstance(x, Tensor)}
        # A tensor may also leave by a side door, as an added loss does.
        escaped = [[x] for x in alive if x not in returned]
        for results in ([x for x in returned if x in alive], *escaped):
            inputs, params = recorder.gradient_of(results)
            if trace is not None and trace.is_replayed:
                trace.redefine(custom_primitive, inputs, params, results)
            for tape in context.tapes:
                tape.record(custom_primitive, inputs, params, results)
        return result

    return call
