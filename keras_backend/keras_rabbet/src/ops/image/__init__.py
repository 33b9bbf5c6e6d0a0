"""`keras.ops.image`, by family."""

from keras_rabbet.src.ops.image.colors import *  # noqa: F403
from keras_rabbet.src.ops.image.filters import *  # noqa: F403
from keras_rabbet.src.ops.image.resizing import *  # noqa: F403
from keras_rabbet.src.ops.image.warping import *  # noqa: F403
