"""What happens on each rank in situations that have no twin on one process."""

import contextlib
import io
import warnings
from pathlib import Path

import keras
import numpy as np
import optree
import pytest
from keras import layers

import rabbet
from keras_backend.parallel.trainings import QUIET, Sentences, X, Y, dense, tagger
from rabbet.distributed import all_reduce, broadcast, rank, size
from rabbet.runtime import devices
from rabbet_kernels import ranks


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return error


def state(model):
    variables = (*model.variables, *model.optimizer.variables, *model.metrics_variables)
    return [variable.numpy() for variable in variables]


def collectives():
    x = np.arange(40, dtype="float32").reshape(5, 8) * (rank() + 1)

    def compute(x):
        nest = {"x": x.T, "half": x.astype("float16"), "count": rank(), "flag": rank() == 0}
        slope = rabbet.grad(lambda x: (all_reduce(x) * (rank() + 1)).sum())(x)
        others = [all_reduce(x, op) for op in ("mean", "max", "min")]
        return all_reduce(nest), others, broadcast(nest, root=size() - 1), slope

    compiled = rabbet.jit(compute)
    return compute(rabbet.tensor(x)), *(compiled(x) for _ in range(3))


class NarrowWorld:
    """Refuses a message past the limit, as Open MPI does past 2 GiB. It pickles nothing itself."""

    def __init__(self, world):
        self._world = world

    def __getattr__(self, name):
        def call(*args):
            buffers = [x for x in optree.tree_leaves(args) if isinstance(x, np.ndarray)]
            assert buffers and max(x.nbytes for x in buffers) <= ranks.MAX_MESSAGE_BYTES
            return getattr(self._world, name)(*args)

        return call


def in_pieces():
    def fail():
        with group.sharing_errors():
            assert rank() == 0, "long " * 99
            group.barrier("nothing")

    group = ranks.group
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranks, "MAX_MESSAGE_BYTES", 50)
        patch.setattr(group, "_world", NarrowWorld(group._world))
        gathered = [group.all_gather(np.arange(n, dtype="int16") + rank()) for n in (0, 3, 20, 99)]
        return collectives(), gathered, group.exchange("", [*range(99 * rank())]), error_of(fail)


def placement():
    gpu = devices.choose().gpu
    where = gpu.describe()["device"][:5] if gpu else devices.cpu().describe()["device"]
    return where, bool(gpu and "all_reduce" in gpu.kernels), keras.distribution.list_devices()


def bad_id():
    """The last rank but two, so rank 5 of 8, meets it between two collectives."""
    norm = layers.BatchNormalization(synchronized=True)
    model, culprit = tagger(keras.optimizers.Adagrad(0.5), norm, layers.Dropout(0.1)), size() - 3
    ids = np.random.default_rng(0).integers(1, 40, (size() * 8, 6))
    given = {"batch_size": 4, "shuffle": False, **QUIET}
    losses = model.fit(ids, ids % 3, epochs=4, **given).history["loss"]
    before, errors = state(model), []
    for column, value in ((0, 5000), (1, 3)):
        batch = [ids[:4].copy(), ids[:4] % 3]
        if rank() == culprit % size():
            batch[column][2, 3] = value
        errors.append(error_of(model.train_on_batch, *batch))
    after = state(model)
    ids[4 * (culprit % size()), 0] = -7
    errors += [error_of(model.fit, ids, ids % 3, **given), error_of(model.predict, ids, 4, 0)]
    return (
        losses,
        errors,
        before,
        after,
        model.get_weights(),
        model.train_on_batch(ids[-4:], ids[-4:] % 3),
    )


def bytes_per_step():
    sent = []
    for rows in (5000, 200_000):
        model, (ids, labels) = tagger("adam", rows=rows), Sentences(1)[rank()]
        model.train_on_batch(ids, labels)
        before = ranks.group.bytes_sent
        model.train_on_batch(ids, labels)
        sent.append(ranks.group.bytes_sent - before)
    return sent


def dropout():
    class Noisy(layers.Dropout):
        def call(self, x):
            return super().call(x, training=True)

    model = keras.Sequential([keras.Input((64,)), Noisy(0.5, seed=1)])
    return model.predict(np.ones((size(), 64)), batch_size=1, **QUIET)


def unsynchronized_statistics():
    model = dense(layers.BatchNormalization(momentum=0.5), layers.Dropout(0.5))
    model.compile("adam", "mse")
    model.fit(X, Y, batch_size=4, epochs=2, **QUIET)
    return state(model)


class TwoWays(keras.Model):
    def __init__(self):
        super().__init__()
        self.short, self.long = layers.Embedding(500, 2), layers.Embedding(500, 2)

    def call(self, ids):
        return (self.long if ids.shape[1] > 3 else self.short)(ids).mean(1)


def own_data_and_a_late_layer():
    """Rank r has r + 2 batches, and only rank 1 has one that is long."""
    lengths = [5 if (rank(), i) == (1, 1) else 2 for i in range(rank() + 2)]
    batches = [(np.full((2, n), 7), np.ones((2, 2))) for n in lengths]
    model = TwoWays()
    model.compile(keras.optimizers.SGD(0.5, momentum=0.1), "mse")
    refusal = error_of(model.fit, (batch for batch in batches), shuffle=False, **QUIET)
    with keras.distribution.DataParallel(auto_shard_dataset=False).scope():
        model.fit((batch for batch in batches), shuffle=False, **QUIET)
        own = model.predict(np.zeros((rank() + 1, 2)), **QUIET)
    return refusal, state(model), int(model.optimizer.iterations), len(own), len(model.weights)


def mistakes():
    wider, other = (
        dense(layers.Dense(3 + rank())),
        dense(layers.Activation(["relu", "elu"][rank() % 2])),
    )
    model = dense()
    for each in (wider, other, model):
        each.compile("sgd", "mse")

    class Broken(Sentences):
        def __getitem__(self, index):
            if index == 3:
                raise OSError("The file is gone.")
            return X[:4], Y[:4]

    return [
        error_of(wider.fit, X, Y, **QUIET),
        error_of(other.fit, X, Y, **QUIET),
        error_of(model.fit, X[rank() :], Y[rank() :], **QUIET),
        error_of(model.fit, Broken(1), shuffle=False, **QUIET),
        error_of(model.train_on_batch, X[:, rank() :], Y),
        error_of(all_reduce, np.ones(1 + rank())),
    ]


def shuffled_apart():
    class Shuffled(Sentences):
        def __getitem__(self, index):
            return X[:4], Y[rank() :][:4]

    model = dense()
    model.compile("sgd", "mse")
    with warnings.catch_warnings(record=True) as caught:
        model.fit(Shuffled(1), **QUIET)
    return [str(warning.message) for warning in caught]


def output():
    model, stop = dense(), keras.callbacks.LambdaCallback()
    model.compile("sgd", "mse")
    stop.on_epoch_end = lambda epoch, _: setattr(model, "stop_training", rank() == epoch == 1)
    hooks = [
        keras.callbacks.ModelCheckpoint(f"best-{rank()}.keras"),
        keras.callbacks.CSVLogger(f"log-{rank()}.csv"),
        keras.callbacks.LearningRateScheduler(lambda _: 0.1, verbose=1),
    ]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        history = model.fit(X, Y, epochs=5, callbacks=[*hooks, stop])
    model.save("shared.keras")
    loaded = keras.saving.load_model("shared.keras")
    all_reduce(0)
    files = sorted(path.name for path in Path().iterdir() if path.suffix != ".pkl")
    return printed.getvalue(), files, history.epoch, loaded.get_weights(), model.get_weights()
