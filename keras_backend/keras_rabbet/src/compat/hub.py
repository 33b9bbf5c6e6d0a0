"""Replacements for the parts of KerasHub that have a case for each backend but a plug-in."""

from typing import Any

import keras

import rabbet
from keras_rabbet.src.training.step_function import StepFunction


class GenerateFunction(StepFunction):
    """KerasHub's `generate_function`."""

    def __init__(self, model: Any) -> None:
        super().__init__(model, "generate_step", merge=list)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._execute((args, kwargs))

    def _apply(self, batch: Any) -> Any:
        args, kwargs = batch
        return self._model.generate_step(*args, **kwargs)


def make_generate_function(model: Any) -> Any:
    if model.generate_function is None:
        model.generate_function = GenerateFunction(model)
    return model.generate_function


def interpolate(x: Any, size: Any, data_format: str | None = None) -> rabbet.Tensor:
    """Bilinear resizing that keeps the corners where they are."""
    is_last = (data_format or keras.config.image_data_format()) == "channels_last"
    x = rabbet.tensor(x)
    for axis, new in enumerate(size, 1 if is_last else 2):
        old = x.shape[axis]
        places = rabbet.arange(new, dtype="float32") * ((old - 1) / max(new - 1, 1))
        weights = rabbet.maximum(1 - abs(rabbet.arange(old)[:, None] - places), 0)
        x = rabbet.moveaxis(rabbet.moveaxis(x, axis, -1) @ weights.astype(x.dtype), -1, axis)
    return x
