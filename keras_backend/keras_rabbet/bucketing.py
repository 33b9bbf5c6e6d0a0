"""Batches of sequences of different lengths."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from rabbet_kernels.ir.dtypes import Array


def _as_arrays(what: str, items: Any) -> list[Array]:
    """Arrays of one dtype that differ only in length."""
    arrays = [np.asarray(item) for item in _by_position(items)]
    filled = [x for x in arrays if x.shape != (0,)] or arrays  # `[]` says nothing of its items.
    for i, x in enumerate(arrays):
        if x.dtype.kind not in "biuf" or not x.ndim:
            raise ValueError(f"{what}[{i}] must be a sequence of numbers, not {x!r}.")
        if x.shape != (0,) and x.shape[1:] != filled[0].shape[1:]:
            raise ValueError(
                f"{what}[{i}] has shape {x.shape}, and another has {filled[0].shape}. "
                "Only their lengths may differ."
            )
    dtype = np.result_type(*{x.dtype for x in filled})
    return [x.reshape(len(x), *filled[0].shape[1:]).astype(dtype, copy=False) for x in arrays]


def _by_position(items: Any) -> Any:
    return items.to_numpy() if hasattr(items, "to_numpy") else items


def _padded(arrays: Sequence[Array], length: int, value: Any) -> Array:
    batch = np.full((len(arrays), length, *arrays[0].shape[1:]), value, arrays[0].dtype)
    for row, x in zip(batch, arrays):
        row[: len(x)] = x
    return batch


class BucketedDataset(keras.utils.PyDataset):
    """Groups sequences by length, and pads each to the next multiple of `bucket_width`.

    `labels` has one label for each sequence or, with `labels_per_step`, a sequence of them. That
    is inferred where the lengths tell. Labels of padded steps are 0, and get a sample weight of 0.
    With `shuffle`, each pass has a new order, which follows from `seed` or else from
    `keras.utils.set_random_seed`. Other arguments go to `PyDataset`.
    """

    def __init__(
        self,
        sequences: Any,
        labels: Any = None,
        batch_size: int = 32,
        *,
        bucket_width: int = 8,
        padding_value: float = 0,
        labels_per_step: bool | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        for name, count in (("batch_size", batch_size), ("bucket_width", bucket_width)):
            if not isinstance(count, int | np.integer) or count < 1:
                raise ValueError(f"{name} must be a whole number from 1 up, not {count!r}.")
        if not len(sequences):
            raise ValueError("There must be at least one sequence.")
        self._sequences = _as_arrays("sequences", sequences)
        self._lengths = np.array([len(x) for x in self._sequences])
        self._buckets = -(-np.maximum(self._lengths, 1) // bucket_width) * bucket_width
        self._labels = None if labels is None else self._checked(labels, labels_per_step)
        self._batch_size, self._padding_value = batch_size, padding_value
        seed = np.random.randint(2**31) if seed is None and shuffle else seed
        self._shuffler = np.random.default_rng(seed) if shuffle else None
        self._form_batches()

    def _checked(self, labels: Any, per_step: bool | None) -> Array | list[Array]:
        """A list if there is a label for each step."""
        labels = list(_by_position(labels))
        if len(labels) != len(self._lengths):
            raise ValueError(f"There are {len(self._lengths)} sequences but {len(labels)} labels.")
        shapes = [np.shape(label) for label in labels]
        misfits = [i for i, n in enumerate(self._lengths) if shapes[i][:1] != (n,)]
        if per_step is None and not misfits and len(set(self._lengths)) == 1:
            raise ValueError(
                f"Every sequence and every label has length {self._lengths[0]}, so say with "
                "`labels_per_step` whether a label belongs to a step or to a sequence."
            )
        if per_step is False or (per_step is None and len(set(shapes)) == 1):
            return np.array(labels)
        if misfits:
            i, steps = misfits[0], self._lengths[misfits[0]]
            raise ValueError(f"sequences[{i}] has {steps} steps, but labels[{i}] is {shapes[i]}.")
        return _as_arrays("labels", labels)

    def _form_batches(self) -> None:
        permute = np.arange if self._shuffler is None else self._shuffler.permutation
        order = permute(len(self._buckets))
        order = order[np.argsort(self._buckets[order], kind="stable")]
        batches = [
            bucket[start : start + self._batch_size]
            for bucket in np.split(order, np.flatnonzero(np.diff(self._buckets[order])) + 1)
            for start in range(0, len(bucket), self._batch_size)
        ]
        self._batches = [batches[i] for i in permute(len(batches))]

    def on_epoch_begin(self) -> None:
        # Not at the end, when `restore_order` has yet to see the order.
        self._form_batches()

    def __len__(self) -> int:
        return len(self._batches)

    def _inputs(self, rows: Array) -> Array:
        sequences = [self._sequences[i] for i in rows]
        return _padded(sequences, self._buckets[rows[0]], self._padding_value)

    def __getitem__(self, index: int) -> tuple[Array, ...]:
        rows = self._batches[index]
        x = self._inputs(rows)
        if not isinstance(self._labels, list):
            return (x,) if self._labels is None else (x, self._labels[rows])
        is_real = np.arange(x.shape[1]) < self._lengths[rows, None]
        return x, _padded([self._labels[i] for i in rows], x.shape[1], 0), is_real.astype("float32")

    def restore_order(self, predictions: Any) -> Any:
        """What `model.predict(self)` has just returned, in the order of the sequences."""
        places = np.argsort(np.concatenate(self._batches))

        def restore(outputs: Any) -> Array:
            if len(outputs) != len(places):
                raise ValueError(f"There are {len(places)} sequences but {len(outputs)} outputs.")
            return np.asarray(outputs)[places]

        return keras.tree.map_structure(restore, predictions)

    def predict_steps(self, model: Any) -> list[Any]:
        """For a model with an output at each step: those of each sequence, without the padding."""
        results: list[Any] = [None] * len(self._sequences)
        for rows in self._batches:
            x = self._inputs(rows)
            outputs = model.predict_on_batch(x)
            flat = keras.tree.flatten(outputs)
            if any(y.shape[:2] != x.shape[:2] for y in flat):
                raise ValueError(
                    f"Inputs of shape {x.shape} gave outputs {[y.shape for y in flat]}, which are "
                    "not one for each step. Use `restore_order(model.predict(dataset))`."
                )
            for row, i in enumerate(rows):
                steps = [y[row, : self._lengths[i]] for y in flat]
                results[i] = keras.tree.pack_sequence_as(outputs, steps)
        return results
