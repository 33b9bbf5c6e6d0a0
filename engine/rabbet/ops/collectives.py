"""Ops across the ranks of a job. Their gradients are those of the sum of all ranks' results."""

from collections.abc import Callable, Sequence

from rabbet.core.primitive import Collective, same_spec
from rabbet.core.spec import Spec
from rabbet.core.tensors import Tensor
from rabbet.ops.creation import cast
from rabbet.ops.elementwise import where
from rabbet.ops.shapes import concatenate, reshape, split
from rabbet_kernels import ranks
from rabbet_kernels.ir.dtypes import ITEMSIZE

_BUFFER_BYTES = 32 << 20


def rank() -> int:
    """This process's number in the job, from 0."""
    return ranks.group.rank if ranks.group else 0


def size() -> int:
    """The number of processes in the job."""
    return ranks.group.size if ranks.group else 1


def _all_reduce_gradient(grad: Tensor, out: Tensor, x: Tensor, *, reducer: str) -> Tensor:
    total = all_reduce(grad, reducer="sum")
    if reducer == "sum":
        return total
    is_chosen = cast(x == out, x.dtype)
    return total * is_chosen / all_reduce(is_chosen, reducer="sum")


def _all_gather_shape(x: Tensor) -> Spec:
    return Spec((size(), *x.shape), x.dtype)


def _all_gather_gradient(grad: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return all_reduce(grad, reducer="sum")[rank()]


def _broadcast_gradient(grad: Tensor, out: Tensor, x: Tensor, *, root: int) -> Tensor:
    return where(rank() == root, all_reduce(grad, reducer="sum"), 0)


all_reduce = Collective("all_reduce", same_spec, [_all_reduce_gradient], is_stacked=True)
all_gather = Collective("all_gather", _all_gather_shape, [_all_gather_gradient])
broadcast = Collective("broadcast", same_spec, [_broadcast_gradient], is_stacked=True)


def packed(collective: Callable[[Tensor], Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    """`collective` on each tensor, applied to a few long buffers that hold them all."""
    buffers: list[list[int]] = []
    filling: dict[str, tuple[list[int], int]] = {}
    for i, x in enumerate(tensors):
        members, nbytes = filling.get(x.dtype, ([], _BUFFER_BYTES))
        own = x.size * ITEMSIZE[x.dtype]
        if not members or nbytes + own > _BUFFER_BYTES:
            members, nbytes = [], 0
            buffers.append(members)
        members.append(i)
        filling[x.dtype] = members, nbytes + own

    results = list(tensors)
    for members in buffers:
        parts = [reshape(tensors[i], tensors[i].size) for i in members]
        buffer = collective(concatenate(parts) if len(parts) > 1 else parts[0])
        for i, part in zip(members, split(buffer, [part.size for part in parts])):
            results[i] = reshape(part, tensors[i].shape)
    return results
