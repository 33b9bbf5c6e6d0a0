"""Keras's shape inference, done by tracing, so the engine's own shape rules give the answer."""

from collections.abc import Callable
from typing import Any

from keras.src import tree
from keras.src.backend.common.keras_tensor import KerasTensor
from keras.src.backend.common.stateless_scope import StatelessScope
from keras.src.backend.common.symbolic_scope import SymbolicScope

import rabbet
from rabbet.tensors import Spec
from rabbet.trace import tracing

# A `None` size is tried as the first two of these that fit. Tracing computes nothing, so they can
# be far enough apart that no stride makes them look alike. The later ones serve a large window, a
# reshape by an awkward factor and a short table of positions.
_STAND_INS = (96, 480, 6720, 2 * 720720, 720720, 12, 6)


def _trace(function: Callable[..., Any], arguments: Any, size: int) -> Any:
    with StatelessScope(), SymbolicScope(), tracing(is_replayed=False) as trace:

        def stand_in(x: Any) -> Any:
            if not isinstance(x, KerasTensor):
                return x
            return trace.placeholder(
                Spec(tuple(size if n is None else n for n in x.shape), x.dtype)
            )

        args, kwargs = tree.map_structure(stand_in, arguments)
        return function(*args, **kwargs)


def _as_keras_tensor(first: Any, second: Any) -> Any:
    if not hasattr(first, "__rabbet_tensor__"):
        return first
    return KerasTensor(
        tuple(a if a == b else None for a, b in zip(first.shape, second.shape)), first.dtype
    )


def compute_output_spec(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    arguments = (args, kwargs)
    if not any(isinstance(x, KerasTensor) and None in x.shape for x in tree.flatten(arguments)):
        outputs = _trace(fn, arguments, size=0)
        return tree.map_structure(_as_keras_tensor, outputs, outputs)

    traced, errors = [], []
    for size in _STAND_INS:
        try:
            traced.append(_trace(fn, arguments, size))
        except rabbet.ShapeError as error:
            errors.append(error)
        if len(traced) == 2:
            return tree.map_structure(_as_keras_tensor, *traced)
    raise errors[0]
