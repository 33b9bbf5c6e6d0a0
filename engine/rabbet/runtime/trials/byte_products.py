"""A product of int8 whose sums come near the largest integer that a float32 holds exactly."""

from rabbet.core.tensors import Tensor
from rabbet.ops.creation import cast
from rabbet.runtime.probes import Probe
from rabbet_kernels.cuda.byte_products import EXACT_DEPTH

CASES = (None,)
_DEPTH = 2 * EXACT_DEPTH + 24


def _multiply(*noise: Tensor) -> Tensor:
    a, b = (cast(cast(abs(x) - 128, "int8"), "int32") for x in noise)
    return a @ b


def probe(_: None) -> Probe:
    return Probe(_multiply, [(16, _DEPTH), (_DEPTH, 24)], derivatives=0)
