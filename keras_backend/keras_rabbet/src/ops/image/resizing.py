"""Scaling images, an axis at a time."""

from typing import Any

import rabbet
from keras_rabbet.src.base.conversion import canonical, check_choice, convert_to_tensor, floating
from keras_rabbet.src.ops.image.layout import as_batch, as_dtype
from keras_rabbet.src.ops.numpy import pad
from rabbet import Tensor
from rabbet.core.errors import shape_error
from rabbet.nn import resampling
from rabbet.nn.activations import widen
from rabbet.nn.windows import per_axis
from rabbet.ops.arguments import as_shape, check_axes

_FILTERS = {name: name for name in resampling.FILTERS} | {
    prefix + name: name for name in ("linear", "cubic") for prefix in ("bi", "tri")
}


def _with_aspect(x: Tensor, size: tuple[int, ...], crop: bool, fill: Any) -> Tensor:
    """`x` cropped or padded around its centre to the proportions of `size`."""
    lengths = x.shape[1:3]
    wanted = lengths[1] * size[0] // size[1], lengths[0] * size[1] // size[0]
    if not crop:
        margins = [(max(new - old, 0) // 2,) * 2 for new, old in zip(wanted, lengths)]
        return pad(x, [(0, 0), *margins, (0, 0)], constant_values=fill)
    kept = [min(max(new, 1), old) for new, old in zip(wanted, lengths)]
    rows, columns = (slice((old - n) // 2, (old + n) // 2) for n, old in zip(kept, lengths))
    return x[:, rows, columns]


def resize(
    images: Any,
    size: Any,
    interpolation: str = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: str = "constant",
    fill_value: Any = 0.0,
    data_format: Any = None,
) -> Tensor:
    """Keras rounds the result to the dtype of integer images itself."""
    choices = ("nearest", "bilinear", "bicubic", "lanczos3", "lanczos5")
    check_choice("interpolation", interpolation, choices)
    check_choice("fill_mode", fill_mode, ["constant"])
    size, is_copy = per_axis("resize", "size", size, 2), interpolation == "nearest"
    images = canonical(images) if is_copy else floating(images)
    x, restore = as_batch("resize", images, data_format, as_floats=not is_copy)
    if 0 in x.shape[1:3]:
        raise shape_error("resize", f"images of shape {images.shape} have no pixels.")
    if crop_to_aspect_ratio or pad_to_aspect_ratio:
        x = _with_aspect(x, size, crop_to_aspect_ratio, fill_value)
    name = _FILTERS.get(interpolation, interpolation)
    # Rows are cheaper to gather than pixels, so columns are done while there are fewest rows.
    for axis in (1, 2) if size[0] < x.shape[1] else (2, 1):
        x = resampling.resize_axis(x, axis, size[axis - 1], name, antialias)
    return restore(x)


def scale_and_translate(
    images: Any,
    output_shape: Any,
    scale: Any,
    translation: Any,
    spatial_dims: Any,
    method: str,
    antialias: bool = True,
) -> Tensor:
    op, x = "scale_and_translate", widen(floating(images))[0]
    check_choice("method", method, _FILTERS)
    shape, axes = as_shape(op, output_shape), check_axes(op, spatial_dims, x.shape)
    scales, shifts = (convert_to_tensor(value, x.dtype) for value in (scale, translation))
    expected = tuple(shape[i] if i in axes else n for i, n in enumerate(x.shape[: len(shape)]))
    if (
        expected != shape
        or len(shape) != x.ndim
        or not scales.shape == shifts.shape == (len(axes),)
    ):
        problem = f"scales {scales.shape} and shifts {shifts.shape} on axes {axes}"
        raise shape_error(op, f"{problem} cannot turn shape {x.shape} into {shape}.")
    for axis, factor, shift in zip(axes, rabbet.unstack(scales), rabbet.unstack(shifts)):
        x = resampling.rescale_axis(
            x, axis, shape[axis], factor, shift, _FILTERS[method], antialias
        )
    return as_dtype(x, canonical(images).dtype)
