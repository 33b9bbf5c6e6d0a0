"""The only changes that Rabbet makes to Keras itself, each where Keras has no hook."""

import functools
import importlib
import os
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from keras.src.backend import config

import rabbet
from keras_rabbet.src.base import settings
from keras_rabbet.src.base.files import replacing
from keras_rabbet.src.base.inputs import dense, noting_source
from keras_rabbet.src.parallel.replica import running
from rabbet.core.context import context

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


def _with_ids_noted(original: Method) -> Method:
    """To a backend, the cast to an `Input`'s dtype looks like any of the user's."""
    return lambda self, inputs: list(map(noting_source, original(self, inputs), inputs))


def _on_dense_input(original: Method) -> Method:
    """A layer converts only what has `__array__`, which SciPy's sparse arrays lack."""
    return lambda self, x, *args, **kwargs: original(self, dense(x), *args, **kwargs)


def _with_squares_in_float32(original: Method) -> Method:
    """Keras's `normalize` has no hook, and in float16 gives 0 for any vector longer than 256."""

    def normalize(x: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(x, "dtype", None) != "float16":
            return original(x, *args, **kwargs)
        return original(rabbet.cast(x, "float32"), *args, **kwargs).astype("float16")

    return normalize


def _with_masked_moments_pooled(original: Method) -> Method:
    """Under a mask, Keras ignores `synchronized`."""

    def moments(self: Any, inputs: Any, mask: Any) -> Any:
        mean, variance = original(self, inputs, mask)
        if mask is None or not self.synchronized or running.replica is None:
            return mean, variance
        is_used = rabbet.broadcast_to(rabbet.cast(mask, "bool")[..., None], inputs.shape)
        count = is_used.sum(self._reduction_axes).reshape(mean.shape)
        return running.replica.moments(mean, variance, count)

    return moments


def _over_the_global_batch(original: Method) -> Method:
    """Keras reduces a loss across replicas only on TensorFlow, and then as if they were equal."""

    def reduce(
        values: Any,
        sample_weight: Any = None,
        mask: Any = None,
        reduction: str | None = "sum_over_batch_size",
        dtype: Any = None,
    ) -> Any:
        loss, replica = original(values, sample_weight, mask, reduction, dtype), running.replica
        if replica is None or loss.shape or reduction in (None, "none"):
            return loss
        if reduction == "sum":
            return replica.total(loss)
        if not rabbet.tensor(values).shape:  # The loss has taken its own mean.
            return loss
        if reduction != "mean_with_sample_weight" or (sample_weight is None and mask is None):
            counted = None if sample_weight is None else rabbet.ones_like(sample_weight)
            divisor = original(rabbet.ones_like(values), counted, mask, "sum", "float32")
        else:
            weights = None if sample_weight is None else rabbet.cast(sample_weight, "float32")
            module = sys.modules[original.__module__]
            divisor = module.apply_mask(weights, mask, "float32", reduction).sum()
        return replica.mean(loss, divisor)

    return reduce


def _on_global_gradients(original: Method) -> Method:
    """A plug-in cannot supply the optimizers' base class, as the built-in backends do."""

    @functools.wraps(original)
    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        if running.replica is None:
            return original(self, grads, trainable_variables)
        given = None if trainable_variables is None else list(trainable_variables)
        with running.replica.applying(grads, given or self._trainable_variables) as combined:
            return original(self, combined, given)

    return apply


def _all_or_nothing(original: Method) -> Method:
    """Ctrl-C would leave an optimizer that claims to be built, and lacks some of its slots."""
    built_whole = importlib.import_module("keras_rabbet.src.training.slots").built_whole

    @functools.wraps(original)
    def build(self: Any, *args: Any, **kwargs: Any) -> Any:
        with built_whole(self):
            return original(self, *args, **kwargs)

    return build


def _amend_optimizer(kind: Any) -> None:
    if "build" in vars(kind):
        _wrap(kind, "build", _all_or_nothing)
    for subclass in kind.__subclasses__():
        _amend_optimizer(subclass)


def _with_name_noted(original: Method) -> Method:
    """So that a message can say which loss it is about."""

    @functools.wraps(original)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        with context.using(loss=self.name):
            return original(self, *args, **kwargs)

    return call


def _safe_on_all_ranks_at_once(original: Method) -> Method:
    """An unchanged script saves to one path on every rank. Each writes a file of its own, and
    renames it, so that the path is whole at any time."""

    @functools.wraps(original)
    def save(self: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        is_local = isinstance(filepath, str | os.PathLike) and "://" not in str(filepath)
        is_plain = is_local and not args and kwargs in ({}, {"overwrite": True})
        if rabbet.distributed.size() == 1 or not is_plain:
            return original(self, filepath, *args, **kwargs)
        with replacing(filepath) as draft:
            original(self, draft)

    return save


def _with_own_exporter(original: Method) -> Method:
    """Keras's exporters each need one of its own backends."""

    @functools.wraps(original)
    def export(*args: Any, **kwargs: Any) -> None:
        importlib.import_module("keras_rabbet.src.compat.exporting").export(*args, **kwargs)

    return export


def _wrap(owner: Any, name: str, wrapper: Callable[[Method], Method]) -> None:
    setattr(owner, name, wrapper(getattr(owner, name)))


def amend(layer_class: Any) -> None:
    """Called as each layer class is defined, which is after this plug-in has loaded."""
    name = layer_class.__name__ if layer_class.__module__.startswith("keras.src.") else None
    modules: Any = sys.modules
    if name == "RandomCrop":
        _wrap(layer_class, "_random_crop", _crop_by_indices)
    elif name == "BatchNormalization":
        # All that its module asks of the backend's name is whether `synchronized` is allowed.
        disguised = types.SimpleNamespace(**vars(config) | {"backend": lambda: "tensorflow"})
        modules[layer_class.__module__].config = disguised
        _wrap(layer_class, "_moments", _with_masked_moments_pooled)
    elif name == "InputLayer":
        # A sparse input is made dense. The flag stays off, or Keras would expect sparse results.
        module = modules[layer_class.__module__]
        allowed = vars(module.backend) | {"SUPPORTS_SPARSE_TENSORS": True}
        module.backend = types.SimpleNamespace(**allowed)
        policies = modules["keras.src.dtype_policies.dtype_policy"]
        _wrap(policies.DTypePolicy, "convert_input", _on_dense_input)
    elif name == "UnitNormalization":
        _wrap(modules["keras.src.ops.nn"], "_normalize", _with_squares_in_float32)
    elif name == "TimeDistributed":
        loop = importlib.import_module("keras_rabbet.src.compat.time_distributed").as_one_loop
        _wrap(layer_class, "call", loop)
    elif name == "Functional":
        _wrap(layer_class, "_convert_inputs_to_tensors", _with_ids_noted)
        _wrap(modules["keras.src.ops.function"], "_build_map", _with_room_to_recurse)
    elif name == "Model":
        settings.register_classes()
        _wrap(layer_class, "export", _with_own_exporter)
        _wrap(layer_class, "save", _safe_on_all_ranks_at_once)
        _wrap(layer_class, "save_weights", _safe_on_all_ranks_at_once)
        _wrap(modules["keras.src.losses.loss"], "reduce_weighted_values", _over_the_global_batch)
        _wrap(modules["keras.src.losses.loss"].Loss, "__call__", _with_name_noted)
        optimizers = modules["keras.src.optimizers"]
        _amend_optimizer(optimizers.Optimizer)
        optimizers.Optimizer.__init_subclass__ = classmethod(_amend_optimizer)
        for optimizer in (optimizers.base_optimizer.BaseOptimizer, optimizers.LossScaleOptimizer):
            _wrap(optimizer, "apply", _on_global_gradients)
