"""The only changes that Rabbet makes to Keras itself, each where Keras has no hook."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from keras.src.backend import config

import rabbet

Method = Callable[..., Any]

_MAX_DEPTH = 100_000  # Calls between Python functions take none of the C stack.
_RECURSION_LIMIT = threading.RLock()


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


def _with_room_to_recurse(original: Method) -> Method:
    """Keras orders a model's layers by recursion, which Python stops at about a thousand."""

    def build_map(*args: Any) -> Any:
        with _RECURSION_LIMIT:
            limit = sys.getrecursionlimit()
            sys.setrecursionlimit(limit + _MAX_DEPTH)
            try:
                return original(*args)
            finally:
                sys.setrecursionlimit(limit)

    return build_map


def amend(layer_class: Any) -> None:
    """Called as each layer class is defined, which is after this plug-in has loaded."""
    name = layer_class.__name__ if layer_class.__module__.startswith("keras.src.") else None
    if name == "RandomCrop":
        layer_class._random_crop = _crop_by_indices(layer_class._random_crop)
    elif name == "Functional":
        module: Any = sys.modules["keras.src.ops.function"]
        module._build_map = _with_room_to_recurse(module._build_map)
