"""Gets past the places where Keras refuses a feature that Rabbet has."""

from types import ModuleType, SimpleNamespace


def with_rabbet(backends: frozenset[str]) -> frozenset[str]:
    return backends | {"rabbet"}


def posing_as_tensorflow(config: ModuleType) -> SimpleNamespace:
    """All that `BatchNormalization` asks of the backend's name is whether it may synchronize."""
    return SimpleNamespace(**vars(config) | {"backend": lambda: "tensorflow"})


def claiming_sparse_tensors(backend: ModuleType) -> SimpleNamespace:
    """For one module only. If the flag were on everywhere, Keras would expect sparse results."""
    return SimpleNamespace(**vars(backend) | {"SUPPORTS_SPARSE_TENSORS": True})
