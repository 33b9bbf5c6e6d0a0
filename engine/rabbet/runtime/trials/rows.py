"""Loops over rows that stay in registers: those of one warp, longer ones, and a single one."""

from rabbet.core.tensors import Tensor
from rabbet.nn.activations import peak_of
from rabbet.nn.norms import layer_norm
from rabbet.runtime.probes import Probe

_SHAPES = {"short": (37, 40), "long": (5, 1000), "lone": (1, 600)}
CASES = tuple(_SHAPES)


def _norm(x: Tensor, scale: Tensor) -> Tensor:
    return layer_norm(x - peak_of(x, -1), scale)


def probe(case: str) -> Probe:
    shape = _SHAPES[case]
    return Probe(_norm, [shape, shape[1:]])
