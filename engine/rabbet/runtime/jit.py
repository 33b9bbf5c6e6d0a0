"""`jit`: trace a function once per signature, and run the compiled graph from then on."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import optree

from rabbet.core.context import context
from rabbet.core.dtypes import NARROWED
from rabbet.core.errors import OutgrownError, TracingError
from rabbet.core.graph import Graph
from rabbet.core.spec import Spec
from rabbet.core.state import transaction
from rabbet.core.tensors import Tensor
from rabbet.core.trace import Traced, tracing
from rabbet.guards.cache import TraceCache
from rabbet.guards.hooks import Configurable, listening
from rabbet.guards.reads import Reads
from rabbet.ops.creation import host_array, tensor
from rabbet.runtime import devices
from rabbet.runtime.blueprints import BlueprintCache
from rabbet.runtime.collector import collecting_seldom
from rabbet.runtime.executors import Runner, make_runner, runner_from_draft
from rabbet_kernels.common.program import Storage, on_host
from rabbet_kernels.errors import DeviceError
from rabbet_kernels.ir.dtypes import NAMES, Array

_ATTEMPTS = 3  # At a trace during which no other thread changes what it reads.
_DATA = (Tensor, np.ndarray, np.generic)
_TAKEN_AS_THEY_ARE = frozenset(dtype for dtype, name in NAMES.items() if name not in NARROWED)


class _Template(NamedTuple):
    """A nest without its tensors, which `fill` puts back."""

    structure: Any
    leaves: list[Any]
    holes: list[int]

    def fill(self, tensors: Sequence[Any]) -> Any:
        if len(self.holes) == len(self.leaves):
            return self.structure.unflatten(tensors)
        leaves = list(self.leaves)
        for position, value in zip(self.holes, tensors):
            leaves[position] = value
        return self.structure.unflatten(leaves)


def _take_apart(nest: Any, is_data: Callable[[Any], bool]) -> tuple[_Template, list[Any]]:
    leaves, structure = optree.tree_flatten(nest)
    holes = [i for i, leaf in enumerate(leaves) if is_data(leaf)]
    data = [leaves[i] for i in holes]
    for i in holes:
        leaves[i] = None
    return _Template(structure, leaves, holes), data


def _is_argument(leaf: Any) -> bool:
    # pandas and the like count as data. A variable does not: the function may assign to it.
    return isinstance(leaf, _DATA) or (hasattr(leaf, "__array__") and not _is_result(leaf))


def _is_result(leaf: Any) -> bool:
    return hasattr(leaf, "__rabbet_tensor__")


def _as_storage(leaf: Any) -> Storage:
    """An array on the host is used where it lies, since no executor keeps hold of it."""
    return host_array(leaf) if isinstance(leaf, np.ndarray) else tensor(leaf).storage


def _static_key(leaf: Any) -> Hashable:
    if leaf is None or isinstance(leaf, bool | int | float | complex | str):
        return repr(leaf)  # Tells 1 from 1.0 and True, and 0.0 from -0.0.
    return id(leaf)  # The trace keeps the leaf alive.


@dataclass(frozen=True, slots=True)
class _Specialized:
    run: Runner | None  # None if the function cannot be traced, and runs eagerly.
    arguments: _Template  # Keeps alive the leaves whose ids are in the key.
    results: _Template | None
    returns_one_tensor: bool

    @staticmethod
    def of(run: Runner | None, arguments: _Template, results: _Template | None) -> "_Specialized":
        is_one = results is not None and results.holes == [0] and results.structure.is_leaf()
        return _Specialized(run, arguments, results, is_one)


def _trace(
    function: Callable[..., Any], arguments: _Template, specs: Sequence[Spec], reads: Reads
) -> tuple[Traced, _Template]:
    with listening(reads), tracing(is_replayed=False) as trace:
        reads.reach((function, *arguments.leaves), "an argument")
        placeholders = [trace.placeholder(spec) for spec in specs]
        args, kwargs = arguments.fill(placeholders)
        results, data = _take_apart(function(*args, **kwargs), _is_result)
        outputs = [tensor(x) for x in data]
    return trace.finish(placeholders, outputs), results


@Configurable.register
class Compiled:
    """What `jit` returns. Given `on_fallback`, a function that needs its tensors' values runs
    eagerly, for as long as that holds, and `on_fallback` is told why after the first such run."""

    def __init__(
        self,
        function: Callable[..., Any],
        executor: str | None = None,
        *,
        name: str | None = None,
        on_fallback: Callable[[TracingError], None] | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._executor, self._on_fallback = function, executor, on_fallback
        self._entries = TraceCache[_Specialized](
            name or getattr(function, "__name__", "A function")
        )
        self._blueprints = BlueprintCache()
        # Traced code, a Keras model's above all, need not be thread-safe. There is a lock for
        # each process, since a forked child has lost the thread that may hold its parent's.
        self._locks: dict[int, threading.RLock] = {}

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if context.frame is not None or context.tapes:
            # The enclosing trace, tape or transaction has to see each op.
            return self.run_eagerly(*args, **kwargs)

        executor = devices.choose(self._executor)
        nest: Any = (args, kwargs) if kwargs else args
        leaves, structure = optree.tree_flatten(nest)
        arrays: list[Storage] = []
        signature: list[Hashable] = [executor, structure, not kwargs]
        for leaf in leaves:
            if type(leaf) is not np.ndarray or leaf.dtype not in _TAKEN_AS_THEY_ARE:
                if not _is_argument(leaf):
                    signature.append(_static_key(leaf))
                    continue
                leaf = _as_storage(leaf)
            arrays.append(leaf)
            signature.append((leaf.shape, leaf.dtype))
        entry, refusal = self._entries.find(key := tuple(signature)), None
        if entry is None:
            arguments, _ = _take_apart((args, kwargs), _is_argument)
            entry, refusal = self._compile(key, arguments, arrays, executor)
        if entry.run is not None and entry.results is not None:
            try:
                return entry.results.fill([*map(Tensor.holding, entry.run(arrays))])
            except OutgrownError:
                pass  # `contextlib.suppress` would add a tenth to a small call.
        result = self.run_eagerly(*args, **kwargs)
        if refusal and self._on_fallback:
            self._on_fallback(refusal)
        return result

    def rerun(self, structure: optree.PyTreeSpec, x: Array) -> Array | None:
        """A shortcut from one array, in arguments of that `structure`, to a new one.

        It gives None unless such a call has been compiled, and its result is one tensor.
        """
        if context.frame is not None or context.tapes or x.dtype not in _TAKEN_AS_THEY_ARE:
            return None
        key = devices.choose(self._executor), structure, True, (x.shape, x.dtype)
        entry = self._entries.find(key)
        if entry is None or entry.run is None or not entry.returns_one_tensor:
            return None
        try:
            return on_host(entry.run([x])[0])
        except OutgrownError:
            return None

    def run_eagerly(self, /, *args: Any, **kwargs: Any) -> Any:
        """Op by op, on the same arguments as a trace would see, and as one transaction."""
        template, data = _take_apart((args, kwargs), _is_argument)
        args, kwargs = template.fill([tensor(x) for x in data])
        with transaction():
            return self._function(*args, **kwargs)

    def graph(self, *args: Any, **kwargs: Any) -> Graph:
        """The graph for these arguments, which can be printed. Nothing is run.

        Its inputs are the variables that the function uses, then the arguments. Its outputs are
        the new values of the variables that it assigns, then the results.
        """
        arguments, data = _take_apart((args, kwargs), _is_argument)
        with context.outside_traces():
            specs = [tensor(x).spec for x in data]
            return _trace(self._function, arguments, specs, Reads())[0].graph

    def _compile(
        self,
        key: tuple[Any, ...],
        arguments: _Template,
        arrays: Sequence[Storage],
        executor: devices.Executor,
    ) -> tuple[_Specialized, TracingError | None]:
        specs = [Spec(array.shape, NAMES[array.dtype]) for array in arrays]
        trace = functools.partial(_trace, self._function, arguments)
        with self._locks.setdefault(os.getpid(), threading.RLock()), collecting_seldom():
            if entry := self._entries.find(key):
                return entry, None
            without_sizes = tuple((len(x[0]), x[1]) if type(x) is tuple else x for x in key)
            blueprints = self._blueprints.of(without_sizes, trace)
            with contextlib.suppress(DeviceError):  # A trace can go to another executor.
                if found := blueprints.draft(specs):
                    draft, guards = found
                    entry = _Specialized.of(runner_from_draft(draft), arguments, draft.results)
                    self._entries.add(key, guards, entry)
                    return entry, None
            for _ in range(_ATTEMPTS):
                reads, refusal, traced, results = Reads(), None, None, None
                try:
                    traced, results = trace(specs, reads)
                except TracingError as error:
                    if self._on_fallback is None:
                        raise
                    refusal = error
                if not reads.was_disturbed:
                    break
            guards = reads.guards()
            entry = _Specialized.of(traced and make_runner(traced, executor), arguments, results)
            if not reads.was_disturbed:
                self._entries.add(key, guards, entry)
                if traced and executor.name == "c":
                    blueprints.learn(specs, traced, results, reads)
            return entry, refusal


def jit(function: Callable[..., Any], *, executor: str | None = None) -> Compiled:
    """Compile a function of nested tensors and arrays. It may read and assign variables.

    Python runs once for each combination of shapes, dtypes and other arguments, and again when
    a Python value that it read has changed. If it does nothing but compute, one run may serve many
    shapes. A call that raises has assigned nothing. `executor` overrides `RABBET_EXECUTOR`.
    """
    devices.check_executor(executor)
    return Compiled(function, executor)
