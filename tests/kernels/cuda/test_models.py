"""Whole Keras steps on the GPU, against the NumPy executor."""

import itertools
import runpy
from pathlib import Path

import keras
import numpy as np
import pytest

import rabbet
import small_workloads
from emulation import nvrtc
from helpers import normal
from rabbet.compiler.pipeline import compile_graph
from rabbet.runtime import devices
from rabbet_kernels.cuda.launch import NVRTC_OPTIONS, Launch, module_source
from rabbet_kernels.ir.plan import Call, walk

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("gpu")]

BENCHMARKS = runpy.run_path(Path(__file__).parents[3] / "benchmarks/workloads.py")["WORKLOADS"]


def on_both_executors(monkeypatch, build, train):
    """How `train(*build())` changes the weights: on the GPU, and on NumPy."""
    changes = []
    for executor in ("cuda", "numpy"):
        monkeypatch.setenv("RABBET_EXECUTOR", "numpy")
        keras.utils.set_random_seed(0)
        weights, *built = build()
        before = [w.numpy() for w in weights]
        monkeypatch.setenv("RABBET_EXECUTOR", executor)
        train(*built)
        changes.append(
            np.concatenate([(w.numpy() - old).ravel() for w, old in zip(weights, before)])
        )
    assert np.abs(changes[1]).max() > 0
    return changes


def assert_same_change(actual, expected, share=1e-3):
    assert np.abs(actual - expected).max() <= share * np.abs(expected).max()


def three_steps(model, batches):
    for batch in itertools.islice(itertools.cycle(batches), 3):
        model.train_on_batch(*batch)


def classifier(workload, **options):
    model, batches = workload()
    is_regression = workload is small_workloads.recommender
    loss = "mse" if is_regression else keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(
        keras.optimizers.SGD(0.1), loss, metrics=[] if is_regression else ["accuracy"], **options
    )
    return model.weights, model, batches


def test_there_is_a_small_version_of_each_benchmark():
    assert [workload.__name__ for workload in small_workloads.WORKLOADS] == list(BENCHMARKS)


@pytest.mark.parametrize("workload", small_workloads.WORKLOADS)
def test_three_steps_change_the_weights_as_on_numpy(workload, monkeypatch):
    assert_same_change(*on_both_executors(monkeypatch, lambda: classifier(workload), three_steps))


def test_eager_steps(monkeypatch):
    def build():
        return classifier(small_workloads.convnet, run_eagerly=True)

    assert_same_change(*on_both_executors(monkeypatch, build, three_steps))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(policy, monkeypatch):
    keras.config.set_dtype_policy(policy)
    try:
        changes = on_both_executors(
            monkeypatch, lambda: classifier(small_workloads.convnet), three_steps
        )
    finally:
        keras.config.set_dtype_policy("float32")
    assert_same_change(*changes, share=3e-2)  # A few roundings to bfloat16's 8 bits.


OPTIMIZERS = [
    name
    for name, kind in vars(keras.optimizers).items()
    if isinstance(kind, type)
    and name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer", "OptimizerMap")
]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_on_given_gradients(name, monkeypatch):
    shapes = [(37, 11), (11,)]

    def build():
        weights = [keras.Variable(normal(*shape)) for shape in shapes]
        optimizer = getattr(keras.optimizers, name)(learning_rate=0.1)
        optimizer.build(weights)
        return weights, rabbet.jit(optimizer.apply)

    def train(apply):
        for seed in (1, 2, 3):
            apply([normal(*shape, seed=seed) for shape in shapes])

    assert_same_change(*on_both_executors(monkeypatch, build, train))


@pytest.mark.emulated
@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_full_benchmark_model_compiles_and_stays_on_the_gpu(name, gpu):
    with keras.device("cpu"):
        model, batches = BENCHMARKS[name]()
        model._symbolic_build(data_batch=batches[0])
    for step in (model.train_step, model.predict_step):
        graph = rabbet.jit(step).graph(batches[0])
        steps = list(walk(compile_graph(graph, 0, 0, devices.gpu(0)).steps))
        assert not any(isinstance(step, Call) for step in steps)
        kernels = {step.kernel for step in steps if isinstance(step, Launch)}
        nvrtc.pending.append((module_source(kernels), NVRTC_OPTIONS))  # The fixture compiles these.
