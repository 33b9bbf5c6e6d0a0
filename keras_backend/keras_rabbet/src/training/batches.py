"""Getting users' data into batches, and batches of outputs back into arrays."""

import itertools
from typing import Any

import numpy as np
import optree
from keras.src import tree
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

from keras_rabbet.src.base.conversion import is_kept_wide
from keras_rabbet.src.base.inputs import is_scipy_sparse
from keras_rabbet.src.base.strings import (
    Strings,
    as_strings,
    is_pandas,
    is_text,
    is_tuple_of_strings,
    with_odd_bytes_placed,
)
from keras_rabbet.src.ops.strings import convert_to_tensor
from rabbet import Tensor
from rabbet.ops.creation import as_numbers
from rabbet_kernels.ir.dtypes import NAMES

_BOXED = ("category", "object")  # Keras refuses a Series of these dtypes, even of numbers.


def _is_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_numbers, value))
    return isinstance(value, bool | int | float | np.number | np.bool_)


def _as_strings(value: Any, name: str) -> Strings:
    return (
        value
        if isinstance(value, Strings)
        else with_odd_bytes_placed(as_strings(value, name), name)
    )


def _as_arrays(value: Any, parts: int, name: str) -> Any:
    if is_pandas(value, "DataFrame") and is_text(value):
        is_one_array = parts == 1 and all(is_text(column) for _, column in value.items())
        value = value if is_one_array else dict(value.items())
    if type(value) is dict:
        return {key: _as_arrays(item, 1, f"{name}[{key!r}]") for key, item in value.items()}
    if type(value) is list and parts == 1 and _is_numbers(value):
        return np.array(value)
    if is_pandas(value, "Series") and (value.dtype.name in _BOXED or is_text(value)):
        column = np.asarray(value)[:, None]  # The shape that Keras gives any other Series.
        return _as_strings(column, name) if is_text(value) else as_numbers(column)
    if (hasattr(value, "__array__") or (type(value) in (list, tuple) and parts == 1)) and is_text(
        value
    ):
        return _as_strings(value, name)
    if type(value) in (list, tuple):
        return type(value)(_as_arrays(item, 1, f"{name}[{i}]") for i, item in enumerate(value))
    return value


def with_arrays(model: Any, data: Any) -> Any:
    """`(x, y, sample_weight)`, or its first items, with each list of numbers as an array, and with
    text as `Strings`.

    Keras would take a list for a nest of inputs. It is one only if the model has several.
    """
    if _is_plain_batch(data):
        return data
    if not isinstance(data, tuple) or is_tuple_of_strings(data):
        return _as_arrays(data, _count(model, "inputs"), "x") if holds_text(data) else data
    inputs, outputs = _count(model, "inputs"), _count(model, "outputs")
    names = itertools.chain(("x", "y", "sample_weight"), itertools.repeat("The batch"))
    return tuple(map(_as_arrays, data, (inputs, outputs, outputs, *[1] * len(data)), names))


def _count(model: Any, ends: str) -> int:
    declared = getattr(model, ends, None)
    return len(declared) if isinstance(declared, list) else 1


def holds_text(nest: Any) -> bool:
    return any(type(x) is not Tensor and is_text(x) for x in optree.tree_leaves(nest))


def _for_jit(x: Any) -> Any:
    """`jit` takes an array where it lies, but may narrow it, and knows no sparse one."""
    if type(x) is np.ndarray and (x.itemsize < 8 or not (x.dtype.hasobject or is_kept_wide(x))):
        return x
    return convert_to_tensor(x) if hasattr(x, "__array__") or is_scipy_sparse(x) else x


def _is_plain(x: Any) -> bool:
    return x is None or (type(x) is np.ndarray and x.dtype in NAMES)


def _is_plain_batch(data: Any) -> bool:
    return type(data) is tuple and all(map(_is_plain, data))


def as_batch(model: Any, data: Any) -> Any:
    """One batch as `jit` takes it, in the dtypes that `model(x)` would give it."""
    if _is_plain(data):
        return _for_jit(data)
    if _is_plain_batch(data):
        return (*map(_for_jit, data),)
    return optree.tree_map(_for_jit, with_arrays(model, data))


def as_tensors(model: Any, x: Any) -> Any:
    """A model's inputs, with text among them, as Keras wants them in a call."""
    if isinstance(x, dict) and isinstance(declared := vars(model).get("_inputs_struct"), dict):
        x = {key: item for key, item in x.items() if key in declared}  # As Keras would, later.
    return optree.tree_map(convert_to_tensor, with_arrays(model, (x,))[0])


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
