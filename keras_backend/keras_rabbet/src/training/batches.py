"""Getting users' data into batches, and batches of outputs back into arrays."""

from typing import Any

import numpy as np
import optree
from keras.src import tree
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

from keras_rabbet.src.base.conversion import convert_to_tensor, is_kept_wide
from keras_rabbet.src.base.inputs import is_scipy_sparse
from rabbet import Tensor

_ARRAY_OR_NONE = frozenset([np.ndarray, type(None)])


def _is_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_numbers, value))
    return isinstance(value, bool | int | float | np.number | np.bool_)


def _lists_as_arrays(value: Any, parts: int) -> Any:
    if type(value) is dict:
        return {key: _lists_as_arrays(item, 1) for key, item in value.items()}
    if type(value) not in (list, tuple):
        return value
    if type(value) is list and parts == 1 and _is_numbers(value):
        return np.array(value)
    return type(value)(_lists_as_arrays(item, 1) for item in value)


def with_arrays(model: Any, data: Any) -> Any:
    """`(x, y, sample_weight)`, or its first items, with each list of numbers as an array.

    Keras would take such a list for a nest of inputs. It is one only if the model has several.
    """
    if not isinstance(data, tuple):
        return data
    declared = (getattr(model, name, None) for name in ("inputs", "outputs"))
    inputs, outputs = (len(part) if isinstance(part, list) else 1 for part in declared)
    return tuple(map(_lists_as_arrays, data, (inputs, outputs, outputs, *[1] * len(data))))


def _for_jit(x: Any) -> Any:
    """`jit` takes an array where it lies, but may narrow it, and knows no sparse one."""
    if type(x) is np.ndarray and (x.itemsize < 8 or not (x.dtype.hasobject or is_kept_wide(x))):
        return x
    return convert_to_tensor(x) if hasattr(x, "__array__") or is_scipy_sparse(x) else x


def as_batch(model: Any, data: Any) -> Any:
    """One batch as `jit` takes it, in the dtypes that `model(x)` would give it."""
    if type(data) is tuple and _ARRAY_OR_NONE.issuperset(map(type, data)):
        return (*map(_for_jit, data),)
    return optree.tree_map(_for_jit, with_arrays(model, data))


def count_samples(x: Any) -> int:
    return next((part.shape[0] for part in tree.flatten(x) if getattr(part, "shape", ())), 1)


def first_batch(adapter: Any) -> Any:
    """A look at the data that takes nothing from the first epoch."""
    if hasattr(adapter, "first_batch"):
        return adapter.first_batch()
    if isinstance(adapter, PyDatasetAdapter) and adapter.num_batches != 0:
        # Through its workers, whatever they had fetched ahead would open that epoch.
        return adapter._standardize_batch(adapter.py_dataset[0])
    for batch in adapter.get_numpy_iterator():
        return batch
    raise ValueError("The model needs at least one sample, but `x` holds none.")


def as_arrays(outputs: Any) -> Any:
    """A nest of tensors as one of read-only arrays."""
    if type(outputs) is Tensor:  # Keras's walk of a nest takes as long as a small model.
        return np.asarray(outputs)
    return tree.map_structure(np.asarray, outputs, none_is_leaf=False)


def concatenate(batches: list[Any]) -> Any:
    """Nests of per-batch outputs as one nest of arrays."""

    def join(*parts: Any) -> Any:
        if parts[0] is None:
            return None
        arrays = [np.asarray(part) for part in parts]
        return np.concatenate(arrays) if arrays[0].ndim else np.stack(arrays)

    return tree.map_structure(join, *batches)
