"""What every device needs when it expands a step into launches."""

import math
from collections.abc import Callable, Sequence

from rabbet_kernels.ir.dtypes import HALVES, ITEMSIZE, compute_dtype
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Call, Loop, Result, Step


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def around(view: View, axis: int) -> tuple[int, int, int]:
    """The shape of `view` as (outer, size of `axis`, inner)."""
    return math.prod(view.shape[:axis]), view.shape[axis], math.prod(view.shape[axis + 1 :])


def contiguous(
    views: Sequence[View], steps: list[Step], dtype: str | None = None
) -> tuple[View, ...]:
    """`views`, with copies in place of those that are strided, or not of `dtype` if that is given.
    The copying is added to `steps`."""
    dense = tuple(
        v if v.is_contiguous and dtype in (None, v.dtype) else View.fresh(v.shape, dtype or v.dtype)
        for v in views
    )
    steps += [Loop.copy(view, copy) for view, copy in zip(views, dense) if copy is not view]
    return dense


def by_group(x: View, groups: int) -> View:
    """(..., groups * n) as (groups, ..., n)."""
    width = x.shape[-1] // groups
    return x.restride((groups, *x.shape[:-1], width), (width * x.strides[-1], *x.strides))


def as_words(view: View) -> View:
    """The same bits as unsigned integers, with a last axis for the words of each element."""
    word = min(ITEMSIZE[view.dtype], 8)
    words = ITEMSIZE[view.dtype] // word
    strides = (*(stride * words for stride in view.strides), 1)
    return View(view.buffer, f"uint{8 * word}", (*view.shape, words), strides, view.offset * words)


def without_broadcast(view: View) -> View:
    return view.restride((n if s else 1 for n, s in zip(view.shape, view.strides)), view.strides)


def combine_partials(partials: View, target: View, reducer: str = "add") -> Loop:
    """Reduce `partials` over its first axis into `target`."""
    spread = target.broadcast_to(partials.shape)
    return Loop((partials,), (spread,), partials.shape, (), (Result(0, reducer),))


def summed_wide(out: View, add_up: Callable[[View], list[Step]]) -> list[Step]:
    """Steps that sum into `out`, by way of float32 if that is a half type."""
    if out.dtype == compute_dtype(out.dtype):
        return add_up(out)
    total = View.fresh(out.shape, compute_dtype(out.dtype))
    return [*add_up(total), Loop.copy(total, out)]


def widened(call: Call, dtype: str) -> list[Step]:
    """`call` on copies in `dtype` of its operands, where those are narrower floats."""

    def widen(views: tuple[View, ...]) -> tuple[View, ...]:
        narrower = {*HALVES, "float32"} - {dtype}
        return tuple(View.fresh(v.shape, dtype) if v.dtype in narrower else v for v in views)

    wide = Call(widen(call.reads), widen(call.writes), call.op, call.params, call.invariant)
    before = [Loop.copy(a, b) for a, b in zip(call.reads, wide.reads) if a is not b]
    return [
        *before,
        wide,
        *(Loop.copy(a, b) for a, b in zip(wide.writes, call.writes) if a is not b),
    ]


def is_depthwise(call: Call) -> bool:
    """Whether a convolution, or a gradient of one, has one channel in and out per group."""
    groups: int = call.params["groups"]
    return groups > 1 and all(view.shape[-1] == groups for view in (*call.reads, *call.writes))
