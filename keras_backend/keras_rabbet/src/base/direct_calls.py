"""Decides which calls of a layer or an optimizer, outside any step, are compiled."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.variables import get_autocast_scope

from keras_rabbet.src.base.call_arguments import (
    Data,
    Layout,
    Unsupported,
    flatten,
    signature_of,
    take_apart,
)
from keras_rabbet.src.base.call_programs import (
    CallProgram,
    Eager,
    call_context,
    is_built_in,
    passed_down,
)
from keras_rabbet.src.base.layer_context import layer_context
from rabbet import Tensor
from rabbet.compiler.preparation import MAX_COPIED_BYTES
from rabbet.core.context import context
from rabbet.guards.cache import MAX_TRACES, TraceCache
from rabbet.guards.trusted import Untraceable
from rabbet.runtime import devices
from rabbet.runtime.collector import collecting_seldom
from rabbet_kernels.common.forks import fork_safe_lock

_ATTRIBUTE = "_direct_calls"
_COST = 8  # Of making a program, in the eager calls that it has to save.
_CREDIT = 4 * _COST  # With each such debt, a signature must be used twice as often to be compiled.
_RETRY_AFTER = 200  # Uses of a signature that was refused. By then a hook may be gone.
_ROUND, _LOOKUPS_PER_ROUND = 32, 4  # For a part of a model that keeps running eagerly.
# Each program may pack a copy of its weights, so the blocks of a huge model would double it.
_MAX_PACKED_BYTES = MAX_COPIED_BYTES
_adding = fork_safe_lock()
_logger = logging.getLogger("rabbet")


def all_eagerly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, and let no layer compile meanwhile."""
    outer = layer_context.is_eager
    try:
        layer_context.is_eager = True
        return function(*args, **kwargs)
    finally:
        layer_context.is_eager = outer


def forget(layer: Any) -> None:
    """Free the programs of a layer and its parts, with the variables that they hold."""
    for part in layer._flatten_layers():
        vars(part).pop(_ATTRIBUTE, None)


def _may_compile() -> bool:
    """Not while something has to see each op, as a second derivative does, or each layer."""
    if context.frame is not None or layer_context.is_eager:
        return False
    if (tapes := context.tapes) and (len(tapes) > 1 or tapes[0].is_replayed):
        return False
    return not (context.on_numpy or context.handles_gradient or layer_context.observer)


def call_layer(eager: Eager, layer: Any, args: Any, kwargs: Any) -> Any:
    if vars(layer).get("_run_eagerly"):
        return all_eagerly(eager, layer, args, kwargs)
    if not is_built_in(getattr(type(layer).call, "__module__", None)):  # No need for a trace.
        return eager(layer, args, kwargs)
    return call(eager, layer, args, kwargs)


def call(eager: Eager, owner: Any, args: Any, kwargs: Any) -> Any:
    """What `eager(owner, args, kwargs)` gives and does."""
    if not _may_compile():
        return eager(owner, args, kwargs)
    state = vars(owner)
    calls = state.get(_ATTRIBUTE)
    if calls is not None and calls.skips_lookup():
        return calls.call_eagerly(eager, owner, args, kwargs)
    if (request := _request(owner, args, kwargs)) is None:
        return eager(owner, args, kwargs)
    if calls is None or calls.owner_id != id(owner):  # A copy of it may have copied this.
        calls = state[_ATTRIBUTE] = _Calls(id(owner))
    return calls.call(eager, owner, args, kwargs, request)


class _Request(NamedTuple):
    signature: Hashable
    layout: Layout
    data: list[Data]
    executor: devices.Executor


def _request(owner: Any, args: Any, kwargs: Any) -> _Request | None:
    if in_stateless_scope() or os.environ.get("RABBET_COMPILE_CALLS") == "0":
        return None
    executor = devices.choose()
    if not (executor.gpu or (executor.name == "c" and devices.prebuilt_cpu())):
        return None  # Without the prebuilt kernels, a program would have to wait for `cc`.
    if executor.gpu and context.runs_ahead:
        return None  # It might get the late error of a step of `fit`, and take that for its own.
    try:
        layout, data = take_apart((args, kwargs, passed_down()))
        signature = signature_of(owner, layout, data)
    except Unsupported:
        return None
    scope = get_autocast_scope()
    signature = signature, executor, scope and scope.dtype, bool(context.tapes)
    return _Request(signature, layout, data, executor) if data else None


def _holds_more_than_tensors(result: Any) -> bool:
    return any(type(y) is not Tensor and y is not None for y in flatten(result)[0])


class _Calls:
    """The programs of a layer or an optimizer, and how often it has done without one."""

    def __init__(self, owner_id: int | None = None) -> None:
        self.owner_id = owner_id
        self.packed_bytes = 0
        self._programs = TraceCache[CallProgram]("A layer")
        self._uses: dict[int, int] = {}  # By a signature's hash.
        self._debt = 0
        self._eager_in_a_row = 0
        self._was_refused = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Calls, ()

    def skips_lookup(self) -> bool:
        """Looking for a program in vain, at each of a model's layers, would slow it by a tenth."""
        rounds, position = divmod(self._eager_in_a_row, _ROUND)
        return rounds > 0 and position >= _LOOKUPS_PER_ROUND and layer_context.layer is not None

    def call_eagerly(self, eager: Eager, owner: Any, args: Any, kwargs: Any) -> Any:
        self._eager_in_a_row += 1
        if self._was_refused:
            return eager(owner, args, kwargs)
        # While the whole may yet be compiled, programs for its parts would be wasted.
        return all_eagerly(eager, owner, args, kwargs)

    def call(self, eager: Eager, owner: Any, args: Any, kwargs: Any, request: _Request) -> Any:
        if (program := self._program(eager, owner, request)) is not None:
            try:
                result = program(request.data)
                self._debt, self._eager_in_a_row = max(self._debt - 1, 0), 0
                return result
            except Exception:
                pass  # Nothing has changed, so an eager call gets as far and words the same error.
        result = self.call_eagerly(eager, owner, args, kwargs)
        if len(self._uses) > 2 * MAX_TRACES:
            self._uses = {}
        if _holds_more_than_tensors(result):  # A trace would make a tensor of an array.
            self._was_refused = True
        else:
            key = hash(request.signature)
            self._uses[key] = self._uses.get(key, 0) + 1
        return result

    def _program(self, eager: Eager, owner: Any, request: _Request) -> CallProgram | None:
        signature = request.signature
        if (program := self._programs.find(signature)) is not None:
            return program
        if self._uses.get(key := hash(signature), 0) + 1 < 2 << self._debt // _CREDIT:
            return None
        self._uses[key] = -_RETRY_AFTER  # So other threads stay eager meanwhile.
        self._debt += _COST
        model = call_context().entry_layer
        is_new_part = model is not None and model is not owner and not self.packed_bytes
        if is_new_part and _packed_bytes(model) > _MAX_PACKED_BYTES:
            return None
        try:
            with collecting_seldom():
                program = CallProgram(eager, owner, request.layout, request.data, request.executor)
        except (Untraceable, Exception) as reason:
            _logger.debug("The call of '%s' is not compiled. %s", owner.name, reason)
            self._was_refused = True
            return None
        self.packed_bytes = program.packed_bytes
        with _adding:
            self._programs.add(signature, program.guards, program)
        self._uses.pop(key, None)
        return self._programs.find(signature)


def _packed_bytes(model: Any) -> int:
    """What the programs of its parts have taken."""
    parts = [vars(part).get(_ATTRIBUTE) for part in model._flatten_layers(include_self=False)]
    return sum(calls.packed_bytes for calls in parts if calls)
