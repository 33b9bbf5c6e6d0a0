"""Rabbet's errors. Keras rebuilds an error from its message, so each takes only that."""

from rabbet.core.context import context
from rabbet_kernels.errors import BoundsError

__all__ = [
    "BoundsError",
    "OutgrownError",
    "ShapeError",
    "TracingError",
    "locate",
    "running_code",
    "shape_error",
]


class ShapeError(ValueError):
    """Shapes that an op cannot work with."""


class TracingError(TypeError):
    """A traced tensor was asked for its value, or was used after its trace had ended."""


class OutgrownError(BoundsError):
    """A result has outgrown the shape that its trace assumed. An eager run assumes none."""


def locate(op: str) -> str:
    return f"{op} in layer '{context.layer}'" if context.layer else op


def running_code() -> str:
    """Whose code is running, as the subject of a sentence."""
    return locate(f"The loss '{context.loss}'" if context.loss else "The code")


def shape_error(op: str, problem: str) -> ShapeError:
    return ShapeError(f"{locate(op)}: {problem}")
