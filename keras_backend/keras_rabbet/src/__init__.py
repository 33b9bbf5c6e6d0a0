"""What Keras loads as `keras.src.backend`, while it is itself only half imported."""

from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.name_scope import name_scope

# Keras imports `layer` itself later, but would ignore an error in it.
from keras_rabbet.src import distribution_lib, layer, ops, random, rnn  # noqa: F401
from keras_rabbet.src.distribution_lib import device_scope
from keras_rabbet.src.output_spec import compute_output_spec
from keras_rabbet.src.variable import Variable

# True would send every batch's callbacks to a thread pool, which costs more than a small step.
IS_THREAD_SAFE = False
SUPPORTS_COMPLEX_DTYPES = True
SUPPORTS_GRADIENT = True
SUPPORTS_RAGGED_TENSORS = False
SUPPORTS_SPARSE_TENSORS = False

__all__ = [
    "IS_THREAD_SAFE",
    "SUPPORTS_COMPLEX_DTYPES",
    "SUPPORTS_GRADIENT",
    "SUPPORTS_RAGGED_TENSORS",
    "SUPPORTS_SPARSE_TENSORS",
    "Variable",
    "compute_output_spec",
    "device_scope",
    "distribution_lib",
    "get_keras_mask",  # KerasHub 0.32 looks for this and its setter here.
    "name_scope",
    "ops",
    "random",
    "rnn",
    "set_keras_mask",
]
