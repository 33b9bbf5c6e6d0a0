"""Rabbet's C executor against the machine's limits, and how its costs grow.

    python limits.py [rates peak narrow threads requests growth context tables parallel]

Each comparison alternates its two sides within one run, since the machine may be noisy.
"""

import ctypes
import functools
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from timeit import timeit

import numpy as np
from children import in_child
from timing import alternating, timed

HEAVY = ("resnet50", "encoder", "long_context", "text_cnn")

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape, dtype="float32")


def flop_rates():
    import threadpoolctl

    import rabbet

    a, b = floats(1024, 1024), floats(1024, 1024)
    product = rabbet.jit(rabbet.matmul)
    jobs = {
        "OpenBLAS, 1024 x 1024": (2**31, lambda: a @ b),
        "matmul": (2**31, lambda: product(a, b)),
    }
    for side, channels in ((32, 16), (16, 32), (8, 64)):
        args = (*floats(2, 64, side, side, channels), floats(3, 3, channels, channels))

        def total(x, grad, kernel):
            return (rabbet.nn.conv(x, kernel, padding="same") * grad).sum()

        passes = {"forward": 1, "input gradient": 0, "kernel gradient": 2}
        for name, argument in passes.items():
            run = rabbet.jit(rabbet.grad(total, argument))
            flops = 18 * args[0].size * channels
            jobs[f"conv {side} x {side} x {channels}, {name}"] = flops, lambda r=run, a=args: r(*a)
    found = np.array([flops for flops, _ in jobs.values()]) / timed(*(j for _, j in jobs.values()))
    (blas,) = (pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")
    return dict(zip(jobs, found)), blas


def rates():
    # Some machines set these for the sake of older builds. They slow a current OpenBLAS down.
    found, blas = in_child(flop_rates, OPENBLAS_CORETYPE=None, OPENBLAS_L2_SIZE=None)
    print("OpenBLAS {version}, with {architecture} kernels on {num_threads} threads".format(**blas))
    reference = next(iter(found.values()))
    for name, rate in found.items():
        print(f"{name:40}{rate / 1e9:7.1f} GFLOP/s {rate / reference:6.0%}")


# Independent multiply-adds in registers, as many as keep every unit busy.
PEAK_SOURCE = """
typedef float Vector __attribute__((vector_size(BYTES)));
float multiply_add(long count, float factor) {
    Vector sums[12], total = {0};
    for (int i = 0; i < 12; i++) sums[i] = total + (float)i;
    while (count--) {
        _Pragma("GCC unroll 12") for (int i = 0; i < 12; i++) sums[i] = sums[i] * factor + 1;
    }
    for (int i = 0; i < 12; i++) total += sums[i];
    float sum = 0;
    for (int i = 0; i < BYTES / 4; i++) sum += total[i];
    return sum;
}
"""


def peak_job():
    """The flops of a job that does nothing but multiply and add on every core, and the job."""
    from rabbet.runtime import devices

    target, count = devices.cpu().target, 1 << 24
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-shared", "-fPIC", f"-DBYTES={target.vector_bytes}"]
        command = ["cc", *flags, "-x", "c", "-", "-o", f"{folder}/peak.so"]
        subprocess.run(command, input=PEAK_SOURCE, text=True, check=True)
        function = ctypes.CDLL(f"{folder}/peak.so").multiply_add
    function.argtypes, pool = [ctypes.c_long, ctypes.c_float], ThreadPoolExecutor(target.threads)
    flops = target.threads * count * 12 * 2 * target.vector_bytes // 4
    return flops, lambda: list(pool.map(function, *zip(*[(count, 0.5)] * target.threads)))


def heavy_steps(name, policy="float32"):
    """A training step of a heavy model, and a prediction."""
    import heavy
    import keras

    keras.config.set_dtype_policy(policy)
    keras.utils.set_random_seed(0)
    model, ((x, y), *_) = heavy.WORKLOADS[name]()
    return lambda: model.train_on_batch(x, y), lambda: model.predict_on_batch(x)


def shares_of_peak(name):
    """The peak, and a heavy model's rates in training and in prediction."""
    from rabbet.runtime.stopwatch import measure

    def with_flops(job):
        job()
        timings = measure(job).timings
        products = (t for t in timings if t.work.kernel not in ("element-wise", "reduction"))
        return sum(t.work.flops * t.launches for t in products), job

    flops, jobs = zip(peak_job(), *map(with_flops, heavy_steps(name)))
    return flops / timed(*jobs)


def peak():
    for name in HEAVY:
        most, fit, predict = in_child(shares_of_peak, name) / 1e9
        print(
            f"{name:13} of a peak of {most:.0f} GFLOP/s, training has {fit:.0f} ({fit / most:.0%})",
            f"and prediction {predict:.0f} ({predict / most:.0%})",
        )


def mixed_time_ratios(name):
    plain, mixed = timed(*heavy_steps(name), *heavy_steps(name, "mixed_bfloat16")).reshape(2, 2)
    return mixed / plain


def int8_seconds():
    import served

    (plain, sample, batch), (quantized, *_) = served.minilm(), served.minilm()
    quantized.quantize("int8")
    x = served.ids(30_522, sample.size * batch).reshape(batch, -1)
    return timed(lambda: plain.predict_on_batch(x), lambda: quantized.predict_on_batch(x))


def narrow():
    for name in HEAVY:
        fit, predict = in_child(mixed_time_ratios, name)
        print(f"{name:13} mixed_bfloat16 / float32: training {fit:.2f}, prediction {predict:.2f}")
    plain, quantized = in_child(int8_seconds) * 1e3
    print(f"minilm: {plain:.0f} ms in float32, {quantized:.0f} in int8: {plain / quantized:.2f} x")


@functools.cache
def training(name):
    import keras
    from workloads import WORKLOADS

    keras.utils.set_random_seed(0)
    model, batches = WORKLOADS[name]()
    model.train_on_batch(*batches[1])
    return model, batches[0]


def step_seconds(name):
    model, batch = training(name)
    return timeit(lambda: model.train_on_batch(*batch), number=1)


def weights(name):
    return b"".join(w.tobytes() for w in training(name)[0].get_weights())


def worker(count):
    """A process that stays, so that it can take turns with others step by step."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_threads, (count,))


def set_threads(count):
    os.environ["RABBET_NUM_THREADS"] = str(count)


def threads():
    """Two unrelated processes show how much of a second core the machine gives."""

    def speed(name, *processes):
        steps = [process.submit(step_seconds, name) for process in processes]
        return sum(1 / step.result() for step in steps)

    with worker(1) as one, worker(2) as two, worker(1) as left, worker(1) as right:
        for name in ("resnet20", "transformer"):
            turns = (two,), (one,), (left, right)
            speeds = np.array([[speed(name, *turn) for turn in turns] for _ in range(150)])
            threaded, _, unrelated = np.median(speeds / speeds[:, [1]], 0)
            is_same = one.submit(weights, name).result() == two.submit(weights, name).result()
            print(
                f"{name:12} two threads are {threaded:.2f} times as fast, with",
                f"{'identical' if is_same else 'DIFFERENT'} weights.",
                f"Two processes do {unrelated:.2f} times the work",
            )


def request_rates():
    import served

    model, x, _ = served.mobilenet()
    model.predict_on_batch(x)

    def rate(count):
        with ThreadPoolExecutor(count) as pool:
            return 60 / timeit(lambda: list(pool.map(model.predict_on_batch, [x] * 60)), number=1)

    return alternating(lambda: rate(1), lambda: rate(2), rounds=9)


def requests():
    for setting in ("1", "2"):
        one, two = in_child(request_rates, RABBET_NUM_THREADS=setting)
        print(
            f"mobilenet, RABBET_NUM_THREADS={setting}: {one:.0f} a second from one thread,",
            f"{two:.0f} from two: {two / one:.2f} x",
        )


def fitting(name, batch, steps, length=None):
    import keras
    from workloads import WORKLOADS, classifier

    model, batches = WORKLOADS[name]()
    x, y = (np.resize(part, (batch * steps, *part.shape[1:])) for part in batches[0])
    if name == "lstm":
        model = classifier(keras.Sequential([keras.Input((None,), dtype="int32"), *model.layers]))
        x = np.resize(x, (len(x), length))
    model.fit(x, y, batch, verbose=0)
    return lambda: model.fit(x, y, batch, verbose=0)


def peak_memory(*size):
    fitting(*size)()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def time_ratio(*sizes):
    """Ten small epochs, then a large one. The machine's speed changes from second to second."""
    small, large = (fitting(*size) for size in sizes)
    pairs = [(timeit(small, number=10) / 10, timeit(large, number=1)) for _ in range(15)]
    return statistics.median(long / short for short, long in pairs)


def growth():
    cases = {
        "batch": (("convnet", 128, 2), ("convnet", 1280, 2)),
        "samples": (("mlp", 32, 200), ("mlp", 32, 2000)),
        "LSTM length": (("lstm", 32, 2, 100), ("lstm", 32, 2, 1000)),
    }
    for name, sizes in cases.items():
        small, large = (in_child(peak_memory, *size) for size in sizes)
        print(
            f"ten times the {name:12} costs {in_child(time_ratio, *sizes):.1f} x the time,",
            f"{large / small:.1f} x the memory",
        )


def long_step(length):
    """The seconds of a causal transformer's step, and the process's peak memory in MB."""
    import heavy
    import keras

    inputs, x = heavy.transformer(length, 2, 256, 4, 256, is_causal=True)
    model = heavy.classifier(keras.Model(inputs, keras.layers.Dense(256)(x)))
    ids = heavy.ints(256, 1, length)
    model.train_on_batch(ids, ids)
    step = timeit(lambda: model.train_on_batch(ids, ids), number=1)
    return step, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def context():
    for length in (2048, 4096, 8192, 16384):
        step, memory = in_child(long_step, length)
        print(f"causal transformer, length {length:6,}: {step:5.2f} s a step, {memory:5,.0f} MB")


def tables():
    import keras

    def epoch(rows):
        model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(rows, 64)])
        model.compile("adagrad", "mse")
        ids, targets = rng.integers(0, rows, 256 * 200), floats(256 * 200, 64)
        return lambda: model.fit(ids, targets, 256, verbose=0)

    small, large = timed(epoch(20_000), epoch(2_000_000)) * 1e3 / 200
    print(
        f"Adagrad: {small:.3f} ms on 20,000 rows, {large:.3f} on 2,000,000: {large / small:.2f} x"
    )


