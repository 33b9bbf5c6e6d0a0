"""One direct call of a layer or an optimizer as a program, with all that it leaves behind."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

from keras.src.backend.common import global_state

from keras_rabbet.src.base.call_arguments import Data, Layout, Unsupported, flatten, take_apart
from keras_rabbet.src.base.settings import guard_config
from rabbet import Tensor
from rabbet.core.context import context
from rabbet.core.graph import Graph
from rabbet.core.locks import Claim, claiming
from rabbet.core.primitive import Alias, Elementwise, Movement
from rabbet.core.spec import Spec
from rabbet.core.state import agrees_with_snapshot, has_snapshot
from rabbet.core.trace import Traced, tracing
from rabbet.guards.hooks import listening
from rabbet.guards.trusted import TrustedReads, Untraceable
from rabbet.ops.variable import note_read, reading_variables
from rabbet.runtime.devices import Executor, open_device
from rabbet.runtime.executors import make_runner
from rabbet.runtime.taped import TapedFunction
from rabbet_kernels.common.device import Use
from rabbet_kernels.common.program import Storage
from rabbet_kernels.ir.dtypes import NAMES, Array

Eager = Callable[[Any, Any, Any], Any]  # Takes the layer or optimizer, `args` and `kwargs`.

_CALL_CONTEXT = "current_call_ctx"
_TRUSTED = ("keras", "keras_hub", "keras_rabbet", "rabbet", "contextlib")
_DRAWS_IN_PYTHON = "keras_hub.src.layers.preprocessing"
_WORTH_FUSING = 1 << 20  # Elements, whose trip through memory takes longer than a layer's Python.


@functools.cache
def is_built_in(module: str | None) -> bool:
    """Whether the layers of a module do nothing in a call that a trace would miss."""
    module = module or ""
    return module.partition(".")[0] in _TRUSTED and not module.startswith(_DRAWS_IN_PYTHON)


def call_context() -> Any:
    """That of the outermost layer. An optimizer is seldom inside one."""
    return global_state.get_global_attribute(_CALL_CONTEXT) or SimpleNamespace(entry_layer=None)


def passed_down() -> dict[str, Any]:
    """What each layer of this call inherits, such as `training`. Any of them may change it."""
    values = dict(vars(call_context()))
    del values["entry_layer"]
    return values


def _call_apart(eager: Eager, owner: Any, args: Any, kwargs: Any, inherited: Any) -> Any:
    """The result, and what is passed down after it. The real call context stays as it is."""
    real = global_state.get_global_attribute(_CALL_CONTEXT)
    try:
        global_state.set_global_attribute(_CALL_CONTEXT, own := copy.copy(call_context()))
        vars(own).update(inherited)
        return eager(owner, args, kwargs), passed_down()
    finally:
        global_state.set_global_attribute(_CALL_CONTEXT, real)


def _added_losses(reads: TrustedReads) -> list[tuple[Any, list[Tensor]]]:
    for _, scratch in reads.scratches():
        if Tensor in map(type, flatten([x for k, x in scratch.items() if k != "_losses"])[0]):
            raise Untraceable("A cell keeps its dropout mask for its next call.")
    return [(layer, kept["_losses"]) for layer, kept in reads.scratches() if kept.get("_losses")]


def _spec_of(x: Data) -> Spec:
    return x.spec if isinstance(x, Tensor) else Spec(x.shape, NAMES[x.dtype])


def _identities(nest: Any) -> Any:
    leaves, structure = flatten(nest)
    return structure, [*map(id, leaves)]


def _check_worth_compiling(graph: Graph, is_one_layer: bool) -> None:
    work = [node for node in graph.nodes if not isinstance(node.primitive, Movement | Alias)]
    if not work:
        raise Untraceable("A program would only copy what is otherwise a view.")
    is_large = any(math.prod(y.shape) >= _WORTH_FUSING for y in graph.outputs)
    if is_one_layer and is_large and all(isinstance(x.primitive, Elementwise) for x in work):
        raise Untraceable("Eagerly, it shares one loop with the layers around it.")


class _PlainRun:
    """With no tape, a program binds the variables, and may keep packed copies of them."""

    def __init__(self, traced: Traced, executor: Executor, is_one_layer: bool) -> None:
        self._cells = traced.cells
        self._claim = Claim.on(traced.cells, traced.cells[: traced.written])
        # One layer among hundreds needs an eager op's recycled results, or it faults in each page.
        self._run = make_runner(traced, executor, Use.OP if is_one_layer else Use.STEP)
        packed = (cell.spec for cell in traced.cells if cell.derived)
        self.packed_bytes = sum(spec.nbytes for spec in packed)

    def __call__(self, data: Sequence[Data]) -> Iterable[Tensor]:
        arrays = [x.storage if isinstance(x, Tensor) else x for x in data]
        is_inside = has_snapshot()
        run = claiming(self._claim, self._run_inside) if is_inside else self._run
        outputs = run(arrays)
        return map(Tensor.holding, outputs)

    def _run_inside(self, arrays: Sequence[Storage]) -> Sequence[Storage]:
        if not agrees_with_snapshot(self._cells):
            raise Unsupported("The call around it began before another thread changed the weights.")
        return self._run(arrays)


class _TapedRun:
    packed_bytes = 0

    def __init__(self, traced: Traced, executor: Executor, variables: Iterable[Any]) -> None:
        self._function = TapedFunction(traced, open_device(executor))
        self._variables = [*variables]

    def __call__(self, data: Sequence[Data]) -> Iterable[Tensor]:
        arguments = [x if isinstance(x, Tensor) else _taken_in(x) for x in data]
        if (outputs := self._function(arguments)) is None:
            raise Unsupported("It has no program for these gradients.")
        for variable in self._variables:
            note_read(variable)
        return outputs


def _taken_in(array: Array) -> Tensor:
    """A copy, since the gradient reads it later. It keeps its dtype, as in the trace."""
    x = Tensor.holding(array.copy())
    for tape in context.tapes:
        tape.note_return(x)
    return x


class CallProgram:
    """Making one raises `Untraceable` or `Unsupported`, or whatever the traced call raises."""

    def __init__(
        self, eager: Eager, owner: Any, layout: Layout, data: Sequence[Data], executor: Executor
    ) -> None:
        reads, is_taped = TrustedReads(is_built_in), bool(context.tapes)
        with listening(reads), reading_variables() as read, tracing(is_taped) as trace:
            reads.reach(owner, "the owner")
            guard_config()
            inputs = [trace.placeholder(_spec_of(x)) for x in data]
            arguments = layout.fill(inputs)
            before = _identities(arguments)
            outcome = _call_apart(eager, owner, *arguments)
            if not vars(owner).get("_convert_input_args") and _identities(arguments) != before:
                raise Untraceable("It edits the caller's own dict.")
            losses = _added_losses(reads)
        # A tensor that is handed back stays itself. An array has to become one.
        known = [y if type(x) is Tensor else x for x, y in zip(data, inputs)]
        self._layout, listed = take_apart((*outcome, [added for _, added in losses]), known)
        outputs = [y for y in listed[len(known) :] if isinstance(y, Tensor)]
        if len(known) + len(outputs) < len(listed):
            raise Untraceable("It returns an array.")
        traced = (trace.whole if is_taped else trace.finish)(inputs, outputs)
        if trace.captured:
            raise Untraceable("It holds a tensor that needs a gradient.")
        if reads.was_disturbed:
            raise Untraceable("Another thread has changed it meanwhile.")
        is_one_layer = vars(owner).get("_layers") == []
        _check_worth_compiling(traced.graph, is_one_layer)
        self.guards, self._loss_owners = reads.guards(), [layer for layer, _ in losses]
        self._run = (
            _TapedRun(traced, executor, read.values())
            if is_taped
            else _PlainRun(traced, executor, is_one_layer)
        )
        self.packed_bytes = self._run.packed_bytes

    def __call__(self, data: Sequence[Data]) -> Any:
        """If it raises, it has changed nothing."""
        result, inherited, losses = self._layout.fill([*data, *self._run(data)])
        vars(call_context()).update(inherited)
        for layer, added in zip(self._loss_owners, losses):
            layer._losses.extend(added)
        return result
