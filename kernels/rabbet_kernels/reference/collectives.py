"""Kernels that move data between the ranks of a job, through MPI."""

from collections.abc import Callable
from typing import Any

from rabbet_kernels import ranks
from rabbet_kernels.ir.dtypes import Array


def all_reduce(x: Array, *, reducer: str) -> Array:
    return ranks.group.all_reduce(x, reducer) if ranks.group else x


def all_gather(x: Array) -> Array:
    return ranks.group.all_gather(x) if ranks.group else x[None]


def broadcast(x: Array, *, root: int) -> Array:
    return ranks.group.broadcast(x, root) if ranks.group else x


MOVEMENT: dict[str, Callable[..., Any]] = {"all_gather": all_gather, "broadcast": broadcast}
KERNELS: dict[str, Callable[..., Any]] = {"all_reduce": all_reduce}
