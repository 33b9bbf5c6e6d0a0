"""Several processes, started by `mpiexec` or `srun`, that compute together."""

import functools
import socket
import warnings
from collections.abc import Callable
from typing import Any

import optree

from rabbet.core.tensors import Tensor
from rabbet.ops import collectives
from rabbet.ops.collectives import rank, size
from rabbet.ops.creation import cast, tensor
from rabbet.runtime import devices
from rabbet_kernels import ranks
from rabbet_kernels.cpu.machine import allowed_cores
from rabbet_kernels.cuda import nccl

__all__ = ["all_reduce", "broadcast", "initialize", "rank", "size"]

_REDUCERS = ("sum", "mean", "max", "min")


def initialize() -> None:
    """Join the job, and take one of this machine's GPUs or a share of its cores.

    Call it before any computation. From then on, an uncaught exception ends the whole job.
    """
    if ranks.group:
        return
    group = ranks.join()
    host, cores = socket.gethostname(), allowed_cores()
    places = group.exchange("initialize", (host, cores))
    local_rank = sum(other == host for other, _ in places[: group.rank])
    sharers = sum(other == host and not cores.isdisjoint(theirs) for other, theirs in places)
    devices.share_machine(local_rank, sharers)

    with group.sharing_errors():
        gpu = devices.choose().gpu
        cards = group.exchange("choosing a GPU", gpu and nccl.is_available() and (host, gpu.bus_id))
    if gpu and all(cards) and len(set(cards)) == group.size:
        gpu.join(group)
    elif gpu and group.size > 1:
        warnings.warn(
            "Data will travel through the host, which is slower. NCCL needs a GPU for each rank, "
            "and the package nvidia-nccl-cu12 or nvidia-nccl-cu13.",
            stacklevel=2,
        )


def _on_nest(collective: Callable[[Tensor], Tensor], nest: Any) -> Any:
    if not ranks.group and ranks.launched_ranks() > 1:
        raise RuntimeError("This is one of several processes. Call `initialize()` first.")
    leaves, structure = optree.tree_flatten(nest)
    return structure.unflatten(collectives.packed(collective, [tensor(x) for x in leaves]))


def all_reduce(values: Any, op: str = "sum") -> Any:
    """The "sum", "mean", "max" or "min" over all ranks of each tensor in a nest.

    Every rank gets the same bits. Booleans add up as int32.
    """
    if op not in _REDUCERS:
        raise ValueError(f"all_reduce: op must be one of {', '.join(_REDUCERS)}, not {op!r}.")

    def reduce(x: Tensor) -> Tensor:
        numbers = cast(x, "int32") if x.dtype == "bool" else x
        result = collectives.all_reduce(numbers, reducer="sum" if op == "mean" else op)
        return result / size() if op == "mean" else result if op == "sum" else cast(result, x.dtype)

    return _on_nest(reduce, values)


def broadcast(values: Any, root: int = 0) -> Any:
    """The tensors of rank `root`. The other ranks pass a nest of the same shapes and dtypes."""
    if root not in range(size()):
        raise ValueError(f"broadcast: root must be a rank from 0 to {size() - 1}, not {root!r}.")
    return _on_nest(functools.partial(collectives.broadcast, root=int(root)), values)
