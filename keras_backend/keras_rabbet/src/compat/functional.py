"""Wrappers for building and calling a functional model."""

import sys
import threading
from typing import Any

from keras_rabbet.src.base.inputs import noting_source
from keras_rabbet.src.compat.patching import Method

_MAX_DEPTH = 100_000  # Calls between Python functions take none of the C stack.
_RECURSION_LIMIT = threading.RLock()


def with_room_to_recurse(original: Method) -> Method:
    def build_map(*args: Any) -> Any:
        with _RECURSION_LIMIT:
            limit = sys.getrecursionlimit()
            sys.setrecursionlimit(limit + _MAX_DEPTH)
            try:
                return original(*args)
            finally:
                sys.setrecursionlimit(limit)

    return build_map


def with_ids_noted(original: Method) -> Method:
    return lambda self, inputs: list(map(noting_source, original(self, inputs), inputs))
