"""Conversion, control flow, gradients and updates by index."""

import builtins
from collections.abc import Callable, Sequence
from typing import Any

from keras.src import tree
from keras.src.backend.common.backend_utils import standardize_argnums
from keras.src.backend.common.stateless_scope import get_stateless_scope

import rabbet
from keras_rabbet.src.conversion import convert_to_numpy, convert_to_tensor
from keras_rabbet.src.stateless import lifted_scope
from keras_rabbet.src.variable import Variable, uncast_value
from rabbet import Tensor
from rabbet.autodiff import differentiate
from rabbet.errors import shape_error
from rabbet.primitive import identity

__all__ = [
    "cast",
    "cond",
    "convert_to_numpy",
    "convert_to_tensor",
    "custom_gradient",
    "fori_loop",
    "grad",
    "is_tensor",
    "map",
    "remat",
    "scan",
    "scatter",
    "scatter_update",
    "shape",
    "slice",
    "slice_update",
    "stop_gradient",
    "switch",
    "unstack",
    "vectorized_map",
    "while_loop",
]

Function = Callable[..., Any]


def plain(nest: Any) -> Any:
    """`nest` with Keras's tracked lists and dicts as ordinary ones, which the engine can open."""
    if isinstance(nest, list):
        return [plain(item) for item in nest]
    if type(nest) is tuple:
        return tuple(plain(item) for item in nest)
    if type(nest) is dict or (isinstance(nest, dict) and hasattr(nest, "tracker")):
        return {key: plain(item) for key, item in nest.items()}
    return nest


def _returning_plain(function: Function) -> Function:
    return lambda *args: plain(function(*args))


def is_tensor(x: Any) -> bool:
    return isinstance(x, Tensor)


def shape(x: Any) -> tuple[int, ...]:
    return tuple(x.shape) if hasattr(x, "shape") else convert_to_tensor(x).shape


def cast(x: Any, dtype: Any) -> Tensor:
    return convert_to_tensor(x, dtype)


def unstack(x: Any, num: int | None = None, axis: int = 0) -> list[Tensor]:
    return rabbet.unstack(convert_to_tensor(x), axis)


@lifted_scope()
def cond(pred: Any, true_fn: Function, false_fn: Function) -> Any:
    return rabbet.cond(pred, _returning_plain(true_fn), _returning_plain(false_fn))


@lifted_scope()
def switch(index: Any, branches: Sequence[Function], *operands: Any) -> Any:
    return rabbet.switch(index, [_returning_plain(branch) for branch in branches], *operands)


@lifted_scope()
def scan(
    f: Function,
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: Any = 1,
) -> tuple[Any, Any]:
    if not callable(f):
        raise TypeError(f"`f` should be a callable. Received: f={f}")
    if not isinstance(unroll, int) or (unroll < 1 and unroll is not False):
        raise ValueError(f"`unroll` must be an positive integer or boolean. Received: {unroll}")
    return rabbet.scan(_returning_plain(f), plain(init), plain(xs), length=length, reverse=reverse)


def map(f: Function, xs: Any) -> Any:
    return scan(lambda carry, x: (carry, f(x)), (), xs)[1]


def vectorized_map(function: Function, elements: Any) -> Any:
    return map(function, elements)


