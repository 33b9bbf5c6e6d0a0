"""Rabbet as a Keras 3 backend. Importing this package does not import Keras."""

import importlib
import os
import sys
from typing import Any

__all__ = ["BucketedDataset", "activate", "check", "profile"]

# These need Keras, so they are imported when first used.
_HOMES = {"BucketedDataset": "bucketing", "check": "checking", "profile": "profiling"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'keras_rabbet' has no attribute {name!r}")
    return getattr(importlib.import_module(f"keras_rabbet.{_HOMES[name]}"), name)


def activate() -> None:
    """Make Rabbet the backend of the Keras that is imported next, here and in child processes."""
    if "keras" not in sys.modules:
        # An import that failed, say for want of TensorFlow, leaves parts with that choice in them.
        for name in [name for name in sys.modules if name.startswith("keras.")]:
            del sys.modules[name]
    elif (backend := sys.modules["keras.src.backend.config"].backend()) != "rabbet":
        raise RuntimeError(
            f"Keras is already running on the '{backend}' backend, and cannot switch. "
            "Call keras_rabbet.activate() before anything imports keras. In a notebook, restart "
            "the kernel first."
        )
    os.environ.update(KERAS_BACKEND="rabbet", KERAS_ALLOW_UNOFFICIAL_BACKEND="1")
