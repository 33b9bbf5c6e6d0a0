"""Whether the current thread is in a data-parallel step, for the code that then acts otherwise."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any, Protocol

from rabbet import Tensor


class CrossReplicaOps(Protocol):
    """What a step may ask of all ranks together. `parallel.replica.Replica` provides it."""

    def total(self, x: Tensor) -> Tensor: ...

    def mean(self, x: Tensor, divisor: Any) -> Tensor: ...

    def moments(self, mean: Tensor, variance: Tensor, count: Any) -> tuple[Tensor, Tensor]: ...

    def applying(
        self, grads: Sequence[Any], variables: Sequence[Any]
    ) -> contextlib.AbstractContextManager[Sequence[Any]]: ...


class _ReplicaContext(threading.local):
    replica: CrossReplicaOps | None = None  # During a training or test step.
    rank = 0  # During any step.


replica_context = _ReplicaContext()
