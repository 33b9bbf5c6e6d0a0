"""Taking arrays from other libraries, through DLPack."""

from typing import Any

import numpy as np

from rabbet.core.primitive import Primitive
from rabbet.core.tensors import Tensor
from rabbet_kernels.cuda.array import DLPACK_CUDA


def is_on_a_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == DLPACK_CUDA


def from_dlpack(value: Any) -> Tensor:
    """A copy of a NumPy, CuPy or torch array, in the same dtype and on the same device."""
    if is_on_a_gpu(value):
        return Tensor.holding(Primitive.evaluator.adopt(value))
    return Tensor.holding(np.from_dlpack(value).copy())
