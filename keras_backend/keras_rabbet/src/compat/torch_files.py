"""Lets a model that was saved on the torch backend load without torch."""

from typing import Any


def without_torch_classes(config: Any) -> Any:
    """On torch, Keras swaps its optimizers for subclasses of the same name, and saves those."""
    if isinstance(config, list):
        return list(map(without_torch_classes, config))
    if not isinstance(config, dict):
        return config
    if str(config.get("module")).startswith("keras.src.backend.torch.optimizers."):
        config = {**config, "module": "keras.optimizers", "registered_name": None}
    return {key: without_torch_classes(value) for key, value in config.items()}
