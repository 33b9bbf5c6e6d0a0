"""Writes the CUDA of a fused loop. Sizes, strides and constants stay out, so it is reusable."""

import functools
from typing import NamedTuple

from rabbet_kernels.common.expressions import indent, render_body, render_combine, render_identity
from rabbet_kernels.cuda.launch import BLOCK_THREADS, Kernel, entry_point
from rabbet_kernels.ir.plan import Instruction, Result

# The words of a launch: these, the size of each axis, then each layout's stride on each axis.
HEADER = ("i64 kept", "i64 reduced", "int lanes", "i64 chunk")


class Form(NamedTuple):
    """All that a loop's source depends on. The kept axes come first, then the reduced ones."""

    dtypes: tuple[str, ...]
    # Operands with equal strides share a layout. None is for one that does not move at all.
    layouts: tuple[int | None, ...]
    kept_rank: int
    reduced_rank: int
    body: tuple[Instruction, ...]
    results: tuple[Result, ...]
    # Whether neighbouring threads run along the reduced axes, because memory does.
    reduces_innermost: bool
    index_type: str

    @property
    def rank(self) -> int:
        return self.kept_rank + self.reduced_rank

    @property
    def layout_count(self) -> int:
        return len(set(self.layouts) - {None})

    @property
    def first_write(self) -> int:
        return len(self.dtypes) - len(self.results)


def _word(position: int) -> str:
    return f"args.words[{len(HEADER) + position}]"


def _offsets(form: Form, index: str, axes: range, base: str) -> list[str]:
    """Defines `<index>_at<layout>`: the offset of element `index` of `axes`, plus `base`'s."""
    lines = [f"{form.index_type} {index}_rest = {index};"]
    for axis in reversed(axes):
        size = f"({form.index_type}){_word(axis)}"
        if axis == axes[0]:
            lines.append(f"const i64 i{axis} = {index}_rest;")
        else:
            lines += [f"const i64 i{axis} = {index}_rest % {size};", f"{index}_rest /= {size};"]
    for layout in range(form.layout_count):
        terms = [f"i{axis} * {_word((1 + layout) * form.rank + axis)}" for axis in axes]
        start = f"{base}_at{layout}" if base else "0"
        lines.append(f"const i64 {index}_at{layout} = {' + '.join([start, *terms])};")
    return lines


def _address(form: Form, operand: int, index: str) -> str:
    layout = form.layouts[operand]
    return f"p{operand}" if layout is None else f"p{operand} + {index}_at{layout}"


def _element(form: Form, index: str) -> list[str]:
    """Load, compute, and store or accumulate one element."""
    reads = form.dtypes[: form.first_write]
    lines = [f"const {t}_v v{i} = load({_address(form, i, index)});" for i, t in enumerate(reads)]
    lines += render_body(reads, form.body)
    for i, (register, reducer) in enumerate(form.results, form.first_write):
        if reducer:
            lines.append(render_combine(reducer, form.dtypes[i], f"total{i}", f"v{register}"))
        else:
            lines.append(f"store({_address(form, i, index)}, v{register});")
    return lines


def _elementwise(form: Form) -> list[str]:
    inside = [*_offsets(form, "k", range(form.rank), base=""), *_element(form, "k")]
    return ["EACH(k, kept) {", *indent(inside), "}"]


def _reduction(form: Form) -> list[str]:
    """`lanes` threads share each output, and combine their totals in a fixed tree.

    Each `chunk` of the reduced elements is a part, with an output of its own.
    """
    totals = [
        (i, form.dtypes[i], reducer)
        for i, (_, reducer) in enumerate(form.results, form.first_write)
        if reducer
    ]
    lane, slot, step = (
        ("t % lanes", "t / lanes", "1")
        if form.reduces_innermost
        else ("t / slots", "t % slots", "slots")
    )
    element = [*_offsets(form, "r", range(form.kept_rank, form.rank), "k"), *_element(form, "r")]
    tree = [
        "__syncthreads();",
        "if (lane < half) {",
        *indent(
            [
                render_combine(r, t, f"total{i}", f"shared{i}[t + half * {step}]")
                for i, t, r in totals
            ]
        ),
        *indent([f"shared{i}[t] = total{i};" for i, _, _ in totals]),
        "}",
    ]
    return [
        *(f"__shared__ {dtype}_v shared{i}[{BLOCK_THREADS}];" for i, dtype, _ in totals),
        f"const int t = threadIdx.x, slots = {BLOCK_THREADS} / lanes, lane = {lane};",
        "const unsigned groups = (kept + slots - 1) >> (__ffs(slots) - 1);",
        "const i64 part = blockIdx.x / groups;",
        f"const i64 k = (i64)(blockIdx.x % groups) * slots + {slot};",
        "const i64 end = k < kept ? least(reduced, (part + 1) * chunk) : 0;",
        *_offsets(form, "k", range(form.kept_rank), base=""),
        *(f"{dtype}_v total{i} = {render_identity(r, dtype)};" for i, dtype, r in totals),
        "ROLLED for (i64 r = part * chunk + lane; r < end; r += lanes) {",
        *indent(element),
        "}",
        *(f"shared{i}[t] = total{i};" for i, _, _ in totals),
        "ROLLED for (int half = lanes / 2; half; half /= 2) {",
        *indent(tree),
        "}",
        "if (lane || k >= kept) return;",
        *(f"store({_address(form, i, 'k')} + part * kept, total{i});" for i, _, _ in totals),
    ]


@functools.lru_cache(maxsize=4096)
def loop_kernel(form: Form) -> Kernel:
    header = [f"const {field} = args.words[{i}];" for i, field in enumerate(HEADER)]
    is_reduction = any(result.reducer for result in form.results)
    body = [*header, *(_reduction(form) if is_reduction else _elementwise(form))]
    words = len(HEADER) + (1 + form.layout_count) * form.rank
    reads, writes = form.dtypes[: form.first_write], form.dtypes[form.first_write :]
    return entry_point("reduce" if is_reduction else "loop", reads, writes, words, body)
