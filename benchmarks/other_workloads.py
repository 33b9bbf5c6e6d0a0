"""Models unlike those of workloads.py, to show whether speed carries over.

python compare.py --workloads other_workloads.py
"""

import keras
from keras import layers
from workloads import classifier, floats, ints


def chain(shape, batch, *stack, optimizer="adam", vocabulary=None, steps=6):
    """The layers in a row, under a head of seven classes."""
    inputs = keras.Input(shape, dtype="int32" if vocabulary else "float32")
    x = inputs
    for layer in (*stack, layers.Dense(7)):
        x = layer(x)
    batches = [
        (ints(vocabulary, batch, *shape) if vocabulary else floats(batch, *shape), ints(7, batch))
        for _ in range(steps)
    ]
    return classifier(keras.Model(inputs, x), optimizer), batches


def separable():
    stack = [layers.Conv2D(24, 3, 2, "same", activation="relu")]
    for filters, size in ((44, 3), (72, 5), (100, 3)):
        stack += [
            layers.SeparableConv2D(filters, size, padding="same"),
            layers.GroupNormalization(4),
            layers.Activation("silu"),
            layers.MaxPooling2D(3, 2, "same"),
        ]
    return chain((75, 75, 3), 19, *stack, layers.GlobalAveragePooling2D(), optimizer="rmsprop")


def autoencoder():
    model = keras.Sequential(
        [
            keras.Input((48, 48, 3)),
            *(layers.Conv2D(n, 3, 2, "same", activation="relu") for n in (12, 27)),
            *(layers.Conv2DTranspose(n, 4, 2, "same", activation="relu") for n in (27, 12)),
            layers.Conv2D(3, 3, padding="same"),
        ]
    )
    model.compile("nadam", "mse")
    return model, [(x, x) for x in floats(6, 37, 48, 48, 3)]


def dilated():
    stack = [
        layers.Conv1D(40, 3, padding="causal", dilation_rate=2**i, activation="tanh")
        for i in range(5)
    ]
    return chain((500, 9), 21, *stack, layers.GlobalAveragePooling1D(), optimizer="lion")


def text_cnn():
    stack = [layers.Embedding(20_000, 100), layers.Conv1D(128, 5, activation="relu")]
    return chain((200,), 50, *stack, layers.GlobalMaxPooling1D(), vocabulary=20_000)


def bidirectional():
    stack = [
        layers.Bidirectional(layers.LSTM(50, return_sequences=True)),
        layers.Bidirectional(layers.GRU(35)),
    ]
    return chain((60, 13), 45, *stack, optimizer="adamax")


def grouped_query():
    def block(x):
        y = layers.RMSNormalization()(x)
        x = x + layers.GroupQueryAttention(24, 6, 2)(y, y, use_causal_mask=True)
        y = layers.RMSNormalization()(x)
        return x + layers.Dense(144)(layers.Dense(300, "silu")(y) * layers.Dense(300)(y))

    stack = [layers.Embedding(1_000, 144), block, block, layers.GlobalAveragePooling1D()]
    return chain((200,), 9, *stack, optimizer="adafactor", vocabulary=1_000)


def convnext():
    def block(x):
        y = layers.LayerNormalization()(layers.DepthwiseConv2D(7, padding="same")(x))
        return x + layers.Dense(48)(layers.Dense(192, "gelu")(y))

    stack = [layers.Conv2D(48, 4, 4), block, block, layers.GlobalAveragePooling2D()]
    return chain((112, 112, 3), 11, *stack, optimizer="lamb")


def lenet():
    stack = [
        *(layers.Conv2D(6, 5, activation="tanh"), layers.AveragePooling2D(2)),
        *(layers.Conv2D(16, 5, activation="tanh"), layers.AveragePooling2D(2)),
        *(layers.Flatten(), layers.Dense(120, "tanh"), layers.Dense(84, "tanh")),
    ]
    return chain((32, 32, 1), 100, *stack, optimizer="sgd", steps=20)


WORKLOADS = {
    f.__name__: f
    for f in (
        separable,
        autoencoder,
        dilated,
        text_cnn,
        bidirectional,
        grouped_query,
        convnext,
        lenet,
    )
}
