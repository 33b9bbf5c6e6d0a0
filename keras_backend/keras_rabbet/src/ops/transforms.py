"""The ops of `keras.ops.core` that turn one function into another."""

from collections.abc import Callable, Sequence
from typing import Any

from keras.src import tree
from keras.src.backend.common.backend_utils import standardize_argnums

import rabbet
from keras_rabbet.src.base.conversion import convert_to_tensor, plain
from keras_rabbet.src.ops.stateless import lifted_scope
from keras_rabbet.src.variable import Variable
from rabbet import Tensor
from rabbet.core.context import context
from rabbet.core.errors import shape_error
from rabbet.core.primitive import identity
from rabbet.ops import associative
from rabbet.ops.arguments import check_axis
from rabbet.transforms import batching
from rabbet.transforms import remat as recompute
from rabbet.transforms.autodiff import differentiate
from rabbet.transforms.control.staging import Nesting, Tensors

__all__ = ["associative_scan", "custom_gradient", "grad", "remat", "vectorized_map"]

Function = Callable[..., Any]


def gradients_of(
    function: Callable[[], tuple[Any, Any]], sources: Sequence[Any]
) -> tuple[Any, list[Tensor]]:
    """For a function that returns (value, extra): extra, and the gradients of the value's sum."""

    def summed() -> tuple[Tensor, Any]:
        value, extra = function()
        return rabbet.sum(value), extra

    return differentiate(summed, sources)[1:]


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


def custom_gradient(f: Function) -> Function:
    return rabbet.custom_gradient(f)


def remat(f: Function) -> Function:
    return recompute.remat(f)


def _nesting(op: str, nest: Any, axis: int) -> tuple[Nesting, int]:
    """The tensors of `nest`, and the length that they share on `axis`."""
    nesting = Nesting(tree.map_structure(convert_to_tensor, plain(nest), none_is_leaf=False))
    lengths = {x.shape[check_axis(op, axis, x.shape)] for x in nesting.tensors}
    if len(lengths) != 1:
        shapes = [x.shape for x in nesting.tensors]
        which = f"axis {axis}" if axis else "first dimension"
        raise shape_error(op, f"shapes {shapes} must have the same {which}.")
    return nesting, lengths.pop()


def vectorized_map(function: Function, elements: Any) -> Any:
    (given, size), made = _nesting("vectorized_map", elements, 0), []

    def flat(items: Tensors) -> Tensors:
        made.append(Nesting(plain(function(given.build(items)))))
        return made[-1].tensors

    try:
        with lifted_scope(always=True):
            outputs = batching.vectorized_map(flat, given.tensors, size)
    except rabbet.TracingError:
        if context.trace is not None:
            raise
        # The function needs values, which eagerly it can have, one item at a time.
        return rabbet.scan(lambda _, x: ((), plain(function(x))), (), given.build(given.tensors))[1]
    return made[-1].build(outputs)


def associative_scan(f: Function, elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    if not callable(f):
        raise TypeError(f"`f` should be a callable. Received: f={f}")
    nesting, order = _nesting("associative_scan", elems, axis)[0], -1 if reverse else 1

    def to_front(tensors: Sequence[Any]) -> Tensors:
        return [rabbet.moveaxis(x, axis, 0) for x in tensors]

    def rebuilt(tensors: Tensors) -> Any:
        return nesting.build([rabbet.moveaxis(x, 0, axis) for x in tensors])

    def combine(earlier: Tensors, later: Tensors) -> Tensors:
        return to_front(Nesting(plain(f(rebuilt(earlier), rebuilt(later)))).tensors)

    totals = associative.associative_scan(combine, [x[::order] for x in to_front(nesting.tensors)])
    return rebuilt([x[::order] for x in totals])
