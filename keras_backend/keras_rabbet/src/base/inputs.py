"""What Keras's own conversions of a model's inputs must not refuse or hide."""

from typing import Any

import rabbet
from rabbet import Tensor
from rabbet_kernels.ir.dtypes import INTEGERS


def is_scipy_sparse(x: Any) -> bool:
    return hasattr(type(x), "toarray")


def dense(x: Any) -> Any:
    return x.toarray() if is_scipy_sparse(x) else x


def noting_source(result: Any, source: Any) -> Any:
    """`result`, a cast of `source` that the user did not ask for. If it holds integers, an
    `Embedding` will check the ids as they were before."""
    if type(result) is not Tensor or result.dtype not in INTEGERS:
        return result
    if getattr(source, "dtype", None) != result.dtype:
        before = rabbet.tensor(dense(source))
        if before.dtype != result.dtype:
            result.uncast = before if before.uncast is None else before.uncast
    return result
