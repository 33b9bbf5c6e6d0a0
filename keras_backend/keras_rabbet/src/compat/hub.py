"""Bridges the places where KerasHub asks for the backend's name, and has no case for a plug-in."""

import sys
from typing import Any

import keras

import rabbet
from keras_rabbet.src.training.step import Step


class GenerateStep(Step):
    """KerasHub's `generate_function`."""

    def __init__(self, model: Any) -> None:
        super().__init__(model, "generate_step", merge=list)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._execute((args, kwargs))

    def _apply(self, batch: Any) -> Any:
        args, kwargs = batch
        return self._model.generate_step(*args, **kwargs)


def _make_generate_function(model: Any) -> Any:
    """KerasHub's own would run `generate_step`, and so the whole decoding loop, eagerly."""
    if model.generate_function is None:
        model.generate_function = GenerateStep(model)
    return model.generate_function


def _interpolate(x: Any, size: Any, data_format: str | None = None) -> rabbet.Tensor:
    """Bilinear resizing that keeps the corners where they are, which DepthAnything needs."""
    is_last = (data_format or keras.config.image_data_format()) == "channels_last"
    x = rabbet.tensor(x)
    for axis, new in enumerate(size, 1 if is_last else 2):
        old = x.shape[axis]
        places = rabbet.arange(new, dtype="float32") * ((old - 1) / max(new - 1, 1))
        weights = rabbet.maximum(1 - abs(rabbet.arange(old)[:, None] - places), 0)
        x = rabbet.moveaxis(rabbet.moveaxis(x, axis, -1) @ weights.astype(x.dtype), -1, axis)
    return x


def amend(layer_class: Any) -> None:
    """Called as each of KerasHub's layer classes is defined."""
    if "make_generate_function" in vars(layer_class):
        layer_class.make_generate_function = _make_generate_function
    module: Any = sys.modules[layer_class.__module__]
    if ".depth_anything." in module.__name__ and hasattr(module, "interpolate"):
        module.interpolate = _interpolate
