"""Normalization. Statistics are computed in at least float32, and around the mean."""

from typing import Any

from rabbet.core.errors import shape_error
from rabbet.core.primitive import sum_to
from rabbet.core.tensors import Tensor
from rabbet.nn.activations import widen
from rabbet.ops.arguments import Axes, check_axes, check_axis
from rabbet.ops.creation import cast, tensor
from rabbet.ops.elementwise import rsqrt, square
from rabbet.ops.reductions import count
from rabbet.ops.shapes import reshape, squeeze
from rabbet.transforms.autodiff import with_gradient
from rabbet_kernels.ir.dtypes import Shape


def moments(x: Any, axis: Axes = None, keepdims: bool = False) -> tuple[Tensor, Tensor]:
    """The mean and the variance."""
    x, dtype = widen(x)
    axes = check_axes("moments", axis, x.shape)
    mean = x.mean(axes, keepdims=True)
    deviation = x - mean

    def rule(grad: Tensor) -> list[Tensor]:
        # Deviations sum to 0, so nothing flows through the mean, and a pass over x is saved.
        return [deviation * (2 * grad / count(x, axes))]

    (variance,) = with_gradient([square(deviation).mean(axes, keepdims=True)], [x], rule)
    mean, variance = cast(mean, dtype), cast(variance, dtype)
    return (mean, variance) if keepdims else (squeeze(mean, axes), squeeze(variance, axes))


def _along(op: str, parameter: Any, x: Tensor, axes: Shape) -> Tensor:
    """A parameter with one value for each position on `axes`, shaped to broadcast against `x`."""
    parameter = tensor(parameter, x.dtype)
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    if [n for n in parameter.shape if n != 1] not in ([n for n in shape if n != 1], []):
        problem = f"a parameter of shape {parameter.shape} does not fit axes {axes} of {x.shape}."
        raise shape_error(op, problem)
    return reshape(parameter, shape if parameter.size != 1 else ())


def _fitted(op: str, x: Tensor, axes: Shape, *parameters: Any) -> list[Tensor | None]:
    return [None if given is None else _along(op, given, x, axes) for given in parameters]


def _affine(x: Tensor, scale: Tensor | None, offset: Tensor | None) -> Tensor:
    x = x if scale is None else x * scale
    return x if offset is None else x + offset


def standardize(
    x: Tensor,
    axes: Shape,
    epsilon: float,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    *,
    is_centred: bool = True,
) -> Tensor:
    """The parameters broadcast against `x`. The gradient takes two passes: sums, then the rest."""
    if is_centred:
        mean, variance = moments(x, axes, keepdims=True)
        factor = rsqrt(variance + epsilon)
        unit = (x - mean) * factor
    else:
        factor = rsqrt(square(x).mean(axes, keepdims=True) + epsilon)
        unit = x * factor

    def rule(grad: Tensor) -> list[Tensor]:
        inner, items = sum_to(_affine(grad, scale, None), x), count(x, axes)
        along = (inner * unit).sum(axes, keepdims=True)
        level = inner - inner.mean(axes, keepdims=True) if is_centred else inner
        return [
            (level - unit * (along / items)) * factor,
            *([] if scale is None else [sum_to(grad * unit, scale)]),
            *([] if offset is None else [sum_to(grad, offset)]),
        ]

    arguments = [a for a in (x, scale, offset) if a is not None]
    return with_gradient([_affine(unit, scale, offset)], arguments, rule)[0]


def batch_norm(
    x: Any,
    mean: Any,
    variance: Any,
    scale: Any = None,
    offset: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-3,
) -> Tensor:
    """Normalize with the given statistics, one for each position on `axis`. See `moments`."""
    op, (x, dtype) = "batch_norm", widen(x)
    axes = (check_axis(op, axis, x.shape),)
    mean, factor = _along(op, mean, x, axes), rsqrt(_along(op, variance, x, axes) + epsilon)
    factor = factor if scale is None else factor * _along(op, scale, x, axes)
    deviation, offsets = x - mean, [] if offset is None else [_along(op, offset, x, axes)]

    def rule(grad: Tensor) -> list[Tensor]:
        # The mean and the offset share a sum.
        others = tuple(i for i in range(x.ndim) if i not in axes)
        total, along = (z.sum(others, keepdims=True) for z in (grad, grad * deviation))
        return [
            grad * factor,
            sum_to(-total * factor, mean),
            sum_to(along, factor),
            *(sum_to(total, offset) for offset in offsets),
        ]

    y = sum(offsets, start=deviation * factor)
    return cast(with_gradient([y], [x, mean, factor, *offsets], rule)[0], dtype)


def layer_norm(
    x: Any, scale: Any = None, offset: Any = None, *, axis: Axes = -1, epsilon: float = 1e-3
) -> Tensor:
    x, dtype = widen(x)
    axes = check_axes("layer_norm", axis, x.shape)
    return cast(
        standardize(x, axes, epsilon, *_fitted("layer_norm", x, axes, scale, offset)), dtype
    )


def rms_norm(x: Any, scale: Any = None, *, axis: Axes = -1, epsilon: float = 1e-6) -> Tensor:
    x, dtype = widen(x)
    axes = check_axes("rms_norm", axis, x.shape)
    (scale,) = _fitted("rms_norm", x, axes, scale)
    return cast(standardize(x, axes, epsilon, scale, is_centred=False), dtype)


def group_norm(
    x: Any, groups: int, scale: Any = None, offset: Any = None, *, epsilon: float = 1e-3
) -> Tensor:
    """Normalize each sample of a channels-last `x` within `groups` groups of its channels."""
    x, dtype = widen(x)
    if x.ndim < 2 or groups < 1 or x.shape[-1] % groups:
        raise shape_error("group_norm", f"shape {x.shape} does not divide into {groups} groups.")
    grouped = reshape(x, (*x.shape[:-1], groups, x.shape[-1] // groups))
    normalized = reshape(standardize(grouped, (*range(1, x.ndim - 1), x.ndim), epsilon), x.shape)
    return cast(_affine(normalized, *_fitted("group_norm", x, (x.ndim - 1,), scale, offset)), dtype)
