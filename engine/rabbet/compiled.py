"""`jit`: trace a function once per signature, and run the compiled graph from then on."""

import collections
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree

from rabbet import devices
from rabbet.context import context
from rabbet.errors import OutgrownError
from rabbet.executors import Runner, make_runner
from rabbet.graph import Graph
from rabbet.ops.creation import host_array, tensor
from rabbet.state import transaction
from rabbet.tensors import Spec, Tensor
from rabbet.trace import Traced, tracing
from rabbet_kernels.device import Storage
from rabbet_kernels.dtypes import NAMES

MAX_TRACES = 128

_DATA = (Tensor, np.ndarray, np.generic)


class _Template(NamedTuple):
    """A nest without its tensors, which `fill` puts back."""

    structure: Any
    leaves: list[Any]
    holes: list[int]

    def fill(self, tensors: Sequence[Any]) -> Any:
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


def with_tensors(nest: Any) -> Any:
    """The arguments as a compiled function sees them: arrays are tensors, and the rest as it is."""
    template, data = _take_apart(nest, _is_argument)
    return template.fill([tensor(x) for x in data])


def _as_storage(leaf: Any) -> Storage:
    """An array on the host is used where it lies, since no executor keeps hold of it."""
    return host_array(leaf) if isinstance(leaf, np.ndarray) else tensor(leaf).storage


def _static_key(leaf: Any) -> Hashable:
    if leaf is None or isinstance(leaf, bool | int | float | complex | str):
        return repr(leaf)  # Tells 1 from 1.0 and True, and 0.0 from -0.0.
    return id(leaf)  # The trace keeps the leaf alive.


class _Entry(NamedTuple):
    run: Runner
    arguments: _Template  # Keeps alive the leaves whose ids are in the key.
    results: _Template


class Compiled:
    """What `jit` returns."""

    def __init__(self, function: Callable[..., Any], executor: str | None) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._executor = function, executor
        self._entries: collections.OrderedDict[Hashable, _Entry] = collections.OrderedDict()
        self._tracing = threading.RLock()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if context.frame is not None or context.tapes:
            # The enclosing trace, tape or transaction has to see each op.
            return self._run_eagerly(args, kwargs)

        arguments, data = _take_apart((args, kwargs), _is_argument)
        arrays = list(map(_as_storage, data))
        target = devices.choose(self._executor)
        key = (
            target,
            arguments.structure,
            *map(_static_key, arguments.leaves),
            *[(array.shape, array.dtype) for array in arrays],
        )
        entry = self._entries.get(key) or self._compile(key, arguments, arrays, target)
        try:
            self._entries.move_to_end(key)
        except KeyError:  # Another thread has just dropped it.
            self._entries[key] = entry
        try:
            results = entry.run(arrays)
        except OutgrownError:
            if target.gpu and context.runs_ahead:  # The error may be an earlier call's.
                raise
            return self._run_eagerly(args, kwargs)
        return entry.results.fill([Tensor.holding(array) for array in results])

    def _run_eagerly(self, args: Any, kwargs: Any) -> Any:
        args, kwargs = with_tensors((args, kwargs))
        with transaction():
            return self._function(*args, **kwargs)

    def graph(self, *args: Any, **kwargs: Any) -> Graph:
        """The graph for these arguments, which can be printed. Nothing is run.

        Its inputs are the variables that the function uses, then the arguments. Its outputs are
        the new values of the variables that it assigns, then the results.
        """
        arguments, data = _take_apart((args, kwargs), _is_argument)
        with context.outside_traces():
            return self._trace(arguments, [tensor(x).spec for x in data])[0].graph

    def _compile(
        self, key: Hashable, arguments: _Template, arrays: Sequence[Storage], target: devices.Target
    ) -> _Entry:
        with self._tracing:  # Traced code, a Keras model's above all, need not be thread-safe.
            if (entry := self._entries.get(key)) is None:
                specs = [Spec(array.shape, NAMES[array.dtype]) for array in arrays]
                traced, results = self._trace(arguments, specs)
                entry = _Entry(make_runner(traced, target), arguments, results)
                self._entries[key] = entry
                while len(self._entries) > MAX_TRACES:
                    self._entries.popitem(last=False)
            return entry

    def _trace(self, arguments: _Template, specs: Sequence[Spec]) -> tuple[Traced, _Template]:
        with tracing(is_replayed=False) as trace:
            placeholders = [trace.placeholder(spec) for spec in specs]
            args, kwargs = arguments.fill(placeholders)
            results, data = _take_apart(self._function(*args, **kwargs), _is_result)
            outputs = [tensor(x) for x in data]
        return trace.finish(placeholders, outputs), results


def jit(function: Callable[..., Any], *, executor: str | None = None) -> Compiled:
    """Compile a function of nested tensors and arrays. It may read and assign variables.

    Python runs once for each combination of shapes, dtypes and other arguments. A call that
    raises has assigned nothing. `executor` overrides `RABBET_EXECUTOR`.
    """
    devices.check_executor(executor)
    return Compiled(function, executor)
