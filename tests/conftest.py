import contextlib
import gc
import os
import sys
import tempfile

import hypothesis
import pytest

import eager_paths
import keras_rabbet
from rabbet.core.primitive import Primitive
from rabbet_kernels.cuda.driver import find_gpus

keras_rabbet.activate()
os.environ.pop("RABBET_EXECUTOR", None)
os.environ["RABBET_VERIFY"] = "1"  # The processes that tests start inherit it.
# So that no test depends on how far a compiler has got. tests/loop_forms.py compares the two forms.
os.environ.setdefault("RABBET_LOOPS", "interpreted")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the cuda tests on a real GPU")
    parser.addoption("--as-sm", type=int, choices=(75, 80), help="with an older GPU's kernels")
    parser.addoption("--keep-kernels", action="store_true", help="use the usual kernel cache")


def pytest_configure(config):
    config.add_cleanup((stack := contextlib.ExitStack()).close)
    stack.enter_context(eager_paths.on_the_reference())  # Many tests take that as their oracle.
    # A fresh cache for each run, shared by its workers, so that the tests really compile.
    if "PYTEST_XDIST_WORKER" not in os.environ and not config.getoption("keep_kernels"):
        cache = tempfile.TemporaryDirectory(prefix="rabbet-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["RABBET_CACHE_DIR"] = cache.name
    if not config.getoption("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The same tests on every machine.
    elif not find_gpus()[0]:
        raise pytest.UsageError("--gpu needs an NVIDIA GPU and its driver, and found none.")
    elif capability := config.getoption("as_sm"):
        from older_card import pose_as

        pose_as(capability, stack.enter_context(pytest.MonkeyPatch.context()))


def pytest_collection_modifyitems(config, items):
    if config.getoption("gpu"):
        items[:] = [item for item in items if not item.get_closest_marker("emulated")]


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks everything that the tests have imported.


@pytest.fixture(scope="session")
def shared_emulator(request):
    if not request.config.getoption("gpu"):
        from emulation.install import EmulatedGpu

        return EmulatedGpu()


@pytest.fixture(scope="module", autouse=True)
def compile_with_nvrtc(tmp_path_factory):
    """What a file's tests ran in the emulator must compile for real GPUs too."""
    yield
    if nvrtc := sys.modules.get("emulation.nvrtc"):
        own = tmp_path_factory.getbasetemp()
        nvrtc.check_pending(own.parent if "PYTEST_XDIST_WORKER" in os.environ else own)


@pytest.fixture
def gpu(shared_emulator, monkeypatch):
    """Everything runs on a GPU: with --gpu a real one, else the emulator, which this gives."""
    monkeypatch.setenv("RABBET_EXECUTOR", "cuda")
    if shared_emulator:
        shared_emulator.install(monkeypatch)
    yield shared_emulator
    if shared_emulator:
        shared_emulator.settle()


@pytest.fixture(params=["numpy", "c", pytest.param("cuda", marks=pytest.mark.cuda)])
def executor(request, monkeypatch):
    """Runs the test once with each executor forced. Eager ops follow it only onto a real GPU:
    the emulator would build a library for each."""
    if request.param == "cuda" and request.getfixturevalue("gpu"):
        monkeypatch.setattr(Primitive, "evaluate", Primitive.run_on_numpy)
    monkeypatch.setenv("RABBET_EXECUTOR", request.param)
    return request.param


@pytest.fixture
def float64():
    """Keras in its 64-bit mode, with float64 as its default float."""
    import keras

    keras.config.set_x64_mode("explicit_x64")
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    yield
    keras.config.set_x64_mode("off")
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")