def stepping(name, rows=None):
    """The seconds of a step of `fit`, and the bytes that a rank sends in one."""
    import keras
    import workloads

    from rabbet_kernels import ranks

    keras.distribution.initialize()
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    model, batches = workloads.WORKLOADS[name](*([rows] if rows else []))
    x, y = (np.concatenate(part * 2 * ranks.group.size) for part in zip(*batches))
    epochs, steps = [], 2 * len(batches)
    for _ in range(5):
        start = time.perf_counter()
        model.fit(x, y, len(batches[0][0]), verbose=0)
        epochs.append(time.perf_counter() - start)
    before = ranks.group.bytes_sent
    model.train_on_batch(*batches[0])
    return statistics.median(epochs[1:]) / steps, ranks.group.bytes_sent - before


def parallel():
    def job(ranks, *args):
        return lambda: in_child(stepping, *args, ranks=ranks, RABBET_NUM_THREADS="1")

    (one, _), (two, sent) = alternating(job(1, "resnet20"), job(2, "resnet20"))
    print(f"resnet20: two ranks take {2 * one / two:.2f} times the samples a second of one")
    print(f"resnet20: a rank sends {sent:,.0f} bytes a step")
    for name in ("mobilenet", "transformer"):
        print(f"{name}: a rank sends {job(2, name)()[1]:,} bytes a step")
    for rows in (200_000, 2_000_000):
        print(f"recommender, {rows:,} users: {job(2, 'recommender', rows)()[1]:,} bytes a step")


if __name__ == "__main__":
    os.environ.update(
        KERAS_BACKEND="rabbet", KERAS_ALLOW_UNOFFICIAL_BACKEND="1", RABBET_EXECUTOR="c"
    )
    parts = {
        part.__name__: part
        for part in (rates, peak, narrow, threads, requests, growth, context, tables, parallel)
    }
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
