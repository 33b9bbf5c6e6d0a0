"""The nine benchmark models with every kind of layer kept, at small, odd sizes."""

import keras
from keras import layers

from keras_models import floats, ints


def pool_dense():
    pool = layers.AveragePooling2D(2, strides=1, padding="same")
    model = keras.Sequential([keras.Input((7, 5, 3)), pool, layers.Flatten(), layers.Dense(43)])
    return model, [(floats(7, 7, 5, 3), ints(43, 7))]


def mlp():
    hidden = [layers.Dense(41, "relu"), layers.Dropout(0.2), layers.Dense(39, "relu")]
    model = keras.Sequential([keras.Input((23,)), *hidden, layers.Dense(10)])
    return model, [(floats(29, 23), ints(10, 29))]


def convnet():
    blocks = [layers.Conv2D(5, 3, activation="relu"), layers.MaxPooling2D()]
    blocks += [layers.Conv2D(7, 3, activation="relu"), layers.MaxPooling2D()]
    head = [layers.Flatten(), layers.Dropout(0.5), layers.Dense(10)]
    return keras.Sequential([keras.Input((15, 14, 1)), *blocks, *head]), [
        (floats(11, 15, 14, 1), ints(10, 11))
    ]


def _normalized(convolution, x):
    return layers.BatchNormalization()(convolution(x))


def _conv(filters, size, strides=1):
    return layers.Conv2D(filters, size, strides, "same", use_bias=False)


def _image_classifier(inputs, x):
    model = keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))
    return model, [(floats(5, *inputs.shape[1:]), ints(10, 5))]


def resnet20():
    inputs = keras.Input((9, 7, 3))
    x = layers.ReLU()(_normalized(_conv(5, 3), inputs))
    for filters, strides in ((5, 1), (7, 2)):
        y = _normalized(
            _conv(filters, 3), layers.ReLU()(_normalized(_conv(filters, 3, strides), x))
        )
        x = layers.ReLU()(y + (_normalized(_conv(filters, 1, strides), x) if strides > 1 else x))
    return _image_classifier(inputs, x)


def mobilenet():
    inputs = keras.Input((13, 11, 3))
    x = layers.ReLU(6)(_normalized(_conv(5, 3, 2), inputs))
    for strides in (1, 2):
        y = layers.ReLU(6)(_normalized(_conv(11, 1), x))
        y = layers.ZeroPadding2D(((0, 1), (1, 1)))(y) if strides > 1 else y
        depthwise = layers.DepthwiseConv2D(
            3, strides, "valid" if strides > 1 else "same", use_bias=False
        )
        y = _normalized(_conv(5, 1), layers.ReLU(6)(_normalized(depthwise, y)))
        x = y if strides > 1 else layers.Add()([x, y])
    return _image_classifier(inputs, x)


def lstm():
    stack = [layers.Embedding(37, 9), layers.LSTM(21), layers.Dense(2)]
    return keras.Sequential([keras.Input((5,), dtype="int32"), *stack]), [
        (ints(37, 13, 5), ints(2, 13))
    ]


def transformer():
    inputs = keras.Input((9,), dtype="int32")
    x = layers.Embedding(31, 14)(inputs)
    y = layers.LayerNormalization()(x)
    x = x + layers.MultiHeadAttention(3, 5)(y, y, use_causal_mask=True)
    y = layers.Dense(19, "gelu")(layers.LayerNormalization()(x))
    x = x + layers.Dropout(0.1)(layers.Dense(14)(y))
    return keras.Model(inputs, layers.Dense(31)(x)), [(ints(31, 5, 9), ints(31, 5, 9)[::-1])]


def recommender():
    pairs = keras.Input((2,), dtype="int32")
    users, items = layers.Embedding(101, 7)(pairs[:, 0]), layers.Embedding(53, 7)(pairs[:, 1])
    model = keras.Model(pairs, keras.ops.sum(users * items, axis=-1, keepdims=True))
    return model, [(ints(53, 151, 2), floats(151, 1))]


def buckets():
    stack = [layers.Embedding(5, 9, mask_zero=True), layers.GRU(21), layers.Dense(2)]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *stack])
    return model, [(ints(5, 13, length), ints(2, 13)) for length in (3, 6)]


WORKLOADS = [pool_dense, mlp, convnet, resnet20, mobilenet, lstm, transformer, recommender, buckets]
