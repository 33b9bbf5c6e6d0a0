"""Shards the data among the ranks, so that all take the same number of steps."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from keras.src import tree
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter, can_convert_arrays
from keras.src.trainers.data_adapters.data_adapter import DataAdapter
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

from keras_rabbet.src.data.adapter import DatasetAdapter, is_dataset
from keras_rabbet.src.data.arrays import batches_of
from keras_rabbet.src.parallel import job
from keras_rabbet.src.training.batches import count_samples, first_batch, with_arrays
from rabbet_kernels.ranks import ProcessGroup


class Shard(NamedTuple):
    """This rank's part of a global batch, and how many samples each rank has. A rank with none
    holds a copy of another's batch, so that it can take the same step, to no effect."""

    batch: Any
    samples: list[int]


def exchange_shards(group: ProcessGroup, model: Any, batch: Any) -> Shard | None:
    """Tells all ranks the size of this one's `batch`. None, once no rank has any samples."""
    with group.sharing_errors():
        data = with_arrays(model, batch)
        own = 0 if batch is None else count_samples(data[0] if isinstance(data, tuple) else data)
        samples = group.exchange("the next batch", own)
    if not any(samples):
        return None
    if not all(samples):
        source = next(rank for rank, count in enumerate(samples) if count)
        copy = group.exchange("copying a batch", batch if group.rank == source else None)[source]
        batch = batch if own else copy
    return Shard(batch, samples)


class ShardingAdapter(DataAdapter):
    """Yields a `Shard` on every rank for as long as any has a batch."""

    def __init__(
        self, group: ProcessGroup, model: Any, data: tuple[Any, ...], **options: Any
    ) -> None:
        self._group, self._model = group, model
        with group.sharing_errors():
            self._own = own = self._adapter(data, **options)
            dataset = getattr(own, "py_dataset", None)
            length = getattr(own, "_num_samples", getattr(dataset, "num_batches", None))
            length = getattr(own, "total_batches", length)
            facts = own.num_batches, length, getattr(dataset, "_shuffler", None)
            counts, lengths, shufflers = zip(*group.exchange("opening the data", facts))
        self._count = None if None in counts else max(counts)
        self._should_compare = job.is_sharding() and isinstance(own, PyDatasetAdapter)
        if job.is_sharding() and len(set(lengths)) > 1:
            raise ValueError(
                f"Every rank must be given all the data, but its lengths are {list(lengths)}. If "
                "each has a part of its own, use `DataParallel(auto_shard_dataset=False)`."
            )
        if job.is_sharding() and shufflers[0] is not None:  # A `BucketedDataset`.
            own.py_dataset._shuffler = shufflers[0]

    def _adapter(self, data: tuple[Any, ...], steps_per_epoch: int | None, **options: Any) -> Any:
        if is_dataset(data[0]):
            group = self._group if job.is_sharding() else None
            return DatasetAdapter(*data, steps_per_epoch=steps_per_epoch, group=group, **options)
        if job.is_sharding() and can_convert_arrays(data):  # Keras would refuse them.
            steps = steps_per_epoch and steps_per_epoch * self._group.size
            return ArrayDataAdapter(*data, steps=steps, **options)
        return data_adapters.get_data_adapter(*data, steps_per_epoch=steps_per_epoch, **options)

    @property
    def num_batches(self) -> int | None:
        return self._count

    def _own_batches(self) -> Iterator[Any]:
        # A PyDataset's workers would wait for ever for a first batch.
        return iter(()) if self._own.num_batches == 0 else batches_of(self._own)

    def get_numpy_iterator(self) -> Iterator[Shard]:
        batches = self._own_batches()
        while True:
            with self._group.sharing_errors():
                batch = next(batches, None)
            if (shard := exchange_shards(self._group, self._model, batch)) is None:
                return
            yield shard

    def first_batch(self) -> Any:
        with self._group.sharing_errors():
            batch = None if self._own.num_batches == 0 else first_batch(self._own)
        shard = exchange_shards(self._group, self._model, batch)
        if shard is None:
            raise ValueError("The model needs at least one sample, but `x` holds none.")
        return shard.batch

    def on_epoch_begin(self) -> None:
        self._own.on_epoch_begin()
        if self._should_compare and self._own.shuffle and self._count:
            self._should_compare = False
            self._warn_if_orders_differ()

    def on_epoch_end(self) -> None:
        self._own.on_epoch_end()

    def _warn_if_orders_differ(self) -> None:
        """By the labels, since the inputs may be augmented at random."""
        with self._group.sharing_errors():
            batch = self._own._standardize_batch(self._own.py_dataset[0])
            labels = tree.flatten(batch[1:2] if isinstance(batch, tuple) else ())
            seen = self._group.exchange("comparing data", [np.asarray(y).tobytes() for y in labels])
        if not self._group.rank and any(other != seen[0] for other in seen):
            warnings.warn(
                "The PyDataset's first batch differs between ranks, so some samples may be used "
                "twice and others never. If it shuffles itself, give it one seed on all ranks.",
                stacklevel=2,
            )
