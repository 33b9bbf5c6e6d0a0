"""Keras reads and assigns weights one at a time, which other threads must not notice."""

import functools
from typing import Any

from keras_rabbet.src.compat.patching import Method
from rabbet.core.context import context
from rabbet.core.state import snapshot, transaction


def reading_at_once(original: Method) -> Method:
    return snapshot()(original)


def writing_at_once(original: Method) -> Method:
    @functools.wraps(original)
    def write(*args: Any, **kwargs: Any) -> Any:
        if context.frame is not None:  # The step around it is a transaction already.
            return original(*args, **kwargs)
        with transaction():
            return original(*args, **kwargs)

    return write
