"""The only changes that Rabbet makes to Keras itself, each where Keras has no hook."""

from collections.abc import Callable
from typing import Any

from keras.src.backend import config

import rabbet

Method = Callable[..., Any]


def allow_64_bits() -> None:
    """`set_x64_mode` refuses every backend that this set does not name."""
    config._X64_BACKENDS |= {"rabbet"}


def _crop_by_indices(original: Method) -> Method:
    """A Python slice needs its bounds at trace time, though a crop's size is fixed."""

    def crop(self: Any, images: Any, transformation: Any, *args: Any, **kwargs: Any) -> Any:
        if all(getattr(start, "is_traced", False) for start in transformation):
            axes, sizes = (self.height_axis, self.width_axis), (self.height, self.width)
            for start, axis, size in zip(transformation, axes, sizes):
                images = rabbet.take(images, start + rabbet.arange(size), axis)
            transformation = (0, 0)
        return original(self, images, transformation, *args, **kwargs)

    return crop


_METHODS = {"RandomCrop": ("_random_crop", _crop_by_indices)}


def amend(layer_class: type) -> None:
    """Called as each layer class is defined, which is after this plug-in has loaded."""
    if layer_class.__module__.startswith("keras.") and layer_class.__name__ in _METHODS:
        name, wrap = _METHODS[layer_class.__name__]
        setattr(layer_class, name, wrap(getattr(layer_class, name)))
