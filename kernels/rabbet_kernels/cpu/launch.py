"""One call of a C kernel, as a step of a plan."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rabbet_kernels.common.expansion import ceil_div
from rabbet_kernels.cpu.cache import Source
from rabbet_kernels.ir.dtypes import Shape
from rabbet_kernels.ir.memory import merge_axes
from rabbet_kernels.ir.plan import KernelStep

# Roughly the elements that a task must handle to be worth handing to another thread.
TASK_ELEMENTS = 1 << 14
MAX_TASKS = 256

C_TYPES = {
    "float32": "float",
    "float64": "double",
    **{f"int{bits}": f"__INT{bits}_TYPE__" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"__UINT{bits}_TYPE__" for bits in (8, 16, 32, 64)},
}


class Kernel(NamedTuple):
    source: Source
    name: str


@dataclass(eq=False)
class Launch(KernelStep):
    """The kernel gets the address of each read, then of each write, and `args`."""

    kernel: Kernel
    args: Sequence[int]
    tasks: int = 1


def library_kernel(file: str, name: str, dtype: str, *flags: str, **macros: int) -> Kernel:
    """A kernel of a hand-written file, which is compiled once for each element type `T`."""
    lines = [f"#define {macro} {value}" for macro, value in {"T": C_TYPES[dtype], **macros}.items()]
    text = "\n".join([*lines, f'#include "{file}"'])
    return Kernel(Source(text, ("-ffp-contract=fast", *flags)), name)


def divide_work(items: int, elements_per_item: int) -> tuple[int, int]:
    """The items per task and the number of tasks. Both follow from the shape alone."""
    chunk = max(ceil_div(TASK_ELEMENTS, elements_per_item), ceil_div(items, MAX_TASKS))
    return chunk, ceil_div(items, chunk)


def even_blocks(size: int, count: int, granule: int = 1) -> tuple[int, int]:
    """The size and number of about `count` equal blocks."""
    block = ceil_div(ceil_div(size, count), granule) * granule
    return block, ceil_div(size, block)


def index_words(sizes: Shape, a: Iterable[int], b: Iterable[int], c: Iterable[int]) -> list[int]:
    """An `Index` of products.h, from the sizes of some axes and each operand's strides."""
    axes = merge_axes(zip(sizes, a, b, c)) or [(1, 0, 0, 0)]
    return [len(axes), math.prod(sizes), *(number for axis in axes for number in axis)]
