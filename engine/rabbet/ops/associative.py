"""Running totals under any associative function, in linear work and logarithmic depth."""

from collections.abc import Callable, Sequence

from rabbet.core.tensors import Tensor
from rabbet.ops.shapes import concatenate, reshape, stack

Tensors = Sequence[Tensor]


def _interleave(even: Tensor, odd: Tensor) -> Tensor:
    pairs = reshape(stack([even[: len(odd)], odd], 1), (2 * len(odd), *odd.shape[1:]))
    return concatenate([pairs, even[len(odd) :]]) if len(even) > len(odd) else pairs


def associative_scan(combine: Callable[[Tensors, Tensors], Tensors], items: Tensors) -> Tensors:
    """Along the first axis. `combine(earlier, later)` works on whole slices at once."""
    length = len(items[0])
    if length < 2:
        return items
    pairs = combine([x[: length - 1 : 2] for x in items], [x[1::2] for x in items])
    odd, even = associative_scan(combine, pairs), [x[:1] for x in items]
    if length > 2:
        rest = combine([x[: (length - 1) // 2] for x in odd], [x[2::2] for x in items])
        even = [concatenate(parts) for parts in zip(even, rest)]
    return list(map(_interleave, even, odd))
