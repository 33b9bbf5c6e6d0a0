import os
import tempfile

import hypothesis
import pytest

import keras_rabbet

keras_rabbet.activate()
os.environ.pop("RABBET_EXECUTOR", None)
# A fresh cache for each run, shared by its workers, so that the tests really compile.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="rabbet-tests-")
    os.environ["RABBET_CACHE_DIR"] = _cache.name

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(params=["numpy", "c"])
def executor(request, monkeypatch):
    """Runs the test once with each executor forced."""
    monkeypatch.setenv("RABBET_EXECUTOR", request.param)
    return request.param
