"""The first base class of every Keras layer."""

import contextlib
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras.src

from keras_rabbet.src import edits, patches
from rabbet.context import context

# What Keras and the trainer set as they go, none of which changes what a layer computes.
_BOOKKEEPING = frozenset(
    {"_called", "_lock", "_initial_epoch", "_compiled_trainable_state", "_losses_override"}
    | {"_parent_path", "_jit_compile", "history", "stop_training", "stop_evaluating"}
    | {"stop_predicting", "train_function", "test_function", "predict_function"}
    | {"generate_function", "_dropout_mask", "_recurrent_dropout_mask"}
)


class _Running(threading.local):
    layer: Any = None
    observer: Callable[..., None] | None = None


# For ops whose meaning depends on the layer that calls them.
running = _Running()


def is_in_embedding() -> bool:
    return running.layer is not None and isinstance(running.layer, keras.src.layers.Embedding)


def is_reading_ids() -> bool:
    """Whether a cast to integers is that of a model's input, or of an `Embedding`'s."""
    return is_in_embedding() or hasattr(running.layer, "train_step")


@contextlib.contextmanager
def observing(observer: Callable[..., None]) -> Iterator[None]:
    """Call `observer(layer, args, kwargs, result)` after each layer."""
    outer, running.observer = running.observer, observer
    try:
        yield
    finally:
        running.observer = outer


class BackendLayer:
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        patches.amend(cls)
        if cls.__module__.startswith("keras_hub."):  # Only by then has all of Keras loaded.
            importlib.import_module("keras_rabbet.src.hub").amend(cls)

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        outer = running.layer, context.layer
        running.layer, context.layer = self, self.path or self.name
        try:
            result = super().__call__(*args, **kwargs)  # type: ignore[misc]
            if running.observer:
                running.observer(self, args, kwargs, result)
            return result
        finally:
            running.layer, context.layer = outer

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _BOOKKEEPING:
            edits.note(self, name, value)
        super().__setattr__(name, value)
