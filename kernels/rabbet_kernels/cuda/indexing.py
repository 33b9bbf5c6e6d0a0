"""Launches of indexing.cu."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from rabbet_kernels.common import expressions
from rabbet_kernels.common.device import Kernels
from rabbet_kernels.common.expansion import around, as_words, ceil_div, contiguous
from rabbet_kernels.common.structs import Struct
from rabbet_kernels.cuda.alignment import alignment
from rabbet_kernels.cuda.array import Gpu
from rabbet_kernels.cuda.card import Card
from rabbet_kernels.cuda.divisors import INDEX_LIMIT, Divisor
from rabbet_kernels.cuda.launch import Block, Launch, Library
from rabbet_kernels.cuda.status import Status
from rabbet_kernels.ir.dtypes import ITEMSIZE, NUMPY, sum_dtype
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Call, Loop, Step, Trial

_ONE_BLOCK = Block(threads=1024)
_MAX_CHECKS_IN_ONE_BLOCK = 8 * _ONE_BLOCK.threads
# The first stage of a sort is quadratic. So many comparisons for each thread cost less than merges.
_FIRST_RUNS = {1: 128, 32: 1024}  # By the threads that share an element.
_SORTING_THREADS = 4096  # For each multiprocessor. With more, sharing elements only adds work.
_MIN_CHUNK_BITS = 7
_NO_CHUNKS = 31


class CheckIndexArgs(Struct):
    count: int
    size: int
    lowest: int
    check: int  # Its number in the status.


class LookupArgs(Struct):
    """A table seen as (outer, size, inner), and `count` positions along its middle axis."""

    threads: int
    vectors: Divisor  # In a row of `inner` elements.
    items: Divisor  # The positions, or the chunks of them.
    size: int
    count: int
    chunk_bits: int


class CumsumArgs(Struct):
    outer: int
    size: int
    inner: int


class SortArgs(Struct):
    elements: int
    row: Divisor
    run: int  # So many neighbours are in order already,
    group: int  # and so many will be. Both are powers of two.


class RandomBitsArgs(Struct):
    count: int


_launch = Library(
    "indexing.cu", (CheckIndexArgs, LookupArgs, CumsumArgs, SortArgs, RandomBitsArgs)
).launch


def check_index(status: Status, call: Call) -> list[Step]:
    steps: list[Step] = []
    (x,) = contiguous(call.reads, steps)
    size, lowest = call.params["size"], call.params["lowest"]
    args = CheckIndexArgs(count=x.size, size=size, lowest=lowest, check=status.register(call))
    if x.size <= _MAX_CHECKS_IN_ONE_BLOCK:
        return [*steps, _launch("check_and_report", [x], call.writes, args, 1, call, _ONE_BLOCK)]
    return [
        *steps,
        _launch("check_index", [x], call.writes, args, x.size, checks=call),
        _launch("report_index", [x], [], args, threads=1, checks=call),
    ]


def _index_type(count: int) -> str:
    return "unsigned" if count < INDEX_LIMIT else "u64"


class _Lookup(NamedTuple):
    """The launches that move between a table's rows and those at so many `positions`."""

    outer: int
    size: int
    inner: int
    positions: int
    width: int  # The elements in a vector.
    chunk_bits: int = _NO_CHUNKS

    @staticmethod
    def of(table: View, rows: View, axis: int, count: int) -> "_Lookup":
        outer, size, inner = around(table, axis)
        nbytes = math.gcd(16, alignment(table), alignment(rows))
        return _Lookup(outer, size, inner, count, math.gcd(inner, nbytes // ITEMSIZE[rows.dtype]))

    def launch(
        self, function: str, items: int, reads: Sequence[View], target: View, *options: str
    ) -> Launch:
        vectors = self.inner // self.width
        threads = self.outer * items * vectors
        args = LookupArgs(
            threads=threads,
            vectors=Divisor.of(vectors),
            items=Divisor.of(items),
            size=self.size,
            count=self.positions,
            chunk_bits=self.chunk_bits,
        )
        parameters = ", ".join([_index_type(threads), str(self.width), *options])
        return _launch(f"{function}<{parameters}>", reads, [target], args, threads)


def gather(call: Call) -> list[Step]:
    steps: list[Step] = []
    (table, positions), (out,) = contiguous(call.reads, steps), call.writes
    # Only bits move, so words of the same size serve every dtype.
    table, out = as_words(table), as_words(out)
    lookup = _Lookup.of(table, out, call.params["axis"], positions.size)
    return [*steps, lookup.launch("gather", lookup.positions, [table, positions], out)]


def scatter(card: Card, call: Call) -> list[Step]:
    (out,), add = call.writes, call.params["add"]
    steps: list[Step] = [Loop.copy(call.reads[0], out)]
    positions, updates = contiguous(call.reads[1:], steps)
    count = positions.size
    order = View.filled(0, (1,), "int32")  # As for each token that goes into a decoder's cache.
    if count > 1:
        order = View.fresh((count,), "int32")
        steps += _sort(card, positions.restride(order.shape, order.strides), order)
    lookup = _Lookup.of(out, updates, call.params["axis"], count)
    reads = [positions, order, updates]
    sums = View.filled(0, (), sum_dtype(out.dtype, add * count))
    # With chunks near the root of the count, no thread adds much more than that.
    bits = max(count.bit_length() // 2, _MIN_CHUNK_BITS)
    if add and count >> bits > 2 and card.allows("indexing"):
        lookup, chunks = lookup._replace(chunk_bits=bits), count >> bits
        terms = chunks + (2 << bits)
        sums = View.fresh((lookup.outer, chunks, lookup.inner), sum_dtype(out.dtype, terms))
        steps.append(lookup.launch("sum_chunks", chunks, reads, sums))
        steps[-1].trial = Trial("indexing")
    return [*steps, lookup.launch("scatter", count, [*reads, sums], out, str(add).lower())]


def cumsum(call: Call) -> list[Step]:
    steps: list[Step] = []
    (x,) = contiguous(call.reads, steps)
    outer, size, inner = around(x, call.params["axis"])
    function = f"cumsum<{sum_dtype(x.dtype, size)}_v>"
    args = CumsumArgs(outer=outer, size=size, inner=inner)
    return [*steps, _launch(function, [x], call.writes, args, outer * inner)]


def _sort(card: Card, x: View, order: View) -> list[Step]:
    """A short sort cannot fill the card, so a warp takes each element, and merges 32 runs."""
    size = x.shape[-1]
    is_short = 32 * x.size <= _SORTING_THREADS * card.multiprocessors
    lanes = 32 if is_short and size > _FIRST_RUNS[1] and card.allows("indexing") else 1
    parameters = f"<{_index_type(x.size)}, {lanes}>"
    steps: list[Step] = []
    run, group, before = 0, _FIRST_RUNS[lanes], list[View]()
    while run < size:
        target = order if group >= size else View.fresh(order.shape, "int32")
        args = SortArgs(elements=x.size, row=Divisor.of(size), run=run, group=group)
        function = "merge_runs" if run else "sort_runs"
        steps.append(_launch(function + parameters, [x, *before], [target], args, x.size * lanes))
        steps[-1].trial = Trial("indexing") if lanes > 1 else None
        run, group, before = group, group * max(lanes, 2), [target]
    return steps


def argsort(card: Card, call: Call) -> list[Step]:
    steps: list[Step] = []
    (x,) = contiguous(call.reads, steps)
    return steps + _sort(card, x, call.writes[0])


def random_bits(call: Call) -> list[Step]:
    assert not call.params.get("first_block"), "only a CPU draws in pieces"
    steps: list[Step] = []
    reads, count = contiguous(call.reads, steps), call.params["count"]
    return [
        *steps,
        _launch("random_bits", reads, call.writes, RandomBitsArgs(count=count), ceil_div(count, 4)),
    ]


def kernels(gpu: Gpu, card: Card) -> Kernels:
    return {
        "check_index": (expressions.DTYPES, functools.partial(check_index, gpu.status)),
        "gather": (NUMPY, gather),
        "scatter": (expressions.DTYPES - {"bool"}, functools.partial(scatter, card)),
        "cumsum": (expressions.DTYPES, cumsum),
        "argsort": (expressions.DTYPES, functools.partial(argsort, card)),
        "random_bits": (expressions.DTYPES, random_bits),
    }
