"""Runs a function of the current script in a fresh process, on any backend.

JAX_PYTHON, RABBET_PYTHON and so on name another interpreter for that backend.
"""

import importlib
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path


def in_child(function, *args, backend="rabbet", ranks=0, **environment):
    """What `function(*args)` returns there. With `ranks`, it runs as an MPI job.

    A variable of `environment` that is None is unset.
    """
    python = os.environ.get(f"{backend.upper()}_PYTHON", sys.executable)
    launcher = ["mpiexec", "-n", str(ranks)] if ranks else []
    path = os.pathsep.join([str(Path(python).parent), os.environ["PATH"]])
    environment |= {"KERAS_BACKEND": backend, "KERAS_ALLOW_UNOFFICIAL_BACKEND": "1", "PATH": path}
    variables = {k: v for k, v in (os.environ | environment).items() if v is not None}
    with tempfile.TemporaryDirectory() as folder:
        job = Path(function.__code__.co_filename).stem, function.__name__, args
        Path(folder, "job").write_bytes(pickle.dumps(job))
        command = [*launcher, python, __file__, folder]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{function.__name__} failed on {backend}:\n{done.stderr}")
        return pickle.loads(next(Path(folder).glob("result-*")).read_bytes())


def gap(actual, expected):
    """The largest difference, as a share of the largest value."""
    return abs(actual - expected).max() / abs(expected).max()


if __name__ == "__main__":
    module, name, arguments = pickle.loads(Path(sys.argv[1], "job").read_bytes())
    result = getattr(importlib.import_module(module), name)(*arguments)
    Path(sys.argv[1], f"result-{os.getpid()}").write_bytes(pickle.dumps(result))
