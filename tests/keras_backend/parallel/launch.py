"""Runs functions on real MPI ranks."""

import importlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from helpers import BARE

TESTS = Path(__file__).parents[2]


def mpiexec(ranks, *arguments, timeout=240, cwd=None, **environment):
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    paths = os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")])
    env = {**os.environ, "PYTHONPATH": paths, "MPIEXEC_TIMEOUT": str(timeout), **environment}
    command = [shutil.which("mpiexec", path=search), "-n", str(ranks), sys.executable, *arguments]
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    return subprocess.run(command, env=env, cwd=cwd, timeout=timeout - 5, **options)


def on_ranks(ranks, functions, **environment):
    """By each function's name, what it returned on each rank. One job runs them all."""
    names = [f"{function.__module__}:{function.__name__}" for function in functions]
    with tempfile.TemporaryDirectory() as folder:
        script = BARE + "from keras_backend.parallel.launch import be_a_rank; be_a_rank()"
        done = mpiexec(ranks, "-c", script, *names, cwd=folder, **environment)
        assert done.returncode == 0, done.stderr
        found = [pickle.loads(Path(folder, f"{rank}.pkl").read_bytes()) for rank in range(ranks)]
    return {f.__name__: [own[i] for own in found] for i, f in enumerate(functions)}


def be_a_rank():
    if os.environ.get("EMULATED_GPUS"):
        import pytest

        from emulation.install import EmulatedGpu
        from rabbet.core.primitive import Primitive

        EmulatedGpu(gpu_count=int(os.environ["EMULATED_GPUS"])).install(pytest.MonkeyPatch())
        Primitive.evaluate = Primitive.run_on_numpy  # As the `executor` fixture does.
    import keras

    import rabbet

    keras.distribution.initialize()
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    results = []
    for module, name in (argument.split(":") for argument in sys.argv[1:]):
        keras.utils.set_random_seed(rabbet.distributed.rank())
        results.append(getattr(importlib.import_module(module), name)())
    Path(f"{rabbet.distributed.rank()}.pkl").write_bytes(pickle.dumps(results))
