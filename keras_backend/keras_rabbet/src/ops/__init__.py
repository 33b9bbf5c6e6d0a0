"""`keras.ops`, in Keras's own modules. An op that is absent here makes Keras use its fallback."""

from keras_rabbet.src.ops import core, image, linalg, math, nn, numpy
from keras_rabbet.src.ops.core import *  # noqa: F403  Keras uses both `ops.x` and `ops.core.x`.

__all__ = ["core", "image", "linalg", "math", "nn", "numpy"]
