"""What users may set between steps, beyond a layer's own attributes, and a trace bakes in."""

from typing import Any

import numpy as np
from keras.src.backend import config
from keras.src.backend.common import global_state
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR

from rabbet.guards.reads import current_reads

_CONFIG = ("_EPSILON", "_FLOATX", "_IMAGE_DATA_FORMAT", "_X64_MODE")


def guard_config() -> None:
    if reads := current_reads():
        for name in _CONFIG:
            reads.depend(dict.get, vars(config), name, "keras.config")


def guard_graph(layer: Any) -> None:
    """A functional model's nodes hold the arrays that it was built with, and users' operations."""
    if reads := current_reads():
        for nodes in vars(layer).get("_nodes_by_depth", {}).values():
            for node in nodes:
                reads.reach(node.operation, "an operation", is_private=True)
                for x in node.arguments._flat_arguments:
                    if isinstance(x, np.ndarray):
                        reads.reach(x, f"an argument of {node.operation.name}")


def _global_attribute(module: Any, name: str, default: Any) -> Any:
    return module.get_global_attribute(name)


def guard_global_generator() -> None:
    """`set_random_seed` replaces it."""
    if reads := current_reads():
        reads.depend(_global_attribute, global_state, GLOBAL_SEED_GENERATOR, "Keras")
