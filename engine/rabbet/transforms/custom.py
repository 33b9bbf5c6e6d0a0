"""`custom_gradient`: a user's function with a gradient of the user's own."""

import functools
import inspect
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import optree

from rabbet.core.context import context
from rabbet.core.dtypes import INEXACT
from rabbet.core.errors import locate, shape_error
from rabbet.core.primitive import Gradients
from rabbet.core.tensors import Tensor
from rabbet.ops.creation import tensor
from rabbet.ops.variable import reading_variables
from rabbet.transforms.autodiff import with_gradient
from rabbet.transforms.tape import is_tracked

_OP = "custom_gradient"


def _is_data(x: Any) -> bool:
    kinds = ("__rabbet_tensor__", "__array__", "__dlpack__")
    return isinstance(x, numbers.Number | list | tuple | range) or any(hasattr(x, k) for k in kinds)


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # Some of Python's built-ins have no signature.
        return []


def _call_backward(
    backward: Callable[..., Any], arguments: Sequence[Any], upstream: Any, extra: dict[str, Any]
) -> Any:
    """In the convention of JAX, TensorFlow or torch, whichever its signature shows."""
    required = [p for p in _parameters(backward) if p.default is p.empty and p.name not in extra]
    if any(p.name == "upstream" and p.kind is p.KEYWORD_ONLY for p in required):
        return backward(*arguments, upstream=upstream, **extra)
    is_spread = sum(p.kind < p.VAR_POSITIONAL for p in required) > 1
    return backward(*upstream, **extra) if is_spread else backward(upstream, **extra)


def _as_gradients(found: Any, inputs: Sequence[Any], noun: str) -> list[Tensor | None]:
    """One for each tensor of `inputs`. Those of the others, such as `self`, may be left out."""
    found = found if isinstance(found, tuple | list) else [found]
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if len(found) == len(inputs):
        found = [grad for grad, x in zip(found, inputs) if isinstance(x, Tensor)]
    if len(found) != len(tensors):
        raise shape_error(_OP, f"{len(tensors)} {noun} need as many gradients, not {len(found)}.")
    grads = [None if grad is None else tensor(grad, x.dtype) for grad, x in zip(found, tensors)]
    for grad, x in zip(grads, tensors):
        if grad is not None and grad.shape != x.shape:
            problem = f"an argument of shape {x.shape} got a gradient of shape {grad.shape}."
            raise shape_error(_OP, problem)
    return grads


def custom_gradient(function: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """Decorate a function or method of tensors that returns `(result, backward)`.

    `backward(upstream)` returns the gradient of the argument, or a tuple with one for each
    positional tensor. None stands for zeros. If it has a parameter `variables`, it is also given
    the trainable variables that the function read, and returns `(gradients, their gradients)`.
    Nothing else that the function reads gets any.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = [tensor(x) if _is_data(x) else x for x in args]
        with reading_variables() as read, context.using(handles_gradient=True):
            result, backward = function(*arguments, **kwargs)
        results, structure = optree.tree_flatten(result)
        variables = [
            v for v in read.values() if v.dtype in INEXACT and getattr(v, "trainable", True)
        ]
        weights = [v.__rabbet_variable__() for v in variables]
        takes_variables = any(p.name == "variables" for p in _parameters(backward))
        if not takes_variables:
            given = set(map(id, args))
            if any(is_tracked(w) and id(v) not in given for v, w in zip(variables, weights)):
                warnings.warn(
                    f"{locate(_OP)}: the function reads weights, which get no gradient from it. "
                    "Pass them as arguments, or give its backward function `variables=None`.",
                    stacklevel=2,
                )
            variables = weights = []

        def rule(*upstream: Tensor) -> Gradients:
            extra = {"variables": variables} if takes_variables else {}
            found = _call_backward(backward, arguments, structure.unflatten(upstream), extra)
            is_pair = isinstance(found, tuple) and len(found) == 2 and type(found[1]) is list
            if not (variables or (takes_variables and is_pair)):
                return _as_gradients(found, arguments, "arguments")
            if not isinstance(found, tuple | list) or len(found) != 2:
                problem = "with `variables`, backward must return (gradients, their gradients)."
                raise shape_error(_OP, problem)
            own = _as_gradients(found[0], arguments, "arguments")
            return own + _as_gradients(found[1], weights, "variables")

        inputs = [x for x in arguments if isinstance(x, Tensor)] + weights
        return structure.unflatten(with_gradient([tensor(x) for x in results], inputs, rule))

    return call
