"""The first base class of every Keras layer."""

import contextlib
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras.src

from keras_rabbet.src.base import settings
from keras_rabbet.src.compat import patches
from rabbet.core.context import context
from rabbet.guards.hooks import Announcing


class _Running(threading.local):
    layer: Any = None
    observer: Callable[..., None] | None = None


# For ops whose meaning depends on the layer that calls them.
running = _Running()


def is_in_embedding() -> bool:
    return running.layer is not None and isinstance(running.layer, keras.src.layers.Embedding)


@contextlib.contextmanager
def observing(observer: Callable[..., None]) -> Iterator[None]:
    """Call `observer(layer, args, kwargs, result)` after each layer."""
    outer, running.observer = running.observer, observer
    try:
        yield
    finally:
        running.observer = outer


class _PerCall:
    """An attribute in which Keras keeps the state of a call. A trace has its own, so that it
    neither bakes in what another thread's call left there nor leaves traced tensors behind."""

    def __init__(self, default: Callable[[], Any]) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._key = name

    def _store(self, layer: Any) -> dict[str, Any]:
        reads = context.reads
        return vars(layer) if reads is None else reads.scratch_of(layer)

    def __get__(self, layer: Any, owner: type) -> Any:
        if layer is None:
            return self
        store = self._store(layer)
        if self._key not in store:
            store[self._key] = self._default()
        return store[self._key]

    def __set__(self, layer: Any, value: Any) -> None:
        self._store(layer)[self._key] = value


class BackendLayer(Announcing):
    _losses, _loss_ids = _PerCall(list), _PerCall(set)
    _dropout_mask, _recurrent_dropout_mask = _PerCall(lambda: None), _PerCall(lambda: None)
    _unguarded = frozenset({"_called", "_parent_path"})

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        patches.amend(cls)
        if cls.__module__.startswith("keras_hub."):  # Only by then has all of Keras loaded.
            importlib.import_module("keras_rabbet.src.compat.hub").amend(cls)

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        outer = running.layer, context.layer
        if running.layer is None:
            settings.guard_config()
        settings.guard_graph(self)
        running.layer, context.layer = self, self.path or self.name
        try:
            result = super().__call__(*args, **kwargs)  # type: ignore[misc]
            if running.observer:
                running.observer(self, args, kwargs, result)
            return result
        finally:
            running.layer, context.layer = outer
