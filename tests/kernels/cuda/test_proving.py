"""A fast path that is wrong on the user's card gives a warning, and way to the plain one."""

import dataclasses
import warnings

import optree
import pytest

import rabbet
from emulation.install import EmulatedGpu
from rabbet.runtime import devices, proving
from rabbet.runtime.probes import largest_error, prepare
from rabbet_kernels.cuda import launch
from rabbet_kernels.cuda.device import CudaDevice

pytestmark = [pytest.mark.cuda, pytest.mark.emulated]


@pytest.fixture(autouse=True)
def unknown_card(monkeypatch):
    gpu = EmulatedGpu(runs_trials=True)
    gpu.install(monkeypatch)
    yield
    gpu.settle()


def assert_right_on_the_gpu(fast_path):
    module = proving.FAST_PATHS[fast_path]
    probe = module.probe(next(iter(module.CASES)))
    with rabbet.device("cpu"):
        function, inputs = prepare(probe)
        expected = optree.tree_leaves(function(*inputs))
    actual = optree.tree_leaves(rabbet.jit(function, executor="cuda")(*inputs))
    assert largest_error(actual, expected) <= probe.tolerance(use_tf32=False)


def spoil(monkeypatch, fast_path, change):
    """`change` gets each step of the fast path, and gives the steps that run in its place."""
    load = CudaDevice.load

    def is_fast(step):
        return any(x.trial and x.trial.fast_path == fast_path for x in (step, *step.members))

    def spoilt(device, plan, *options):
        steps = [x for step in plan.steps for x in (change(step) if is_fast(step) else [step])]
        return load(device, dataclasses.replace(plan, steps=steps), *options)

    monkeypatch.setattr(CudaDevice, "load", spoilt)


@pytest.mark.parametrize("fast_path", proving.FAST_PATHS)
def test_a_sound_fast_path_is_tried_once_and_kept(fast_path, monkeypatch):
    with warnings.catch_warnings(action="error"):
        assert_right_on_the_gpu(fast_path)
    device = devices.gpu(0)
    assert fast_path in {trial.fast_path for trial in device.passed} and not device.card.ruled_out
    monkeypatch.setattr(proving, "_fault", None)
    assert_right_on_the_gpu(fast_path)


@pytest.mark.parametrize("fast_path", proving.FAST_PATHS)
def test_a_fast_path_that_does_nothing_is_ruled_out(fast_path, monkeypatch):
    spoil(monkeypatch, fast_path, lambda step: [])
    with pytest.warns(UserWarning, match=f"fast path for {fast_path} differs") as caught:
        assert_right_on_the_gpu(fast_path)
        assert_right_on_the_gpu(fast_path)
    assert len(caught) == 1 and devices.gpu(0).card.ruled_out == {fast_path}


def test_a_fault_in_the_source_of_attention_is_found(monkeypatch):
    read = launch._read
    monkeypatch.setattr(launch, "_read", lambda file: read(file).replace("1.44269504f", "1.1f"))
    with pytest.warns(UserWarning, match=r"attention differs from the plain one by \d"):
        assert_right_on_the_gpu("attention")
    assert devices.gpu(0).card.ruled_out == {"attention"}


def test_a_fast_path_that_does_not_compile_is_ruled_out(monkeypatch):
    def refuse(step):
        raise RuntimeError("unknown instruction\nat line 3")

    spoil(monkeypatch, "bundles", refuse)
    with pytest.warns(UserWarning, match=r"failed \(RuntimeError: unknown instruction\)"):
        assert_right_on_the_gpu("bundles")
