"""`keras.ops.numpy`, by family."""

from keras_rabbet.src.ops.numpy.creation import *  # noqa: F403
from keras_rabbet.src.ops.numpy.elementwise import *  # noqa: F403
from keras_rabbet.src.ops.numpy.indexing import *  # noqa: F403
from keras_rabbet.src.ops.numpy.ordering import *  # noqa: F403
from keras_rabbet.src.ops.numpy.products import *  # noqa: F403
from keras_rabbet.src.ops.numpy.reductions import *  # noqa: F403
from keras_rabbet.src.ops.numpy.shapes import *  # noqa: F403
from keras_rabbet.src.ops.numpy.statistics import *  # noqa: F403
