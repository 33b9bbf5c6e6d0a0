"""Ops on ids and class labels: embedding, one-hot and cross-entropy."""

from typing import Any

from rabbet.core.errors import shape_error
from rabbet.core.tensors import Tensor
from rabbet.nn.activations import log_softmax, peak_of, widen
from rabbet.ops.arguments import check_axis, replace_axis
from rabbet.ops.creation import cast, promote, tensor
from rabbet.ops.elementwise import exp, log, where
from rabbet.ops.indexing import check_index, gather
from rabbet.ops.reductions import positions_along
from rabbet.ops.shapes import expand_dims, squeeze
from rabbet.transforms.autodiff import with_gradient


def embedding(table: Any, ids: Any) -> Tensor:
    """The rows of `table` at `ids`. An id outside the table, or negative, raises `BoundsError`."""
    table, ids = tensor(table), tensor(ids)
    ids = ids if ids.uncast is None else ids.uncast
    rows = table.shape[check_axis("embedding", 0, table.shape)]
    advice = "Check the vocabulary, or give the table more rows (`input_dim`)."
    positions = check_index("embedding", ids, rows, wrap=False, noun="id", advice=advice)
    return gather(table, positions, axis=0)


def one_hot(labels: Any, classes: int, axis: int = -1, dtype: Any = "float32") -> Tensor:
    """A new axis with 1 at each label. A label out of range gives all zeros."""
    labels = tensor(labels)
    axis = check_axis("one_hot", axis, labels.shape, added=1)
    shape = (*labels.shape[:axis], classes, *labels.shape[axis:])
    return cast(expand_dims(labels, axis) == positions_along(shape, axis), dtype)


def label_mask(labels: Any, scores: Tensor, axis: int) -> Tensor:
    """Where in `scores` each label points. A label that is no class raises `BoundsError`."""
    op, labels = "sparse_cross_entropy", tensor(labels)
    axis = check_axis(op, axis, scores.shape)
    if labels.shape != replace_axis(scores.shape, axis):
        problem = (
            f"labels of shape {labels.shape} must be shaped as {scores.shape} less axis {axis}."
        )
        raise shape_error(op, problem)
    classes = scores.shape[axis]
    advice = (
        "Check the labels, or give the model more outputs. If this label marks positions to skip, "
        "as -100 often does, give it to Keras's loss as `ignore_class`."
    )
    positions = check_index(op, labels, classes, wrap=False, noun="label", advice=advice)
    return one_hot(cast(positions, "int32"), classes, axis, "bool")


def sparse_cross_entropy(logits: Any, labels: Any, axis: int = -1) -> Tensor:
    """The loss of each integer label. A label that is no class raises `BoundsError`."""
    logits, dtype = widen(logits)
    is_label = label_mask(labels, logits, axis)
    shifted = logits - peak_of(logits, axis)
    # Neither sum waits for the other, so they take one pass.
    chosen = where(is_label, shifted, 0).sum(axis, keepdims=True)
    log_total = log(exp(shifted).sum(axis, keepdims=True))
    loss = squeeze(log_total - chosen, axis)

    def rule(grad: Tensor) -> list[Tensor]:
        return [expand_dims(grad, axis) * (exp(shifted - log_total) - is_label)]

    return cast(with_gradient([loss], [logits], rule)[0], dtype)


def cross_entropy(logits: Any, targets: Any, axis: int = -1) -> Tensor:
    """The loss against target probabilities of the same shape."""
    logits, targets = promote(logits, targets, inexact=True)
    if logits.shape != targets.shape:
        problem = f"logits of shape {logits.shape} and targets of shape {targets.shape} must match."
        raise shape_error("cross_entropy", problem)
    logits, dtype = widen(logits)
    return cast(-(targets * log_softmax(logits, axis)).sum(axis), dtype)
