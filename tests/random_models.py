"""Random Keras models with unknown sizes, whose layers must compute the shapes that they declare.

    python tests/random_models.py FIRST LAST

A size that is fixed must also be declared, and a layer that suits some size must not be refused.
"""

import argparse
import math
import os
import warnings

import keras
import numpy as np
from keras import layers, ops

CONSTANTS = (2, 3, 5, 7, 12, 37, 50, 96, 97, 128, 480, 500, 1000, 2500)


def _length(x):
    return ops.shape(x)[1]


def _pad(x, amount):
    return ops.pad(x, [(0, 0), (0, amount), (0, 0)])


def _rows(x, count):
    """That many rows, by a way that owes nothing to the length of `x`."""
    return ops.sum(x, axis=1, keepdims=True) * ops.cast(ops.arange(count), x.dtype)[:, None]


def _checked(x, is_valid):
    if not is_valid:
        raise ValueError("This length will not do.")
    return x


def _chunks(x, k):
    size = max(k, 50)
    return ops.stack([ops.sum(x[:, i : i + size], 1) for i in range(0, _length(x), size)], 1)


# Functions of a (batch, length, channels) tensor and a constant.
VARYING = {
    "head": lambda x, k: x[:, :k],
    "tail": lambda x, k: x[:, -k:],
    "drop_head": lambda x, k: x[:, k:],
    "drop_tail": lambda x, k: x[:, :-k],
    "middle": lambda x, k: x[:, k : k + 3],
    "stride": lambda x, k: x[:, ::k],
    "backwards": lambda x, k: x[:, k::-2],
    "batch_head": lambda x, k: x[:k],
    "min": lambda x, k: _rows(x, min(_length(x), k)),
    "max": lambda x, k: _rows(x, max(_length(x), k)),
    "remainder": lambda x, k: _rows(x, _length(x) % k + 1),
    "quotient": lambda x, k: _rows(x, _length(x) // k + 1),
    "ceiling": lambda x, k: _rows(x, math.ceil(_length(x) / k)),
    "int": lambda x, k: _rows(x, min(int(_length(x)), k)),
    "int_quotient": lambda x, k: _rows(x, int(_length(x)) // k + 1),
    "len": lambda x, k: _rows(x, max(len(x[0]), k)),
    "numpy_min": lambda x, k: x[:, : np.minimum(_length(x), k)],
    "numpy_max": lambda x, k: _rows(x, np.maximum(_length(x), k)),
    "tensor_min": lambda x, k: x[:, : ops.minimum(_length(x), k)],
    "tensor_max": lambda x, k: _rows(x, ops.maximum(_length(x), k)),
    "pad_to_multiple": lambda x, k: _pad(x, -_length(x) % k),
    "pad_to_at_least": lambda x, k: _pad(x, max(k - _length(x), 0)),
    "if_greater": lambda x, k: _rows(x, 2 if _length(x) > k else 3),
    "if_equal": lambda x, k: _rows(x, 2 if _length(x) == k else 3),
    "if_between": lambda x, k: _rows(x, 2 if k <= _length(x) < k + 2 else 3),
    "if_sliced_equal": lambda x, k: _rows(x, 2 if _length(x[:, 1:]) == k else 3),
    "if_area": lambda x, k: _rows(x, 2 if _length(x) * x.shape[2] == k * x.shape[2] else 3),
    "if_batch": lambda x, k: _rows(x, 2 if _length(x) > x.shape[0] else 3),
    "top_k": lambda x, k: ops.swapaxes(
        ops.top_k(ops.swapaxes(x, 1, 2), min(_length(x), k))[0], 1, 2
    ),
    "split_first": lambda x, k: ops.split(x, [k], axis=1)[0],
    "split_last": lambda x, k: ops.split(x, [k], axis=1)[1],
    "pool": lambda x, k: ops.max_pool(x, k, k, "same"),
    "valid_pool": lambda x, k: ops.average_pool(x, k, k)[:, :2],
    "windows": lambda x, k: ops.mean(ops.reshape(x, (ops.shape(x)[0], -1, k, x.shape[2])), 2),
    "chunks": _chunks,
    "causal": lambda x, k: ops.tril(ops.ones((_length(x[:, :k]),) * 2)) @ x[:, :k],
    "numpy_mask": lambda x, k: (np.tri(_length(x), dtype="float32")[:3] @ x)[:, :k],
    "short_table": lambda x, k: (x + ops.ones((k + 4, 1))[: _length(x)])[:, k:],
    "minus_item": lambda x, k: (x - x[:, k, None])[:, : k + 2],
    "at_least": lambda x, k: _checked(x, _length(x) >= k)[:, : k + 1],
    "at_most": lambda x, k: _checked(x, _length(x) <= k)[:, k - 1 :],
    "multiple": lambda x, k: _checked(x, _length(x) % k == 0)[:, : 2 * k],
}
FIXED_LENGTH = {
    "first": lambda x, k: x[:, :1],
    "last": lambda x, k: x[:, -1][:, None],
    "item": lambda x, k: x[:, k][:, None],
    "pad_or_crop": lambda x, k: _pad(x[:, :k], k - min(_length(x), k)),
    "pad_then_crop": lambda x, k: _pad(x, k)[:, :k],
    "pad_by_int": lambda x, k: _pad(x, k - int(_length(x))),
    "pad_by_tensor": lambda x, k: _pad(x, ops.maximum(k - _length(x), 0))[:, :k],
    "resize": lambda x, k: ops.image.resize(x[:, :, None], (k, 1))[:, :, 0],
    "cancel": lambda x, k: _rows(x, _length(x) - _length(x) + k),
    "gram": lambda x, k: ops.einsum("nti,ntj->nij", x, x),
    "reshape": lambda x, k: ops.reshape(x, (ops.shape(x)[0], k, x.shape[2])),
    "table": lambda x, k: x + ops.ones((k, 1)),
    "take": lambda x, k: ops.take(x, np.zeros(k, "int32"), axis=1),
    "exactly": lambda x, k: _checked(x, _length(x) == k),
}
BUILT_IN = (
    lambda k: layers.Dense(k),
    lambda k: layers.Conv1D(2, k, strides=k - 1),
    lambda k: layers.Conv1D(2, k, padding="causal"),
    lambda k: layers.Conv1DTranspose(2, k, strides=2),
    lambda k: layers.MaxPooling1D(k, padding="same"),
    lambda k: layers.AveragePooling1D(k),
    lambda k: layers.GlobalAveragePooling1D(keepdims=True),
    lambda k: layers.Cropping1D((k, 1)),
    lambda k: layers.ZeroPadding1D(k),
    lambda k: layers.UpSampling1D(2),
    lambda k: layers.Reshape((-1, 1)),
    lambda k: layers.LayerNormalization(),
)


class Custom(layers.Layer):
    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function

    def call(self, x):
        return self.function(x)


def _pick(rng, items):
    return items[rng.integers(len(items))]


def _add_layer(rng, x, k):
    """The output of one more layer, or `x` if the layer does not suit its known length."""
    name = _pick(rng, [*VARYING, *FIXED_LENGTH, *["built_in"] * 12])
    if name == "built_in":
        layer = _pick(rng, BUILT_IN)(k % 3 + 2)
    else:
        function = (VARYING | FIXED_LENGTH)[name]
        kind = _pick(rng, [Custom, layers.Lambda])
        layer = kind(lambda x: function(x, k), name=keras.src.utils.naming.auto_name(f"{name}_{k}"))
    try:
        y = layer(x)
    except Exception:
        if x.shape[1] is None:
            raise
        return x
    assert y.shape[2] is not None, f"{layer.name} lost its channels"
    assert y.shape[1] is not None or name not in FIXED_LENGTH, f"{layer.name} lost its length"
    return y


def _assert_fit(symbolic, computed):
    for declared, y in zip(symbolic, computed, strict=True):
        pairs = zip(declared.shape, y.shape, strict=True)
        name = declared._keras_history.operation.name
        assert all(a in (None, b) for a, b in pairs), f"{name}: {declared.shape} is not {y.shape}"


def _check_one(seed):
    rng = np.random.default_rng(seed)
    constants = [_pick(rng, CONSTANTS) for _ in range(rng.integers(1, 4))]
    batch = _pick(rng, [None, None, None, 2])
    chain = [keras.Input((None, rng.integers(1, 4)), batch_size=batch)]
    for k in constants:
        if (y := _add_layer(rng, chain[-1], k)) is not chain[-1] and 0 not in y.shape:
            chain.append(y)

    whole = None
    near = [n for k in constants for n in (k - 1, k, k + 1, k + 2, 2 * k)]
    for length in sorted({1, int(rng.integers(2, 30)), *near}):
        computed = [ops.ones((batch or rng.integers(1, 4), length, chain[0].shape[2]))]
        for y in chain[1:]:
            if not computed[-1].size:  # An unknown size is taken to be 1 or more.
                break
            try:
                computed.append(y._keras_history.operation(computed[-1]))
            except (ValueError, IndexError):
                break
        _assert_fit(chain[: len(computed)], computed)
        if len(computed) == len(chain) > 1 and (whole is None or rng.random() < 0.3):
            whole = computed[0]
    if whole is not None:
        model = keras.Model(chain[0], chain[1:])
        for outputs in (model(whole), model.predict(whole, verbose=0)):
            _assert_fit(chain[1:], keras.tree.flatten(outputs))


def check(seeds):
    for seed in seeds:
        try:
            with warnings.catch_warnings(action="ignore"):
                _check_one(seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error}") from error


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    args = parser.parse_args()
    os.environ.setdefault("RABBET_EXECUTOR", "numpy")  # Shapes are settled before any C is made.
    for start in range(args.first, args.last, 100):
        seeds = range(start, min(start + 100, args.last))
        check(seeds)
        print(f"{seeds.stop - args.first} models compute what they declare", flush=True)


if __name__ == "__main__":
    main()
