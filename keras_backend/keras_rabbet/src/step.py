"""Runs one of a model's step methods on batches: compiled, or else eagerly as a transaction."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from keras.src.backend.common import global_state
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR

import rabbet
from keras_rabbet.src import edits
from keras_rabbet.src.batches import as_batch
from keras_rabbet.src.conversion import plain
from keras_rabbet.src.slots import add_slots
from rabbet.compiled import with_tensors
from rabbet.context import context
from rabbet.state import transaction


def _global_generator() -> Any:
    return global_state.get_global_attribute(GLOBAL_SEED_GENERATOR)


class Step:
    """Keras's `train_function`, `test_function` or `predict_function`."""

    def __init__(self, model: Any, method: str, merge: Callable[[list[Any]], Any]) -> None:
        self._model, self._method, self._merge = model, method, merge
        self._edits_seen, self._is_traceable = -1, True
        self._fingerprint: list[tuple[int, int]] = []
        self._reset()

    def __call__(self, batches: Sequence[Any]) -> Any:
        if len(batches) == 1:
            return self._run(batches[0])
        return self._merge([self._run(batch) for batch in batches])

    def _reset(self) -> None:
        self.compiled = rabbet.jit(self._trace)
        self._generator = None  # Keras's global seed generator, if a trace draws from it.

    def _apply(self, batch: Any) -> Any:
        return getattr(self._model, self._method)(batch)

    def _call_model(self, *data: Any) -> Any:
        """A layer may be built by this very call, after the step has listed the weights. Then its
        assignments are dropped, and it runs again with them all."""
        model, edits_before = self._model, edits.total
        weights = len(model.trainable_variables) if self._method == "train_step" else None
        try:
            with transaction() as frame:
                result = self._apply(*data)
                if edits.total == edits_before or weights in (None, len(model.trainable_variables)):
                    return result
                frame.written.clear()
        except ValueError as error:
            # Keras rewrites a loss's ValueError, and loses its class.
            cause = error.__cause__
            if isinstance(cause, rabbet.BoundsError | rabbet.ShapeError):
                raise type(cause)(str(error)) from None
            if not (str(error).startswith("Unknown variable") and add_slots(model)):
                raise
        return self._call_model(*data)

    def _trace(self, *data: Any) -> Any:
        try:
            result = plain(self._call_model(*data))
        finally:
            self._model._clear_losses()  # They are traced tensors, of no use afterwards.
        generator = _global_generator()
        if generator and context.trace and generator.state._cell in context.trace.values:
            self._generator = generator
        return result

    def _drop_stale_traces(self) -> None:
        if self._edits_seen != edits.total:
            self._edits_seen, model = edits.total, self._model
            parts = (*model._flatten_layers(), *model.variables)
            fingerprint = [(id(part), edits.count(part)) for part in parts]
            if fingerprint != self._fingerprint:
                self._fingerprint = fingerprint
                self._reset()
        # `set_random_seed` replaces the generator.
        if self._generator is not None and self._generator is not _global_generator():
            self._reset()

    def _run(self, batch: Any) -> Any:
        return self._execute(as_batch(self._model, batch))

    def _execute(self, *data: Any) -> Any:
        if self._model.run_eagerly:
            return self._run_eagerly(data)
        self._drop_stale_traces()
        if self._is_traceable:
            try:
                return self.compiled(*data)
            except rabbet.TracingError as error:
                result = self._run_eagerly(data)
                self._is_traceable = False
                warnings.warn(
                    f"{self._method} cannot be compiled, so it runs eagerly, which is much "
                    f"slower. {error}",
                    stacklevel=2,
                )
                return result
        return self._run_eagerly(data)

    def _run_eagerly(self, data: Any) -> Any:
        return self._call_model(*with_tensors(data))
