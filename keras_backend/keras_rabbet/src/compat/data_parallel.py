"""Wrappers that make the ranks of a job compute what one process would on the global batch."""

import functools
import os
from typing import Any

from keras.src.losses.loss import apply_mask

import rabbet
from keras_rabbet.src.base.files import replacing
from keras_rabbet.src.base.replica_context import replica_context
from keras_rabbet.src.compat.patching import Method


def with_masked_moments_pooled(original: Method) -> Method:
    def moments(self: Any, inputs: Any, mask: Any) -> Any:
        mean, variance = original(self, inputs, mask)
        if mask is None or not self.synchronized or replica_context.replica is None:
            return mean, variance
        is_used = rabbet.broadcast_to(rabbet.cast(mask, "bool")[..., None], inputs.shape)
        count = is_used.sum(self._reduction_axes).reshape(mean.shape)
        return replica_context.replica.moments(mean, variance, count)

    return moments


def over_the_global_batch(original: Method) -> Method:
    def reduce(
        values: Any,
        sample_weight: Any = None,
        mask: Any = None,
        reduction: str | None = "sum_over_batch_size",
        dtype: Any = None,
    ) -> Any:
        loss = original(values, sample_weight, mask, reduction, dtype)
        replica = replica_context.replica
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
            divisor = apply_mask(weights, mask, "float32", reduction).sum()
        return replica.mean(loss, divisor)

    return reduce


def on_global_gradients(original: Method) -> Method:
    @functools.wraps(original)
    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        if (replica := replica_context.replica) is None:
            return original(self, grads, trainable_variables)
        given = None if trainable_variables is None else list(trainable_variables)
        with replica.applying(grads, given or self._trainable_variables) as combined:
            return original(self, combined, given)

    return apply


def saving_atomically(original: Method) -> Method:
    """Each rank writes a file of its own and renames it, so the path is whole at any time."""

    @functools.wraps(original)
    def save(self: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        is_local = isinstance(filepath, str | os.PathLike) and "://" not in str(filepath)
        is_plain = is_local and not args and kwargs in ({}, {"overwrite": True})
        if rabbet.distributed.size() == 1 or not is_plain:
            return original(self, filepath, *args, **kwargs)
        with replacing(filepath) as draft:
            original(self, draft)

    return save