@lifted_scope()
def while_loop(
    cond: Function, body: Function, loop_vars: Any, maximum_iterations: Any = None
) -> Any:
    is_spread = isinstance(loop_vars, tuple | list)

    def turn(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        result = plain(body(*carry))
        return tuple(result) if is_spread and isinstance(result, tuple | list) else (result,)

    start = tuple(plain(loop_vars)) if is_spread else (plain(loop_vars),)
    final = rabbet.while_loop(
        lambda carry: cond(*carry), turn, start, maximum_iterations=maximum_iterations
    )
    return final if is_spread else final[0]


def fori_loop(lower: Any, upper: Any, body_fun: Function, init_val: Any) -> Any:
    def turn(i: Tensor, value: Any) -> tuple[Tensor, Any]:
        return i + 1, body_fun(i, value)

    if convert_to_tensor(lower).is_traced or convert_to_tensor(upper).is_traced:
        return while_loop(lambda i, _: i < upper, turn, (lower, init_val))[1]
    # With a known length the loop has a gradient.
    length = max(int(upper) - int(lower), 0)
    return scan(lambda carry, _: (turn(*carry), None), (lower, init_val), length=length)[0][1]


def stop_gradient(variable: Any) -> Any:
    return tree.map_structure(rabbet.stop_gradient, variable)


def gradients_of(
    function: Callable[[], tuple[Any, Any]], sources: Sequence[Any]
) -> tuple[Any, list[Tensor]]:
    """For a function that returns (value, extra): extra, and the gradients of the value's sum."""

    def summed() -> tuple[Tensor, Any]:
        value, extra = function()
        return rabbet.sum(value), extra

    scope = get_stateless_scope()
    tensors = [uncast_value(x, scope) if isinstance(x, Variable) else x for x in sources]
    return differentiate(summed, tensors)[1:]


def grad(f: Function, argnums: Any = 0) -> Function:
    """Variables reach `f` as they are, so it may also read them through a model."""

    def as_source(x: Any) -> Any:
        return x if isinstance(x, Variable) else identity(convert_to_tensor(x))

    def gradient(*args: Any, **kwargs: Any) -> Any:
        positions, arguments = standardize_argnums(argnums, len(args)), list(args)
        for i in positions:
            arguments[i] = tree.map_structure(as_source, plain(args[i]), none_is_leaf=False)
        chosen = tuple(arguments[i] for i in positions)
        leaves = tree.flatten(chosen)
        sources = [x for x in leaves if x is not None]
        _, found = gradients_of(lambda: (f(*arguments, **kwargs), None), sources)
        grads = tree.pack_sequence_as(chosen, [x if x is None else found.pop(0) for x in leaves])
        return grads[0] if isinstance(argnums, int) else grads

    return gradient


def custom_gradient(fun: Function) -> Function:
    return rabbet.custom_gradient(fun)


def remat(f: Function) -> Function:
    """The result is the same, but nothing is recomputed, so no memory is saved."""
    return f


def scatter_update(inputs: Any, indices: Any, updates: Any, reduction: str | None = None) -> Tensor:
    if reduction not in (None, "add"):
        raise ValueError(f"scatter_update: reduction must be None or 'add', not {reduction!r}.")
    coordinates = rabbet.unstack(convert_to_tensor(indices), -1)
    return rabbet.update(convert_to_tensor(inputs), coordinates, updates, add=reduction == "add")


def scatter(indices: Any, values: Any, shape: Any) -> Tensor:
    values = convert_to_tensor(values)
    return scatter_update(rabbet.zeros(shape, values.dtype), indices, values, "add")


def _block(op: str, x: Tensor, starts: Any, sizes: Sequence[Any]) -> list[Any]:
    """For each axis, a block's positions: a slice where its start is known, else a tensor."""
    starts = [convert_to_tensor(start) for start in starts]
    if not len(starts) == len(sizes) == x.ndim:
        problem = f"shape {x.shape} needs {x.ndim} starts and sizes, not {len(starts)} and {sizes}."
        raise shape_error(op, problem)
    block: list[Any] = []
    for start, size, length in zip(starts, sizes, x.shape):
        start = rabbet.where(start < 0, start + length, start)
        size = length - int(start) if size == -1 else int(size)
        if not 0 <= size <= length or not (start.is_traced or 0 <= start <= length - size):
            problem = f"a block of shape {tuple(sizes)} from {starts} leaves shape {x.shape}."
            raise shape_error(op, problem)
        is_traced = start.is_traced
        block.append(
            start + rabbet.arange(size) if is_traced else builtins.slice(start, start + size)
        )
    return block


def slice(inputs: Any, start_indices: Any, shape: Sequence[int]) -> Tensor:
    x = convert_to_tensor(inputs)
    for axis, positions in enumerate(_block("slice", x, start_indices, shape)):
        x = x[(*[builtins.slice(None)] * axis, positions)]
    return x


def slice_update(inputs: Any, start_indices: Any, updates: Any) -> Tensor:
    x, updates = convert_to_tensor(inputs), convert_to_tensor(updates)
    block = _block("slice_update", x, start_indices, updates.shape)
    grid = [
        (part if isinstance(part, Tensor) else rabbet.arange(length)[part]).reshape(-1, *[1] * rest)
        for part, length, rest in zip(block, x.shape, reversed(range(x.ndim)))
    ]
    return rabbet.update(x, grid, updates) if grid else cast(updates, x.dtype)
