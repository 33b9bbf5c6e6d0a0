"""Writes the CUDA of a fused loop. Sizes, strides and constants stay out, so it is reusable."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from rabbet_kernels.common.expressions import indent, render_body, render_combine, render_identity
from rabbet_kernels.common.structs import Struct, word_positions
from rabbet_kernels.cuda.launch import BLOCK_THREADS, Kernel, entry_point
from rabbet_kernels.ir.plan import Instruction, Result


class LoopArgs(Struct):
    # Elements.
    kept: int
    reduced: int
    lanes: int  # The threads that share an output.
    chunk: int  # The reduced elements in each part.
    sizes: Sequence[int]
    strides: Sequence[int]  # One stride set after another.


class Form(NamedTuple):
    """All that a loop's source depends on. The kept axes come first, then the reduced ones."""

    dtypes: tuple[str, ...]
    # Operands with equal strides share a set of them. None is for one that does not move at all.
    stride_sets: tuple[int | None, ...]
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
    def stride_set_count(self) -> int:
        return len(set(self.stride_sets) - {None})

    @property
    def first_write(self) -> int:
        return len(self.dtypes) - len(self.results)


def _word_positions(form: Form) -> tuple[dict[str, int], int]:
    return word_positions(LoopArgs, sizes=form.rank, strides=form.stride_set_count * form.rank)


def _word(form: Form, field: str, item: int = 0) -> str:
    positions, _ = _word_positions(form)
    return f"args.words[{positions[field] + item}]"


def _offsets(form: Form, index: str, axes: range, base: str) -> list[str]:
    """Defines `<index>_at<set>`: the offset of element `index` of `axes`, plus `base`'s."""
    lines = [f"{form.index_type} {index}_rest = {index};"]
    for axis in reversed(axes):
        size = f"({form.index_type}){_word(form, 'sizes', axis)}"
        if axis == axes[0]:
            lines.append(f"const i64 i{axis} = {index}_rest;")
        else:
            lines += [f"const i64 i{axis} = {index}_rest % {size};", f"{index}_rest /= {size};"]
    for stride_set in range(form.stride_set_count):
        first = stride_set * form.rank
        terms = [f"i{axis} * {_word(form, 'strides', first + axis)}" for axis in axes]
        start = f"{base}_at{stride_set}" if base else "0"
        lines.append(f"const i64 {index}_at{stride_set} = {' + '.join([start, *terms])};")
    return lines


def _address(form: Form, operand: int, index: str) -> str:
    stride_set = form.stride_sets[operand]
    return f"p{operand}" if stride_set is None else f"p{operand} + {index}_at{stride_set}"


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
    types = {"kept": "i64", "reduced": "i64", "lanes": "int", "chunk": "i64"}
    header = [f"const {c_type} {field} = {_word(form, field)};" for field, c_type in types.items()]
    is_reduction = any(result.reducer for result in form.results)
    body = [*header, *(_reduction(form) if is_reduction else _elementwise(form))]
    _, words = _word_positions(form)
    reads, writes = form.dtypes[: form.first_write], form.dtypes[form.first_write :]
    label = "reduce" if is_reduction else "loop"
    return entry_point(label, reads, writes, f"Words<{words}>", body)
